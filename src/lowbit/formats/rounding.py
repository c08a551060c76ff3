"""Quantize and dequantize in plain torch, on the portable layout. Kernels are tested against this file."""

from functools import cache

import torch
from torch import Tensor

from lowbit.formats.catalog import Format
from lowbit.formats.matrix import Matrix, pad_columns
from lowbit.formats.planes import load_codes, store_codes
from lowbit.formats.transform import hadamard

# A group tries these scales and shifts, relative to those that just span it. With 4 bits they give 19% less squared
# error than the best signed scale without a shift, and trying all 256 would gain only 3% more.
SCALE_STEPS, SHIFT_STEPS = range(0, 2), range(-2, 3)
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
        into.row_scales[rows] = unit = (weight.abs().amax(-1) / row_reach(format)).clamp_min(TINY)
        codes = _nearest(weight / unit[:, None], format)[1]
    else:
        codes, into.group_scales[rows], into.row_scales[rows] = _search(weight, format)
    store_codes(codes.to(torch.uint8).flatten(1), into, rows)


def round_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers in [-127, 127] and one scale per row."""
    scales = (x.abs().amax(-1) / 127).clamp_min(TINY)
    return (x / scales[..., None]).round(), scales


def row_reach(format: Format) -> float:
    """The level of a row's largest weight; with group bytes, the levels across its widest group."""
    if not format.has_group_bytes:
        return format.grid[-1] if format.grid else 127
    return format.span * min(format.max_scale, 14) / format.reach


@cache
def halves(format: Format) -> tuple[Tensor, Tensor]:
    """The nearest value and its code, as float32, for each interval of 1/2 from the grid's first value on."""
    with torch.inference_mode(False):
        grid = torch.tensor(format.grid, dtype=torch.float32, device="cpu")
        middles = torch.arange(format.grid[0] + 0.25, format.grid[-1] + 0.5, 0.5, device="cpu")
        places = (middles[:, None] - grid).abs().argmin(-1)
        return grid[places], places.float() if format.table else grid[places] + format.offset


def _nearest(exact: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Values and their codes."""
    if not format.grid:
        values = exact.round().clamp_(-format.offset, format.span - format.offset)
        return values, values + format.offset
    places = ((exact.clamp(format.grid[0], format.grid[-1]) - format.grid[0]) * 2).int()
    values, codes = (table.to(exact.device)[places] for table in halves(format))
    return values, codes


def _search(weight: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, the group bytes with the least squared error, and row scales."""
    groups, below, above = weight.unflatten(-1, (-1, format.group_size)), format.offset, format.span - format.offset
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Shifts are small, so a group that lies to one side of zero counts as nearly symmetric about it.
    extent = torch.maximum(highest - lowest, LOPSIDED * torch.maximum(highest, -lowest))
    unit = (extent.amax(-2, keepdim=True) / row_reach(format)).clamp_min(TINY)
    groups, middle = groups / unit, (highest + lowest) / (2 * unit)
    first_scale = (extent / unit * (format.reach / format.span)).round()

    def exact(scale: Tensor, shift: Tensor) -> Tensor:
        return (groups - (2 * shift - 8)).div_(scale)

    best, least = torch.full_like(extent, 16), torch.full_like(extent, torch.inf)
    for scale in ((first_scale + step).clamp(1, format.max_scale) for step in SCALE_STEPS):
        centred = (middle / 2 + scale * ((below - above) / 4) + 4).round().clamp(-SHIFT_STEPS[0], 15 - SHIFT_STEPS[-1])
        # These keep every level within int8.
        fewest, most = ((scale * below - 120) / 2).ceil(), ((135 - scale * above) / 2).floor()
        for shift in ((centred + step).clamp(fewest, most) for step in SHIFT_STEPS):
            tried = exact(scale, shift)
            error = (tried - _nearest(tried, format)[0]).square_().sum(-1, keepdim=True) * scale**2
            best, least = torch.where(error < least, 16 * scale + shift, best), torch.minimum(error, least)
    return _nearest(exact(best // 16, best % 16), format)[1], best[..., 0], unit[:, 0, 0]


def levels(matrix: Matrix) -> Tensor:
    """What the kernels multiply by, as float32: our own formats' int8 levels, or else the weights."""
    format = matrix.format
    if format.dtype is not None:
        return matrix.codes.view(format.dtype).to(torch.float32, copy=True)
    codes = load_codes(matrix)
    values = (codes.new_tensor(format.table)[codes.int()] if format.table else codes).float() - format.offset
    if matrix.group_scales is None:
        return values
    values, group = values.unflatten(-1, (-1, format.group_size)), matrix.group_scales[..., None]
    if format.has_group_bytes:
        return (values * (group >> 4) + 2 * (group & 15) - 8).flatten(1)
    return (values * group + (0 if matrix.group_offsets is None else matrix.group_offsets[..., None])).flatten(1)


def dequantize(matrix: Matrix) -> Tensor:
    """The float32 weight that a one-part matrix stands for."""
    (rows,) = matrix.parts
    weight = levels(matrix)
    if matrix.row_scales is not None and matrix.channel_scales is not None:
        weight = hadamard(weight.mul_(matrix.row_scales[:, None])).mul_(matrix.channel_scales)
    if matrix.order is not None:
        weight = weight[:, matrix.order.argsort()]
    return weight[:rows, : matrix.columns].contiguous()
