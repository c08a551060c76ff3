"""A decoder stack as frozen data, and its step, written once for every backend."""

from dataclasses import dataclass

from torch import Tensor

from lowbit.backends.operations import Attention, CacheShape, Linear, Norm, Operations, Rows
from lowbit.formats import Matrix, padded


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear

    def fits(self, width: int) -> bool:
        """Whether each part takes what the one before it gives."""
        heads = self.attention
        linears = (self.qkv, self.attention_out, self.mlp_in, self.mlp_out)
        columns = (width, heads.heads * heads.head_dim, width, self.mlp_in.matrix.parts[0])
        return (
            self.attention_norm.width == self.mlp_norm.width == width
            and all(norm is None or norm.width == heads.head_dim for norm in (heads.query_norm, heads.key_norm))
            and tuple(linear.matrix.columns for linear in linears) == columns
            and self.attention_out.matrix.parts == self.mlp_out.matrix.parts == (width,)
            and heads.value_column + heads.kv_heads * heads.head_dim <= self.qkv.width
        )


@dataclass(frozen=True, eq=False)
class Decoder:
    width: int
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    position_table: Tensor | None = None  # learned positions
    embedding: Matrix | None = None
    head: Linear | None = None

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
