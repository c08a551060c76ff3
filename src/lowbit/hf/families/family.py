"""Where a family keeps the parts of its decoder, and how they are put together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from lowbit.backends.operations import Attention, Linear, Rotary
from lowbit.engine import Decoder, Layer
from lowbit.formats import PAD, padded
from lowbit.hf.families.parts import (
    Unsupported,
    read_activation,
    read_linear,
    read_linears,
    read_mixture,
    read_norm,
    read_rotary,
)
from lowbit.hf.options import KV_CACHE_BITS

MAX_HEAD_DIM = 256


def check_heads(heads: int, kv_heads: int, size: int) -> None:
    if size > MAX_HEAD_DIM or size % 2 or kv_heads < 1 or heads % kv_heads:
        raise Unsupported(f"attention with {heads} heads of {size} has no kernel")


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Paths start from a layer, and the MLP's from its module."""

    layers: str = "layers"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_out: str = "o_proj"
    mlp: str = "mlp"
    mlp_in: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    mlp_out: str = "down_proj"
    gated: bool = True
    norms: tuple[str | None, str | None] = ("input_layernorm", "post_attention_layernorm")
    output_norms: tuple[str | None, str | None] = (None, None)
    final_norm: str = "norm"
    shares_window: bool = False  # the config's window holds for every layer; or else each layer has its own
    rotary: Callable[[Any, str | None], Rotary | None] = lambda stack, _: read_rotary(stack.rotary_emb)
    adjust_layer: Callable[[Layer, Any, int], Layer] = lambda layer, module, index: layer
    adjust: Callable[[Decoder, Any], Decoder] = lambda decoder, stack: decoder
    adjust_head: Callable[[Linear, Any], Linear] = lambda head, config: head
    counts_positions: bool = False  # without position_ids, padding takes no positions
    output: type = BaseModelOutputWithPast

    def shared_inputs(self, layer: Any) -> Iterator[list[nn.Module]]:
        for owner, names in ((layer.get_submodule(self.attention), self.qkv), (self._dense_mlp(layer), self.mlp_in)):
            if len(names) > 1 and all(hasattr(owner, name) for name in names):
                yield [getattr(owner, name) for name in names]

    def _dense_mlp(self, layer: Any) -> Any:
        mlp = layer.get_submodule(self.mlp)
        if not hasattr(mlp, "experts"):
            return mlp
        return getattr(mlp, "shared_expert", getattr(mlp, "shared_experts", None))

    def read(self, stack: Any) -> Decoder:
        config, rotary = stack.config, cache(partial(self.rotary, stack))
        modules = getattr(stack, self.layers)[: config.num_hidden_layers]
        layers = (
            self.adjust_layer(self._read_layer(module, config, rotary), module, index)
            for index, module in enumerate(modules)
        )
        final = getattr(stack, self.final_norm)
        return self.adjust(Decoder(config.hidden_size, tuple(layers), final and read_norm(final)), stack)

    def _read_layer(self, module: Any, config: Any, rotary: Callable[[str | None], Rotary | None]) -> Layer:
        heads, block, mlp = (
            module.get_submodule(self.attention),
            module.get_submodule(self.mlp),
            self._dense_mlp(module),
        )
        qkv = read_linears(*(getattr(heads, name) for name in self.qkv))
        attention = self._read_attention(heads, config, qkv)
        attention = replace(attention, rotary=rotary(getattr(heads, "layer_type", None)))
        if attention.rotary and 2 * len(attention.rotary.frequencies) > attention.head_dim:
            raise Unsupported("the rotary embedding is wider than a head")
        head_norms = tuple(read_norm(getattr(heads, name)) for name in ("q_norm", "k_norm") if hasattr(heads, name))
        if head_norms and head_norms[0].width == attention.head_dim:
            attention, head_norms = replace(attention, query_norm=head_norms[0], key_norm=head_norms[1]), ()
        mlp_in = mlp_out = None
        if mlp is not None:
            mlp_in = read_linear(*(getattr(mlp, name) for name in self.mlp_in))
            mlp_in = replace(mlp_in, activation=read_activation(getattr(mlp, self.activation)), gated=self.gated)
            mlp_out = read_linear(getattr(mlp, self.mlp_out))
            if self.gated and len(self.mlp_in) == 1 and mlp_out.matrix.columns % PAD:
                raise Unsupported(f"the fused MLP's width of {mlp_out.matrix.columns} is not a multiple of {PAD}")
        first, second, *after = (
            None if name is None or getattr(module, name) is None else read_norm(getattr(module, name))
            for name in (*self.norms, *self.output_norms)
        )
        return Layer(
            first,
            qkv,
            attention,
            read_linear(getattr(heads, self.attention_out)),
            second,
            mlp_in,
            mlp_out,
            read_mixture(block) if mlp is not block else None,
            output_norms=(after[0], after[1]),
            projection_norms=head_norms,
        )

    def _read_attention(self, module: Any, config: Any, qkv: tuple[Linear, ...]) -> Attention:
        size = getattr(module, "head_dim", None) or module.head_size
        heads, parts = config.num_attention_heads, [rows for linear in qkv for rows in linear.matrix.parts]
        kv_heads = (sum(parts) // size - heads) // 2
        check_heads(heads, kv_heads, size)
        if not getattr(module, "is_causal", True):
            raise Unsupported("attention is not causal")
        if getattr(config, "qk_layernorm", False) or getattr(config, "clip_qkv", None):
            raise Unsupported("queries and keys are clipped, or have a LayerNorm")
        widths = (heads * size, kv_heads * size)
        key_column, value_column = accumulate(widths if len(parts) == 1 else map(padded, widths))
        return Attention(
            heads,
            kv_heads,
            size,
            key_column,
            value_column,
            getattr(module, "scaling", size**-0.5),
            getattr(config if self.shares_window else module, "sliding_window", None),
            cap=getattr(module, "attn_logit_softcapping", None),
            cache_bits=getattr(config, KV_CACHE_BITS, 16),
        )
