"""A transformers config from a GGUF file.

Transformers' own reading leaves out rotary scaling, Mixtral's experts and Granite, and gives no sign of the first.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lowbit.hf.imported.gguf_file import FLOATS, GgufFile
from lowbit.hf.mapped import damaged

# llama.cpp's keys, and the config fields that take them where a config has such a field
FIELDS = {
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "block_count": ["num_hidden_layers"],
    "feed_forward_length": ["intermediate_size", "n_inner"],
    "attention.head_count": ["num_attention_heads", "num_key_value_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps"],
    "attention.layer_norm_epsilon": ["layer_norm_eps", "layer_norm_epsilon"],
    "attention.scale": ["attention_multiplier"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_scale": ["logits_scaling"],
    "attn_logit_softcapping": ["attn_logit_softcapping"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "expert_count": ["num_local_experts", "num_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
    "expert_shared_count": ["n_shared_experts"],
    "leading_dense_block_count": ["first_k_dense_replace"],
}
SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


@dataclass(frozen=True)
class Architecture:
    model_type: str
    pairs_rotary: bool = False  # the rows of each query and key head are reordered, to rotate neighbours
    norm_shift: float = 0.0  # has been added to the norms' weights
    has_window: bool = False
    fixed: dict[str, Any] = field(default_factory=dict)  # what llama.cpp assumes, and the config does not


ARCHITECTURES = {
    "llama": Architecture("llama", pairs_rotary=True),  # Mistral and Mixtral too
    "deepseek": Architecture("deepseek", pairs_rotary=True),
    "gemma": Architecture("gemma", norm_shift=1),
    "gemma2": Architecture("gemma2", norm_shift=1, has_window=True),
    "gemma3": Architecture("gemma3_text", norm_shift=1, has_window=True),
    "gpt2": Architecture("gpt2"),
    "granite": Architecture("granite", pairs_rotary=True),
    "granitemoe": Architecture("granitemoe", pairs_rotary=True),
    "olmoe": Architecture("olmoe"),
    "phi2": Architecture("phi"),
    "phi3": Architecture("phi3", has_window=True),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", fixed={"norm_topk_prob": True}),
    "smollm3": Architecture("smollm3", pairs_rotary=True),
}


def architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise ValueError(
            f"lowbit cannot read GGUF files of the architecture {name!r}. Use the float original. "
            f"It reads: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def read_config(file: GgufFile, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, changed by the keywords that name its fields, and the other keywords."""
    kind, prefix = architecture(file.architecture), f"{file.architecture}."
    keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    is_mixtral = kind.model_type == "llama" and keys.get("expert_count")
    config_class = transformers.CONFIG_MAPPING["mixtral" if is_mixtral else kind.model_type]
    try:
        fields = _fields(file, keys, config_class())
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise damaged(file.path, f"it lacks a usable {error}") from error
    config, rest = config_class.from_dict(fields, return_unused_kwargs=True, **overrides)
    if ROTARY_TENSORS[0] in file.tensors:
        _scale_as_llama3(config, file)
    return config, {key: value for key, value in rest.items() if key in overrides}


def _fields(file: GgufFile, keys: dict[str, Any], default: Any) -> dict[str, Any]:
    kind, tensors, layers = architecture(file.architecture), file.tensors, keys["block_count"]
    if not any(name.startswith(f"blk.{layers - 1}.") for name in tensors):
        raise damaged(file.path, f"it counts {layers} layers, and does not hold the last")
    head = keys.get("attention.key_length") or keys["embedding_length"] // keys["attention.head_count"]
    tokens = {
        name: file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom", "padding")
    }
    ends = list(dict.fromkeys(tokens[name] for name in ("eos", "eot", "eom") if tokens[name] is not None))
    matrices = Counter(file.types[name] for name, tensor in tensors.items() if len(tensor.shape) > 1)
    # Gemma 2 and 3 of 27B scale their queries by the width for each head. The file does not say so.
    is_27b = (kind.model_type, layers) in (("gemma2", 46), ("gemma3_text", 62))
    optional = {name: keys[key] for key, names in FIELDS.items() if key in keys for name in names} | {
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "query_pre_attn_scalar": keys["embedding_length"] // keys["attention.head_count"] if is_27b else head,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", keys["context_length"]),
    }
    fields = {name: value for name, value in optional.items() if hasattr(default, name)} | {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": tokens["bos"],
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": tokens["padding"],
        "dtype": FLOATS.get(matrices.most_common(1)[0][0], torch.float32),
    }
    if hasattr(default, "head_dim") or head * keys["attention.head_count"] != keys["embedding_length"]:
        fields["head_dim"] = head
    if kind.has_window:
        fields["sliding_window"] = keys.get("attention.sliding_window", default.sliding_window) or None
    if hasattr(default, "rope_parameters"):
        fields["rope_parameters"] = _rotary(file, keys, head)
    if kind.model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10_000.0)}
        fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    if "rope.pattern" in keys:
        fields["no_rope_layers"] = list(map(int, keys["rope.pattern"]))
    return fields | kind.fixed


def _rotary(file: GgufFile, keys: dict[str, Any], head: int) -> dict[str, Any]:
    scaling = keys.get("rope.scaling.type", "none")
    parameters = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10_000.0)}
    if keys.get("rope.dimension_count", head) != head or file.architecture == "phi2":
        parameters["partial_rotary_factor"] = keys["rope.dimension_count"] / head
    if ROTARY_TENSORS[1] in file.tensors:
        long, short = (file.tensors[name][...].tolist() for name in ROTARY_TENSORS[1:])
        factor = keys["context_length"] / keys["rope.scaling.original_context_length"]
        scaling, parameters = "longrope", parameters | {"long_factor": long, "short_factor": short, "factor": factor}
    if scaling == "none" and keys.get("rope.scale_linear", 1) != 1:  # as files from 2023 put it
        scaling, parameters["factor"] = "linear", keys["rope.scale_linear"]
    if scaling != "none":
        stated = {name: keys[f"rope.scaling.{key}"] for key, name in SCALING.items() if f"rope.scaling.{key}" in keys}
        parameters |= {"rope_type": scaling, **stated}
    return parameters


def _scale_as_llama3(config: Any, file: GgufFile) -> None:
    """The file holds a divisor for each frequency. Find the settings of Llama 3 that give them."""
    divisors, plain = file.tensors[ROTARY_TENSORS[0]][...].float(), config.rope_parameters
    wanted = plain["rope_theta"] ** (-torch.arange(len(divisors)) / len(divisors)) / divisors
    usual = {"rope_type": "llama3", "factor": divisors.max().item(), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for length in (1 << power for power in range(1, int(math.log2(config.max_position_embeddings)) + 1)):
        config.rope_parameters = plain | usual | {"original_max_position_embeddings": length}
        frequencies = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        if frequencies.shape == wanted.shape and torch.allclose(frequencies, wanted, rtol=1e-4, atol=0):
            return
    raise ValueError(f"{file.path} scales its rotary frequencies in a way that lowbit lacks. Use the float original.")
