"""Tiny random models whose logits depend on every part of them."""

import tokenizers
import torch
import transformers

import lowbit
import lowbit.models

VOCABULARY = 203
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 350}
GEMMA = {"head_dim": 32, "sliding_window": 20, "query_pre_attn_scalar": 50}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
FAST = {
    "llama": {"tie_word_embeddings": True},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN, "hidden_act": "gelu"},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 40},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gptj": {"rotary_dim": 12, "n_inner": 136},
    "gpt_neox": {},
    "gpt_neox-serial": {"use_parallel_residual": False},
    "opt": {"ffn_dim": 136, "word_embed_proj_dim": 96},
    "phi": {},
    "phi3": {"intermediate_size": 128, "sliding_window": 30},
    "gemma": {"head_dim": 32},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "attn_implementation": "eager"},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "granite": GRANITE,
    "olmo2": {},
    "stablelm": {"use_qkv_bias": True},
    "stablelm-parallel": {"use_parallel_residual": True},
    "starcoder2": {"sliding_window": 25},
    "smollm3": {"no_rope_layers": [1, 0]},
}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 64, "moe_intermediate_size": 64}
MIXTURES = {
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 40, "mlp_only_layers": [0]},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "olmoe": EXPERTS | {"num_experts": 4},
    "granitemoe": EXPERTS | GRANITE | {"num_local_experts": 4},
    "deepseek": EXPERTS | {"n_routed_experts": 5, "n_shared_experts": 2, "first_k_dense_replace": 1},
}


def build(kind="llama", auto=transformers.AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(kind.split("-")[0], **SHAPE | (FAST | MIXTURES).get(kind, {}) | changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = auto.from_config(config).eval()
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(std=0.1)
            else:
                parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    return model


def converted(kind="llama", low_bit="sym_int4", **changes):
    """A converted model and its twin."""
    model = lowbit.optimize_model(build(kind, **changes), low_bit)
    return model, lowbit.dequantize(model)


def prompt(rows, length):
    return torch.randint(3, VOCABULARY, (rows, length))


def error(result, expected):
    result, expected = result.detach().float().cpu(), expected.detach().float().cpu()
    assert result.shape == expected.shape
    return ((result - expected).norm() / expected.norm()).item()


def cache_of(output):
    return output["cache"] if "cache" in output else output["past_key_values"]


def with_cache(cache):
    return {
        "cache"
        if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
        else "past_key_values": cache
    }


def fallbacks(model):
    return [note for note in lowbit.report(model).notes if note.startswith("fell back")]


def save_with_tokenizer(model, folder):
    """Token i is the word "wi"."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}w3"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
