"""Formats, matrices and layers, in the form that the kernels take them."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.formats import Format, Matrix


class Coding(NamedTuple):
    """Kernels are compiled for it."""

    bits: int
    low_bits: int
    high_bits: int
    group_size: int
    offset: int
    is_imported: bool
    # Of a format with a table; each is a few runs of 8 bytes, as pairs of words. See `decode.look_up`.
    runs: tuple[int, ...]
    masks: tuple[int, ...]
    bases: tuple[int, ...]


@cache
def coding_of(format: Format) -> Coding:
    table = format.table
    runs, masks, bases = [table], [], []
    if len(table) > 16:
        bases = [table[::8]]
        rests = [tuple(height - table[start] for height in table[start : start + 8]) for start in range(0, 64, 8)]
        runs = list(dict.fromkeys(rests))
        masks = [tuple(255 * (rest == run) for rest in rests) for run in runs]
    low, high = (*format.planes, 0)[:2]
    words = map(_words, (runs, masks, bases))
    return Coding(format.bits, low, high, format.group_size, format.offset, format.is_imported, *words)


def _words(runs: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple(word for (word,) in struct.iter_unpack("<i", b"".join(map(bytes, runs))))


class Ending(NamedTuple):
    """What a matmul does with its sums, as `Linear` describes it."""

    scale: float
    cap: float | None
    activation: str | None
    gated: bool
    adds: bool  # to what the output holds
    width: int | None  # of an output that lacks its padding


class Heads(NamedTuple):
    """What the attention kernels are compiled for."""

    stride: int  # of a token's row of queries, keys and values
    head_stride: int
    key_column: int
    value_column: int
    kv_heads: int
    head_dim: int
    width: int  # a power of two that holds a head
    pairs: int  # that the rotary embedding turns
    adjacent: bool
    cap: float | None  # in base 2
    cache_bits: int
    record_size: int  # elements of one head of a block


class Raw(NamedTuple):
    """For a matmul that prepares its own input."""

    x: Any
    channel_scales: Any
    order: Any
    counters: Any


class Packed(NamedTuple):
    codes: Any
    high_codes: Any
    group_scales: Any
    group_offsets: Any
    row_scales: Any


def packed(matrix: Matrix, by_words: bool) -> Packed:
    """Integer codes come as bytes, or else as the widest integers that one step of their plane holds, up to 8 bytes."""
    format = matrix.format

    def view(plane: Tensor | None, bits: int) -> Tensor | None:
        kind = torch.int8 if not by_words else torch.int64 if bits == 2 else torch.int32
        return plane if plane is None else plane.view(format.dtype or kind)

    scales = matrix.group_scales
    if scales is not None and format.group_size == 16:  # a step's two bytes at once
        scales = scales.view(torch.uint16)
    codes, high_codes = view(matrix.codes, format.planes[0]), view(matrix.high_codes, format.planes[-1])
    return Packed(codes, high_codes, scales, matrix.group_offsets, matrix.row_scales)
