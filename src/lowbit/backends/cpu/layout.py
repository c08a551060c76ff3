"""The CPU's layout of a matrix.

A panel is 16 rows, and is one stream of bytes: a core reads that up to a tenth faster than a stream for each tensor. It
is a series of spans, each a step or a group of columns, whichever is longer. A span holds its share of each of `FIELDS`
in turn. Codes are interleaved across the rows by 32-bit words, so that a vector holds one word of each row and no sum
ever crosses lanes. Scales and offsets are interleaved one by one.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from lowbit.backends.cpu.jit.language import LANES
from lowbit.formats import PAD, STEP, Format, Matrix

FIELDS = ("codes", "high_codes", "group_scales", "group_offsets")


def span_columns(format: Format) -> int:
    return max(STEP, format.group_size)


@cache
def span_offsets(format: Format) -> dict[str, int]:
    """In bytes, where each field starts within a span, and where the span has its "end"."""
    tensors = _unallocated(format, [PAD], 2 * PAD).tensors(FIELDS)
    sizes = (LANES * tensor[0].nbytes * span_columns(format) // (2 * PAD) for tensor in tensors.values())
    return dict(zip([*tensors, "end"], accumulate(sizes, initial=0)))


def _unallocated(format: Format, parts: list[int], columns: int) -> Matrix:
    return Matrix.allocate(format, parts, columns, lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))


def allocate(format: Format, parts: list[int], columns: int, zeros: Callable[..., Tensor]) -> Matrix:
    """The `FIELDS` are columns of one buffer, so they keep their shapes, and slicing rows takes whole panels."""
    shapes = _unallocated(format, parts, columns)
    tensors = shapes.tensors(FIELDS)
    sizes = [tensor.shape[1] * tensor.itemsize for tensor in tensors.values()]
    pieces = zeros((shapes.rows, sum(sizes)), torch.uint8).split(sizes, dim=1)
    fields: dict = {name: piece.view(tensors[name].dtype) for name, piece in zip(tensors, pieces)}
    others = [name for name in Matrix.FIELDS if name not in FIELDS]
    return replace(shapes.map(lambda tensor: zeros(tensor.shape, tensor.dtype), others), **fields)


def fields(packed: Matrix) -> Iterator[tuple[str, Tensor]]:
    """Views [panel, row, span, unit] of each field, in the units that are interleaved."""
    offsets, panels = span_offsets(packed.format), len(packed.codes) // LANES
    shape = (panels, packed.width // span_columns(packed.format), offsets["end"])
    spans = packed.codes.as_strided(shape, (shape[1] * shape[2], shape[2], 1))
    for (name, tensor), piece in zip(packed.tensors(FIELDS).items(), spans.tensor_split([*offsets.values()][1:], -1)):
        units = piece.view(torch.int32 if name.endswith("codes") else tensor.dtype)
        yield name, units.unflatten(-1, (-1, LANES)).permute(0, 3, 1, 2)


def write(portable: Matrix, packed: Matrix) -> None:
    for name, target in fields(packed):
        target.copy_(getattr(portable, name).cpu().contiguous().view(target.dtype).view(target.shape))


def read(packed: Matrix) -> Matrix:
    changed: dict = {
        name: source.reshape(packed.rows, -1).contiguous().view(getattr(packed, name).dtype)
        for name, source in fields(packed)
    }
    return replace(packed, **changed)
