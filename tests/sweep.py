"""Check each causal-LM architecture in transformers against its twin, at a tiny size with random weights.

python tests/sweep.py               # all of them, and rewrite the table in docs/models.md
python tests/sweep.py llama mamba   # only print these
"""

import copy
import re
import sys
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tiny import VOCABULARY, error, fallbacks, prompt
from tiny_vision import TOWER
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lowbit
import lowbit.models

PAGE, MARK = Path(__file__).parents[1] / "docs/models.md", "<!-- tests/sweep.py writes what follows -->"
LENGTH, STEPS = 24, 5
EXACT = 1e-3  # in fp32, where only the cache is rounded
ROUNDED = 0.5  # in sym_int4, as a share of the distance from the twin to the float model
MAX_PARAMETERS = 30e6
HEADINGS = {
    "fast": "Right on the fast path",
    "general": "Right on the general tier",
    "partly": "Right, with some weights used in float",
    "wrong": "Wrong",
    "skipped": "Skipped, as the tiny config gives no small stock model that runs",
}
COLUMNS = "| Model type | Why |\n|---|---|"

# Each size, with the names that configs have for it.
SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    128: """hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        attention_hidden_size lru_width input_embedding_size output_embedding_size""",
    192: """intermediate_size ffn_dim ffn_hidden_size n_inner d_inner dff d_ff decoder_ffn_dim encoder_ffn_dim dim_ff
        intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_dim""",
    64: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size expert_intermediate_size""",
    32: """head_dim d_head dim_head kv_channels v_head_dim q_lora_rank kv_lora_rank linear_key_head_dim
        linear_value_head_dim hidden_size_per_layer_input index_head_dim global_head_dim swa_head_dim""",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window state_size mamba_d_state ssm_state_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads
        num_heads attention_heads decoder_attention_heads encoder_attention_heads num_key_value_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace depth",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
# What else an architecture needs in order to fit those sizes, or to have a layer of each kind.
LATENT = {"head_dim": 16}
ALTERNATING = {"layer_types": ["linear_attention", "full_attention"] * 2}
MAMBA = {"mamba_n_heads": 8, "mamba_chunk_size": 8}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 32, "budget": 8, "compress_ratio": 2}
CHANGES = {
    **dict.fromkeys(("axk1", "deepseek_v3", "youtu"), LATENT),
    **{kind: {"attention_multiplier": 0.2} for kind in ("granite", "granitemoe")},
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | ALTERNATING,
    "jamba": {"attn_layer_offset": 2},
    "kimi_linear": ALTERNATING | {"linear_head_dim": 32, "linear_num_heads": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": LATENT | {"zero_expert_num": 2},
    "mamba2": {"num_heads": 8, "chunk_size": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "phi3_v": {"tower": TOWER},
    "zamba": {"attention_hidden_size": 256, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {
        "attention_hidden_size": 256,
        "kv_channels": 64,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 32},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "fast" or "general" if it is right, "partly" converted, "skipped" or "wrong"
    detail: str


def small_config(config, changes):
    """A config of the same class with small sizes. What derives from those is derived again."""
    names = {config.attribute_map.get(name, name): size for name, size in SMALL.items()}
    settings = {name: size for name, size in names.items() if name in vars(config)}
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = small_config(inner, CHANGES.get(inner.model_type, {}))
    return type(config)(**settings | changes)


def small_model(kind):
    config = small_config(transformers.AutoConfig.for_model(kind), CHANGES.get(kind, {}))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size / 1e6:.0f} million parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # vectors keep their own scale, as some are logarithms or offsets from 1
        noise, size = torch.randn_like(parameter), parameter.data.abs().mean().item() or 1
        parameter.data = 0.06 * noise if parameter.ndim > 1 else parameter.data + 0.1 * size * noise
    return model


@torch.no_grad()
def logits(model, ids):
    """Of one pass over all the ids, and of the last few when `generate` is made to choose them."""
    start = ids.shape[1] - STEPS
    steps = model.generate(
        ids[:, :start],
        attention_mask=torch.ones_like(ids[:, :start]),
        prefix_allowed_tokens_fn=lambda row, so_far: [int(ids[row, len(so_far)])],
        max_new_tokens=STEPS,
        do_sample=False,
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return model(ids).logits.flatten(0, 1), torch.cat(steps.logits[1:])


def errors(results, expected):
    """Of each kind of `logits`, the median over tokens: rounding may change the experts that a few of them choose."""
    return torch.stack([torch.tensor([*map(error, *pair)]).median() for pair in zip(results, expected)])


def unconverted(model):
    """The language half's matrices that are still in float. Routers stay so on purpose."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1
        and min(weight.shape[-2:]) >= 32
        and not re.search("vision|image|multi_modal|bias|norm|[.]gate[.]", f"{path}.{name}")
        and not isinstance(module, torch.nn.Embedding | torch.nn.modules.conv._ConvNd)
    ]


