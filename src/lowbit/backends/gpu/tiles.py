"""The tile shapes of the matmuls and of attention.

Triton 3.6 has given wrong sums for some shapes without any error, so there is a short table and no autotuning.
tests/test_gpu_tiles.py checks each entry on a real card.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from lowbit.backends.gpu.target import Target
from lowbit.formats import PAD, STEP, Format, Matrix

MAX_UNITS = 4096  # in a row that the one-token kernel can hold


class RowTile(NamedTuple):
    rows: int
    units: int
    warps: int


class AttentionTile(NamedTuple):
    rows: int
    warps: int
    stages: int


class Tile(NamedTuple):
    tokens: int
    rows: int
    depth: int  # listed as bytes of each row of the input; `fitted` gives it as the kernel's `DEPTH`
    splits: int  # at most
    weights_left: bool  # Hopper can then multiply codes straight from the registers that decoded them
    warps: int
    stages: int


# The fastest on an H100 for Llama-3-8B's matmuls: for up to 16, 32 and 64 tokens, and for more.
HOPPER_NIBBLES = (
    Tile(16, 64, 256, 4, True, 4, 3),
    Tile(32, 64, 128, 4, True, 4, 4),
    Tile(64, 64, 128, 4, True, 4, 4),
    Tile(128, 64, 128, 1, True, 4, 3),
)
HOPPER_WIDER = (
    Tile(16, 64, 256, 4, True, 4, 4),
    Tile(32, 64, 256, 2, True, 4, 4),
    Tile(64, 64, 256, 2, True, 4, 4),
    Tile(128, 128, 128, 1, True, 8, 4),
)
HOPPER_MANY_WAVES = Tile(128, 128, 128, 1, True, 4, 3)  # for int8, once there are two tiles for a processor
# Not tuned. Each fits 64 KB of shared memory.
OTHERS = (
    Tile(16, 64, 128, 4, False, 4, 3),
    Tile(32, 64, 128, 4, False, 4, 3),
    Tile(64, 64, 64, 4, False, 4, 3),
    Tile(128, 128, 64, 1, False, 8, 2),
)


def _units(matrix: Matrix) -> int:
    bits = matrix.format.bits
    return next_power_of_2(matrix.width // (STEP if bits < 8 else 128 // bits))


def holds_rows(matrix: Matrix) -> bool:
    return _units(matrix) <= MAX_UNITS


def for_one_token(matrix: Matrix, rows: int, target: Target) -> RowTile:
    """A few units a thread, and fewer when the rows take many waves of programs."""
    units = _units(matrix)
    warps = min(16, max(2, units // 64))
    bits = matrix.format.bits
    loads = 4 if bits >= 4 and rows > (512 if bits in (5, 6) else 128) * target.processors else 8
    return RowTile(PAD if target.is_interpreted else min(16, max(2, loads * 32 * warps // units)), units, warps)


def table_for(format: Format, target: Target) -> tuple[Tile, ...]:
    return OTHERS if format.bits == 32 or not target.is_hopper else HOPPER_NIBBLES if format.bits < 8 else HOPPER_WIDER


def for_many_tokens(matrix: Matrix, tokens: int, target: Target) -> Tile:
    *small, tile = table_for(matrix.format, target)
    if tokens <= small[-1].tokens or 2 * cdiv(matrix.rows, tile.rows) * cdiv(tokens, tile.tokens) < target.processors:
        tile = next((tile for tile in small if tokens <= tile.tokens), small[-1])
    splits, count = tile.splits, matrix.rows // tile.rows * cdiv(tokens, tile.tokens)
    if tile is HOPPER_WIDER[-1] and count > target.processors and matrix.format.is_transformed:
        tile = HOPPER_MANY_WAVES
    while splits > 1 and count * splits > 2 * target.processors:
        splits //= 2
    return fitted(tile._replace(splits=splits), matrix)


def for_experts(matrix: Matrix, tokens_each: int, target: Target) -> Tile:
    table = table_for(matrix.format, target)
    tile = next((tile for tile in table if tokens_each < tile.tokens), table[-1])
    return fitted(tile._replace(splits=1), matrix.part(0))


def for_attention(head_dim: int, target: Target) -> AttentionTile:
    """For long steps."""
    if target.is_hopper:
        return AttentionTile(128, 8, 2) if head_dim > 128 else AttentionTile(64, 4, 3)
    return AttentionTile(64, 4, 2 if head_dim <= 64 else 1)


def fitted(tile: Tile, matrix: Matrix) -> Tile:
    """Shrink a tile until it divides the matrix."""
    format, splits = matrix.format, tile.splits
    length = matrix.width // 2 if format.bits < 8 else matrix.width
    depth = tile.depth // (2 if format.is_imported else max(1, format.bits // 8))
    while length % depth:
        depth //= 2
    while length % (depth * splits):
        splits //= 2
    if matrix.rows % tile.rows:
        tile = tile._replace(rows=PAD, warps=4)
    return tile._replace(depth=depth, splits=splits)
