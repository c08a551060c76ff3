"""Quantize and dequantize in plain torch, on the portable layout. Kernels are tested against this file.

A group of 4-bit codes takes 16 bytes: the low nibbles hold its first 16 codes and the high nibbles the rest.
"""

import torch
from torch import Tensor

from lowbit.formats.catalog import GROUP_SIZE, Format
from lowbit.formats.matrix import Matrix, pad_columns
from lowbit.formats.transform import hadamard

SEARCH = (-2, -1, 0, 1)  # group scales tried, relative to the one that just reaches the group's extreme
TINY = 1e-37  # the least scale, so that its reciprocal is finite


def quantize(weight: Tensor, into: Matrix, first_row: int = 0) -> None:
    """Round `weight` into the rows of `into` from `first_row` on, under its channel scales."""
    format, rows = into.format, slice(first_row, first_row + len(weight))
    weight = pad_columns(weight)
    if format.dtype is not None:
        into.codes[rows].view(format.dtype).copy_(weight)
        return
    assert into.row_scales is not None and into.channel_scales is not None
    weight = hadamard(weight.float() / into.channel_scales)
    if into.group_scales is None:
        codes, into.row_scales[rows] = round_input(weight)
        into.codes[rows] = codes + format.offset
        return
    codes, into.group_scales[rows], into.row_scales[rows] = _search(weight, format)
    low, high = (codes + format.offset).to(torch.uint8).chunk(2, dim=-1)
    into.codes[rows] = (low | high << 4).flatten(1)


def round_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers in [-127, 127] and one scale per row."""
    scales = (x.abs().amax(-1) / 127).clamp_min(TINY)
    return (x / scales[..., None]).round(), scales


def _search(weight: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, the group scale with the least squared error, and row scales."""
    groups = weight.unflatten(-1, (-1, GROUP_SIZE))
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Codes reach one step further down than up, so the scale's sign points that end at the group's extreme.
    reach = torch.where(highest > -lowest, highest, lowest) / -format.offset
    unit = (reach.abs().amax(-2, keepdim=True) / (format.max_group_scale + 0.5)).clamp_min(TINY)
    groups, centre = groups / unit, (reach / unit).abs().round()

    def codes_for(scale: Tensor) -> Tensor:
        return (groups / scale).round_().clamp_(-format.offset, format.offset - 1)

    best, least = torch.ones_like(reach), torch.full_like(reach, torch.inf)
    for step in SEARCH:
        scale = (centre + step).clamp(1, format.max_group_scale).copysign(reach)
        error = codes_for(scale).mul_(scale).sub_(groups).square_().sum(-1, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return codes_for(best), best[..., 0], unit[:, 0, 0]


def levels(matrix: Matrix) -> Tensor:
    """What the kernels multiply by, as float32: int8 levels before the row scale, or a float format's weights."""
    format = matrix.format
    if format.dtype is not None:
        return matrix.codes.view(format.dtype).to(torch.float32, copy=True)
    if matrix.group_scales is None:
        return matrix.codes.float() - format.offset
    pairs = matrix.codes.unflatten(-1, (-1, GROUP_SIZE // 2))
    codes = torch.cat([pairs & 15, pairs >> 4], dim=-1).float() - format.offset
    return (codes * matrix.group_scales[..., None]).flatten(1)


def dequantize(matrix: Matrix) -> Tensor:
    """The float32 weight that a one-part matrix stands for."""
    (rows,) = matrix.parts
    weight = levels(matrix)
    if matrix.row_scales is not None and matrix.channel_scales is not None:
        weight = hadamard(weight.mul_(matrix.row_scales[:, None])).mul_(matrix.channel_scales)
    return weight[:rows, : matrix.columns].contiguous()
