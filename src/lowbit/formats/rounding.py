"""Quantize and dequantize in plain torch, on the portable layout. Kernels are tested against this file.

A group of 4-bit codes takes 16 bytes: the low nibbles hold its first 16 codes and the high nibbles the rest.
"""

import torch
from torch import Tensor

from lowbit.formats.catalog import GROUP_SIZE
from lowbit.formats.matrix import Matrix, pad_columns
from lowbit.formats.transform import hadamard

# A group tries these scales and shifts, relative to those that just span it. They give 19% less squared error than the
# best signed scale without a shift, and trying all 256 would gain only 3% more.
SCALE_STEPS, SHIFT_STEPS = range(0, 2), range(-2, 3)
ROW_SPAN = 15 * 14  # levels across a row's widest group
LOPSIDED = 1.6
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
    codes, into.group_scales[rows], into.row_scales[rows] = _search(weight)
    low, high = (codes + format.offset).to(torch.uint8).chunk(2, dim=-1)
    into.codes[rows] = (low | high << 4).flatten(1)


def round_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers in [-127, 127] and one scale per row."""
    scales = (x.abs().amax(-1) / 127).clamp_min(TINY)
    return (x / scales[..., None]).round(), scales


def _search(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """4-bit codes from -8, the group bytes with the least squared error, and row scales."""
    groups = weight.unflatten(-1, (-1, GROUP_SIZE))
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Shifts are small, so a group that lies to one side of zero counts as nearly symmetric about it.
    span = torch.maximum(highest - lowest, LOPSIDED * torch.maximum(highest, -lowest))
    unit = (span.amax(-2, keepdim=True) / ROW_SPAN).clamp_min(TINY)
    groups, middle, first_scale = groups / unit, (highest + lowest) / (2 * unit), (span / (15 * unit)).round()

    def codes_for(scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        exact = (groups - (2 * shift - 8)).div_(scale)
        return exact.round().clamp_(-8, 7), exact

    best, least = torch.full_like(span, 16), torch.full_like(span, torch.inf)
    for scale in ((first_scale + step).clamp(1, 15) for step in SCALE_STEPS):
        centred = (middle / 2 + scale / 4 + 4).round().clamp(-SHIFT_STEPS[0], 15 - SHIFT_STEPS[-1])
        for shift in (centred + step for step in SHIFT_STEPS):
            error = torch.sub(*codes_for(scale, shift)).square_().sum(-1, keepdim=True) * scale**2
            best, least = torch.where(error < least, 16 * scale + shift, best), torch.minimum(error, least)
    return codes_for(best // 16, best % 16)[0], best[..., 0], unit[:, 0, 0]


def levels(matrix: Matrix) -> Tensor:
    """What the kernels multiply by, as float32: int8 levels before the row scale, or a float format's weights."""
    format = matrix.format
    if format.dtype is not None:
        return matrix.codes.view(format.dtype).to(torch.float32, copy=True)
    if matrix.group_scales is None:
        return matrix.codes.float() - format.offset
    pairs = matrix.codes.unflatten(-1, (-1, GROUP_SIZE // 2))
    codes = torch.cat([pairs & 15, pairs >> 4], dim=-1).float() - format.offset
    group = matrix.group_scales[..., None]
    return (codes * (group >> 4) + 2 * (group & 15) - 8).flatten(1)


def dequantize(matrix: Matrix) -> Tensor:
    """The float32 weight that a one-part matrix stands for."""
    (rows,) = matrix.parts
    weight = levels(matrix)
    if matrix.row_scales is not None and matrix.channel_scales is not None:
        weight = hadamard(weight.mul_(matrix.row_scales[:, None])).mul_(matrix.channel_scales)
    return weight[:rows, : matrix.columns].contiguous()
