"""The families on the fast path, each as its differences from Llama."""

from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, MoeModelOutputWithPast

from lowbit.backends.operations import Rotary
from lowbit.engine import Decoder, Layer
from lowbit.hf.families.family import Family
from lowbit.hf.families.parts import Unsupported, floats, read_rotary


def _with_attention(layer: Layer, **changes: Any) -> Layer:
    return replace(layer, attention=replace(layer.attention, **changes))


def _parallel(layer: Layer, *_: object) -> Layer:
    """One norm feeds both attention and the MLP."""
    return replace(layer, mlp_norm=layer.attention_norm, is_parallel=True)


def _gpt2_layer(layer: Layer, module: Any, index: int) -> Layer:
    config = module.attn.config
    if config.add_cross_attention:
        raise Unsupported("the layers have cross-attention")
    scale = layer.attention.head_dim**-0.5 if config.scale_attn_weights else 1.0
    return _with_attention(layer, scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1))


def _gptj_rotary(stack: Any, _: object) -> Rotary:
    size = stack.config.rotary_dim or stack.config.hidden_size
    frequencies = 1.0 / 10000 ** (torch.arange(0, size, 2, device="cpu") / size)
    return Rotary(frequencies.to(stack.ln_f.weight.device, torch.float32), adjacent=True)


def _neox_layer(layer: Layer, module: Any, _: int) -> Layer:
    size = layer.attention.head_dim
    layer = _with_attention(layer, key_column=size, value_column=2 * size, interleaved=True)
    return replace(layer, is_parallel=module.use_parallel_residual)


def _opt(decoder: Decoder, stack: Any) -> Decoder:
    if stack.project_in is not None or not stack.config.do_layer_norm_before:
        raise Unsupported("it projects its embeddings, or normalises after the residual")
    return replace(decoder, position_table=floats(stack.embed_positions.weight[stack.embed_positions.offset :]))


def _granite_layer(layer: Layer, module: Any, _: int) -> Layer:
    def scaled(linear: Any) -> Any:
        return linear and replace(linear, scale=module.residual_multiplier)

    mixture = layer.mixture and replace(layer.mixture, down=scaled(layer.mixture.down))
    return replace(layer, attention_out=scaled(layer.attention_out), mlp_out=scaled(layer.mlp_out), mixture=mixture)


LLAMA = Family()
MISTRAL = Family(shares_window=True)
MIXTRAL = replace(MISTRAL, output=MoeModelOutputWithPast)
QWEN2_MOE = Family(output=MoeModelOutputWithPast)
GEMMA2 = Family(
    norms=("input_layernorm", "pre_feedforward_layernorm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    adjust_head=lambda head, config: replace(head, cap=config.final_logit_softcapping),
)
GRANITE = Family(
    adjust_layer=_granite_layer,
    adjust=lambda decoder, stack: replace(decoder, input_scale=stack.embedding_multiplier),
    adjust_head=lambda head, config: replace(head, scale=1 / config.logits_scaling),
)
UNGATED = Family(mlp_in=("fc1",), activation="activation_fn", mlp_out="fc2", gated=False)
GPT2 = Family(
    layers="h",
    attention="attn",
    qkv=("c_attn",),
    attention_out="c_proj",
    mlp_in=("c_fc",),
    activation="act",
    mlp_out="c_proj",
    gated=False,
    norms=("ln_1", "ln_2"),
    final_norm="ln_f",
    rotary=lambda *_: None,
    adjust_layer=_gpt2_layer,
    adjust=lambda decoder, stack: replace(decoder, position_table=floats(stack.wpe.weight)),
    output=BaseModelOutputWithPastAndCrossAttentions,
)

FAMILIES = {
    "DeepseekModel": LLAMA,
    "GemmaModel": LLAMA,
    "Gemma2Model": GEMMA2,
    "Gemma3TextModel": replace(GEMMA2, rotary=lambda stack, kind: read_rotary(stack.rotary_emb, kind)),
    "GPT2Model": GPT2,
    "GPTJModel": Family(
        layers="h",
        attention="attn",
        attention_out="out_proj",
        mlp_in=("fc_in",),
        activation="act",
        mlp_out="fc_out",
        gated=False,
        norms=("ln_1", None),
        final_norm="ln_f",
        rotary=_gptj_rotary,
        adjust_layer=_parallel,
        adjust=lambda decoder, stack: replace(decoder, position_limit=stack.config.max_position_embeddings),
    ),
    "GPTNeoXModel": Family(
        attention="attention",
        qkv=("query_key_value",),
        attention_out="dense",
        mlp_in=("dense_h_to_4h",),
        activation="act",
        mlp_out="dense_4h_to_h",
        gated=False,
        final_norm="final_layer_norm",
        adjust_layer=_neox_layer,
    ),
    "GraniteModel": GRANITE,
    "GraniteMoeModel": replace(GRANITE, mlp="block_sparse_moe", output=MoeModelOutputWithPast),
    "LlamaModel": LLAMA,
    "MistralModel": MISTRAL,
    "MixtralModel": MIXTRAL,
    "Olmo2Model": Family(norms=(None, None), output_norms=GEMMA2.output_norms),
    "OlmoeModel": QWEN2_MOE,
    "OPTDecoder": replace(
        UNGATED,
        attention_out="out_proj",
        mlp="",
        norms=("self_attn_layer_norm", "final_layer_norm"),
        final_norm="final_layer_norm",
        rotary=GPT2.rotary,
        adjust=_opt,
        counts_positions=True,
    ),
    "PhiModel": replace(
        UNGATED,
        attention_out="dense",
        norms=("input_layernorm", None),
        final_norm="final_layernorm",
        adjust_layer=_parallel,
    ),
    "Phi3Model": replace(MISTRAL, qkv=("qkv_proj",), mlp_in=("gate_up_proj",), activation="activation_fn"),
    "Qwen2Model": LLAMA,
    "Qwen2_5_VLTextModel": LLAMA,
    "Qwen2MoeModel": QWEN2_MOE,
    "Qwen3Model": LLAMA,
    "Qwen3MoeModel": MIXTRAL,
    "SmolLM3Model": Family(
        adjust_layer=lambda layer, module, _: (
            layer if module.self_attn.use_rope else _with_attention(layer, rotary=None)
        )
    ),
    "StableLmModel": Family(
        adjust_layer=lambda layer, module, _: _parallel(layer) if module.use_parallel_residual else layer
    ),
    "Starcoder2Model": replace(MISTRAL, mlp_in=("c_fc",), activation="act", mlp_out="c_proj", gated=False),
}

# Vision-language models whose images matter only to the prompt, and whose head does nothing more
HEADED = {f"{name}ForConditionalGeneration" for name in ("Idefics3", "Llava", "Qwen2_5_VL", "SmolVLM")}
