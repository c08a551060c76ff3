"""The operations that a step is written in, and the values that describe them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Protocol, TypeVar

from torch import Tensor

from lowbit.formats import Matrix

BLOCK_SIZE = 64  # tokens in one block of the KV cache

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu"]

# A rotary embedding with `axes` or a `switch` reads more from a position than a number. Above its low bits are the flag
# `LONG`, and then the token's distances from that number along a second and a third axis, signed. A plain number below
# `LONG` therefore means the same to every kind.
LONG_BIT, AXIS_BITS = 24, 19
LONG = 1 << LONG_BIT


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm when `centred`. Tensors are float32, padded with zeros like a matrix's columns."""

    width: int
    eps: float
    weight: Tensor
    bias: Tensor | None = None
    centred: bool = False

    def __post_init__(self) -> None:
        if self.bias is not None and self.bias.shape != self.weight.shape:
            raise ValueError("a bias does not fit its norm")


@dataclass(frozen=True, eq=False)
class Linear:
    """`(matrix @ x + bias) * scale`, activated. When `gated`, the activated first half multiplies the second."""

    matrix: Matrix
    bias: Tensor | None = None  # float32 [matrix.rows]
    activation: Activation | None = None
    gated: bool = False
    scale: float = 1.0
    cap: float | None = None  # a result y becomes `cap * tanh(y / cap)`

    def __post_init__(self) -> None:
        if self.bias is not None and self.bias.shape != (self.matrix.rows,):
            raise ValueError("a bias does not fit its layer")

    @property
    def width(self) -> int:
        """Columns of the result, with padding."""
        return self.matrix.rows // 2 if self.gated else self.matrix.rows


@dataclass(frozen=True, eq=False)
class Mixture:
    """Each token goes to the router's `top_k` best experts, which are the parts of `up` and `down`."""

    router: Linear  # a row for each expert, and perhaps one more, whose sigmoid weighs the shared expert
    top_k: int
    renormalises: bool  # whether the softmax is over the chosen experts alone
    up: Linear
    down: Linear

    @property
    def experts(self) -> int:
        return len(self.up.matrix.parts)

    @property
    def gates_shared(self) -> bool:
        return self.router.matrix.parts[0] > self.experts


@dataclass(frozen=True, eq=False)
class Rotary:
    """Channel i of a head turns with channel i + len(frequencies); channels past those stay as they are."""

    frequencies: Tensor  # float32
    scale: float = 1.0
    adjacent: bool = False  # channel 2i turns with channel 2i + 1 instead
    axes: Tensor | None = None  # int32: for each frequency, which of three axes gives its position
    switch: int | None = None  # positions from this on, and those marked `LONG`, take the other frequencies
    long_frequencies: Tensor | None = None


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int
    bits: int = 16
    is_fine: bool = True  # whether keys and values are worked out more precisely than bfloat16 would hold them


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention over the cache, on rows that hold queries, then keys, then values."""

    heads: int
    kv_heads: int
    head_dim: int
    key_column: int
    value_column: int
    scale: float
    window: int | None = None
    rotary: Rotary | None = None
    query_norm: Norm | None = None  # RMSNorm over each head
    key_norm: Norm | None = None
    cap: float | None = None  # of the scaled scores, as in `Linear`
    interleaved: bool = False  # each head's query, key and value lie together
    cache_bits: int = 16
    only_kept: bool = False  # no result is read but those of the batch's `kept` tokens

    @property
    def head_stride(self) -> int:
        return self.head_dim * (3 if self.interleaved else 1)


@dataclass(frozen=True)
class BlockTable:
    """The blocks of one sequence, in order."""

    blocks: tuple[Tensor, ...] = ()
    addresses: Tensor | None = None  # of the blocks, on their device
    address: int = 0  # of `addresses` itself


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, flat: each sequence's tokens lie side by side, with no padding."""

    positions: list[int]  # per token
    slots: list[int]  # per token: its index in its sequence's cache, or -1 if it is not stored
    visible: list[int]  # per token: it attends to this many of its sequence's first slots, at least 1
    starts: list[int]  # per sequence: its first token; then the token count
    tables: list[BlockTable]  # per sequence
    kept: list[int]  # the tokens whose results are wanted, rising

    def table_addresses(self) -> list[int]:
        """Per token."""
        addresses: list[int] = []
        for table, (start, stop) in zip(self.tables, pairwise(self.starts)):
            addresses += [table.address] * (stop - start)
        return addresses

    def run_starts(self, longest: int) -> list[int]:
        """Like `starts`, with each sequence cut into runs of at most that many tokens."""
        return [
            *(token for start, stop in pairwise(self.starts) for token in range(start, stop, longest)),
            self.starts[-1],
        ]


Rows = TypeVar("Rows")


class Operations(Protocol[Rows]):
    """What a backend offers to a step. `Rows` is its handle on one padded row of floats per token."""

    def embeddings(self, width: int) -> Rows:
        """The step's input, given as embeddings."""

    def lookup(self, table: Matrix) -> Rows:
        """The rows of `table` for the step's input, given as token ids."""

    def add_positions(self, x: Rows, table: Tensor) -> Rows:
        """Add the row of a padded float32 table for each token's position. May overwrite `x`."""

    def linear(self, x: Rows, linear: Linear, norm: Norm | None = None, residual: Rows | None = None) -> Rows:
        """`residual + linear(norm(x))`. May overwrite `residual`."""

    def joined(self, x: Rows, linears: Sequence[Linear], norm: Norm | None) -> Rows:
        """The results of several linear layers, side by side."""

    def mixture(self, x: Rows, mixture: Mixture, norm: Norm | None, shared: Rows | None) -> Rows:
        """`x + mixture(norm(x)) + shared`. May overwrite `x`."""

    def attention(self, qkv: Rows, attention: Attention, layer: int) -> Rows:
        """Store all the tokens' keys and values in that layer of the cache, and then attend."""

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        """`residual + norm(x)`. May overwrite `residual`."""

    def norm_columns(self, x: Rows, start: int, norm: Norm) -> Rows:
        """Normalise only the columns from `start` on, as far as the norm's padded width. May overwrite `x`."""

    def scale(self, x: Rows, factor: float) -> Rows:
        """May overwrite `x`."""

    def keep(self, x: Rows) -> Rows:
        """Only the batch's `kept` tokens."""