def check(kind):
    torch.manual_seed(0)
    ids = prompt(2, LENGTH)
    try:
        model = small_model(kind)
        original = logits(model, ids)
        if not all(x.isfinite().all() for x in original):
            raise ValueError("its logits are not finite")
    except Exception as problem:
        return Outcome("skipped", summary(problem))
    try:
        return compare(model, ids, original)
    except Exception as problem:
        return Outcome("wrong", summary(problem))


def compare(model, ids, original):
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    exact = errors(logits(lowbit.optimize_model(copy.deepcopy(model), "fp32"), ids), original)
    if not exact.max() <= EXACT:
        return Outcome("wrong", f"in fp32 its logits are off by {exact.max():.4f}")
    twin = lowbit.dequantize(lowbit.optimize_model(model))
    for name, weight in weights.items():  # the twin would share a transposed or misplaced weight
        if error(twin.get_parameter(name), weight) > 0.5:
            return Outcome("wrong", f"{name} is not its original")
    expected = logits(twin, ids)
    ours, loss = errors(logits(model, ids), expected), errors(original, expected)
    if not (ours <= ROUNDED * loss).all():
        return Outcome("wrong", f"its logits are off by {ours.max():.3f}, and the float model's by {loss.max():.3f}")
    report = lowbit.report(model)
    remarks = [note for note in report.notes if "dequantized" in note]
    remarks += [f"{name} and its like stay in float" for name in unconverted(model)[:1]]
    if remarks:
        return Outcome("partly", "; ".join(remarks))
    detours = [note for note in fallbacks(model) if "transformers' loop" not in note]
    detail = f"off by {exact.max():.0e} and {ours.max():.3f}. {report.reason[:150]}{'; '.join(detours)}"
    return Outcome("fast" if report.fast_path and not detours else "general", detail)


def summary(problem):
    return textwrap.shorten(f"{type(problem).__name__}: {problem}", 140, placeholder=" ...")


def table(outcomes):
    def having(verdict):
        return {f"`{kind}`": outcome.detail for kind, outcome in outcomes.items() if outcome.verdict == verdict}

    parts = [f"Checked with transformers {transformers.__version__}: {len(outcomes)} model types."]
    for verdict, heading in HEADINGS.items():
        if found := having(verdict):
            rows = [f"| {kind} | {detail.replace('|', '/')} |" for kind, detail in found.items()]
            is_right = verdict in ("fast", "general")
            body = textwrap.wrap(", ".join(found), 120, break_on_hyphens=False) if is_right else [COLUMNS, *rows]
            parts += [f"### {heading} ({len(found)})", "\n".join(body)]
    return "\n\n".join(parts)


def main(kinds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    outcomes = {}
    for kind in kinds or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "deepseek", "phi3_v"}):
        outcomes[kind] = check(kind)
        print(kind, outcomes[kind].verdict, outcomes[kind].detail, flush=True)
    if not kinds:
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{table(outcomes)}\n")
    return any(outcome.verdict == "wrong" for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
