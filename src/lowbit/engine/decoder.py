"""A decoder stack as frozen data, and its step, written once for every backend."""

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lowbit.backends.operations import LONG, Attention, CacheShape, Linear, Mixture, Norm, Operations, Rotary, Rows
from lowbit.formats import PAD, Matrix, padded


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm | None
    qkv: Linear | tuple[Linear, ...]  # several, if their formats differ
    attention: Attention
    attention_out: Linear
    mlp_norm: Norm | None
    mlp_in: Linear | None  # beside a mixture, the MLP is its shared expert
    mlp_out: Linear | None
    mixture: Mixture | None = None
    is_parallel: bool = False  # the MLP reads what attention reads
    output_norms: tuple[Norm | None, Norm | None] = (None, None)  # of attention's and of the MLP's result
    projection_norms: tuple[Norm, ...] = ()  # of all queries, and of all keys

    @property
    def projections(self) -> tuple[Linear, ...]:
        return self.qkv if isinstance(self.qkv, tuple) else (self.qkv,)

    def fits(self, width: int) -> bool:
        """Whether each part takes what the one before it gives."""
        heads, mixture = self.attention, self.mixture
        readers, writers = list(self.projections), [(self.attention_out, heads.heads * heads.head_dim)]
        for first, second in ((self.mlp_in, self.mlp_out), (mixture and mixture.up, mixture and mixture.down)):
            if first and second:
                rows = first.matrix.parts[0]
                is_fused = first.gated and (first is not self.mlp_in or len(first.matrix.parts) == 1)
                if len(set(first.matrix.parts)) > 1 or (is_fused and rows % (2 * PAD)):
                    return False
                readers.append(first)
                writers.append((second, rows // 2 if is_fused else rows))
        if mixture:
            readers.append(mixture.router)
            if not mixture.top_k <= len(mixture.down.matrix.parts) == mixture.experts <= mixture.router.matrix.parts[0]:
                return False
        spans = (heads.key_column, heads.value_column - heads.key_column)
        end = heads.value_column + (heads.kv_heads - 1) * heads.head_stride + heads.head_dim
        return (
            all(norm.width == width for norm in (self.attention_norm, self.mlp_norm, *self.output_norms) if norm)
            and all(norm.width == heads.head_dim for norm in (heads.query_norm, heads.key_norm) if norm)
            and all(padded(norm.width) == span for norm, span in zip(self.projection_norms, spans))
            and all(linear.matrix.columns == width for linear in readers)
            and all(linear.matrix.columns == size and set(linear.matrix.parts) == {width} for linear, size in writers)
            and end <= sum(linear.width for linear in self.projections)
        )

    def attend(self, ops: Operations[Rows], x: Rows, index: int, only_kept: bool) -> Rows:
        qkv = ops.joined(x, self.projections, self.attention_norm)
        for start, norm in zip((0, self.attention.key_column), self.projection_norms):
            qkv = ops.norm_columns(qkv, start, norm)
        return ops.attention(qkv, replace(self.attention, only_kept=True) if only_kept else self.attention, index)

    def finish(self, ops: Operations[Rows], x: Rows, attended: Rows) -> Rows:
        def add(x: Rows, y: Rows, linear: Linear, norm: Norm | None) -> Rows:
            return ops.norm(ops.linear(y, linear), norm, residual=x) if norm else ops.linear(y, linear, residual=x)

        if not self.is_parallel:
            x = add(x, attended, self.attention_out, self.output_norms[0])
        hidden = ops.linear(x, self.mlp_in, self.mlp_norm) if self.mlp_in else None
        if self.is_parallel:
            x = add(x, attended, self.attention_out, self.output_norms[0])
        if self.mixture:
            shared = ops.linear(hidden, self.mlp_out) if hidden is not None and self.mlp_out else None
            return ops.mixture(x, self.mixture, self.mlp_norm, shared)
        assert hidden is not None and self.mlp_out
        return add(x, hidden, self.mlp_out, self.output_norms[1])


@dataclass(frozen=True, eq=False)
class Decoder:
    width: int
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    position_table: Tensor | None = None  # learned positions
    embedding: Matrix | None = None
    head: Linear | None = None
    embedding_scale: float = 1.0  # part of the lookup, which given embeddings have had
    input_scale: float = 1.0
    position_limit: int | None = None  # past which the model cannot run at all

    def __post_init__(self) -> None:
        """Kernels trust these sizes."""
        widths: list = [self.final_norm and self.final_norm.width, self.embedding and self.embedding.columns]
        widths.append(self.head and self.head.matrix.columns)
        caches = {(layer.attention.kv_heads, layer.attention.head_dim) for layer in self.layers}
        has_room = self.position_table is None or self.position_table.shape[1] == padded(self.width)
        if (
            not has_room
            or len(caches) > 1
            or set(widths) - {None, self.width}
            or not all(layer.fits(self.width) for layer in self.layers)
        ):
            raise ValueError("the sizes of the decoder's parts do not agree")

    @property
    def cache_shape(self) -> CacheShape:
        attention = self.layers[0].attention
        is_fine = self.layers[0].projections[-1].matrix.format.dtype in (torch.float32, torch.float16)
        return CacheShape(len(self.layers), attention.kv_heads, attention.head_dim, attention.cache_bits, is_fine)

    @cached_property
    def rotary(self) -> Rotary | None:
        """The first. All read positions alike."""
        return next((layer.attention.rotary for layer in self.layers if layer.attention.rotary), None)

    @property
    def switch(self) -> int | None:
        """A sequence that grows past this length is read again, with `LONG` added to its positions."""
        return self.rotary.switch if self.rotary else None

    @property
    def positions(self) -> int:
        """How many there are."""
        if self.position_table is not None:
            return len(self.position_table)
        is_packed = self.rotary and (self.rotary.switch or self.rotary.axes is not None)
        return self.position_limit or (LONG if is_packed else 2**31 - 1)

    @property
    def vocabulary(self) -> int:
        return self.head.matrix.parts[0] if self.head else 0

    def sample(self) -> "Decoder":
        """One layer of each kind, and then the last, which finishes only the tokens that are kept."""
        kinds = {_outline(layer): layer for layer in self.layers[:-1]}
        return replace(self, layers=(*kinds.values(), self.layers[-1]))

    def hidden_step(self, ops: Operations[Rows]) -> Rows:
        """Embeddings to final hidden states."""
        x = self._stack(ops, ops.embeddings(self.width), self.input_scale)
        return ops.norm(x, self.final_norm) if self.final_norm else x

    def logits_step(self, ops: Operations[Rows]) -> Rows:
        """Token ids, or embeddings if the table is elsewhere, to logits."""
        assert self.head
        x = ops.lookup(self.embedding) if self.embedding else ops.embeddings(self.width)
        scale = self.input_scale * (self.embedding_scale if self.embedding else 1)
        return ops.linear(self._stack(ops, x, scale), self.head, self.final_norm)

    def _stack(self, ops: Operations[Rows], x: Rows, scale: float) -> Rows:
        if scale != 1:
            x = ops.scale(x, scale)
        if self.position_table is not None:
            x = ops.add_positions(x, self.position_table)
        for index, layer in enumerate(self.layers):
            is_last = index == len(self.layers) - 1
            attended = layer.attend(ops, x, index, only_kept=is_last)
            if is_last:  # the other tokens have now left all that is needed of them in the cache
                x, attended = ops.keep(x), ops.keep(attended)
            x = layer.finish(ops, x, attended)
        return x


def _outline(value: object) -> object:
    """All but what its tensors hold."""
    if is_dataclass(value):
        return tuple(_outline(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    return (value.shape, value.dtype) if isinstance(value, Tensor) else value
