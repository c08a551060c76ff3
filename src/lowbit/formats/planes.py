"""Pack codes into bytes.

A plane of p bits takes 4p bytes for a step of 32 columns. Column c is in byte `c % 4p`, from bit `p * (c // 4p)` on, so
one shift and one mask give four neighbouring columns from a 32-bit word.
"""

import torch
from torch import Tensor

from lowbit.formats.catalog import STEP
from lowbit.formats.matrix import Matrix


def store_codes(codes: Tensor, into: Matrix, rows: slice) -> None:
    """From uint8 [rows, padded columns]."""
    for plane, bits in zip((into.codes, into.high_codes), into.format.planes):
        assert plane is not None
        fields = (codes & (1 << bits) - 1).unflatten(-1, (-1, 8 // bits, STEP * bits // 8))
        plane[rows] = (fields << _shifts(bits, codes.device)).sum(-2, dtype=torch.uint8).flatten(1)
        codes = codes >> bits % 8


def load_codes(matrix: Matrix) -> Tensor:
    """The inverse of `store_codes`."""

    def load(plane: Tensor, bits: int) -> Tensor:
        fields = plane.unflatten(-1, (-1, 1, STEP * bits // 8)) >> _shifts(bits, plane.device)
        return fields.flatten(1) & (1 << bits) - 1

    low, *high = matrix.format.planes
    codes = load(matrix.codes, low)
    return codes if matrix.high_codes is None else codes | load(matrix.high_codes, *high) << low


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)[:, None]
