"""A decoder stack as frozen data, and its step, written once for every backend."""

from dataclasses import dataclass

from torch import Tensor

from lowbit.backends.operations import Attention, CacheShape, Linear, Norm, Operations, Rows
from lowbit.formats import Matrix


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


@dataclass(frozen=True, eq=False)
class Decoder:
    width: int
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    position_table: Tensor | None = None  # learned positions
    embedding: Matrix | None = None
    head: Linear | None = None

    @property
    def cache_shape(self) -> CacheShape:
        attention = self.layers[0].attention
        return CacheShape(len(self.layers), attention.kv_heads, attention.head_dim)

    @property
    def vocabulary(self) -> int:
        return self.head.matrix.parts[0] if self.head else 0

    def hidden_step(self, ops: Operations[Rows]) -> Rows:
        """Embeddings to final hidden states."""
        x = self._stack(ops, ops.embeddings(self.width))
        return ops.norm(x, self.final_norm) if self.final_norm else x

    def logits_step(self, ops: Operations[Rows]) -> Rows:
        """Token ids, or embeddings if the table is elsewhere, to logits."""
        assert self.head
        x = ops.lookup(self.embedding) if self.embedding else ops.embeddings(self.width)
        return ops.linear(self._stack(ops, x), self.head, self.final_norm)

    def _stack(self, ops: Operations[Rows], x: Rows) -> Rows:
        if self.position_table is not None:
            x = ops.add_positions(x, self.position_table)
        for index, layer in enumerate(self.layers):
            attended = ops.attention(ops.linear(x, layer.qkv, layer.attention_norm), layer.attention, index)
            if index == len(self.layers) - 1:  # the other tokens have now left all that is needed of them in the cache
                x, attended = ops.keep(x), ops.keep(attended)
            x = ops.linear(attended, layer.attention_out, residual=x)
            x = ops.linear(ops.linear(x, layer.mlp_in, layer.mlp_norm), layer.mlp_out, residual=x)
        return x
