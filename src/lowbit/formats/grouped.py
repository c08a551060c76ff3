"""Hold other tools' codes, with their float scales, exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.formats.catalog import IMPORTED_BITS, IMPORTED_GROUP_SIZES, STEP, imported
from lowbit.formats.matrix import Matrix, pad_columns, padded
from lowbit.formats.planes import store_codes


@dataclass(frozen=True, eq=False)
class Codes:
    """`weight[:, order[j]] = scales * (codes[:, j] - 2 ** (bits - 1)) + offsets`, by the group of column j."""

    codes: Tensor  # uint8 [rows, columns]
    bits: int
    group_size: int  # the last group may be short
    scales: Tensor  # float32 [rows, groups]
    offsets: Tensor | None = None
    order: Tensor | None = None

    def __post_init__(self) -> None:
        rows, columns = self.codes.shape
        if self.bits not in IMPORTED_BITS or (self.group_size % STEP and self.group_size < columns):
            raise ValueError(f"lowbit has no kernels for {self.bits}-bit codes in groups of {self.group_size}.")
        if any(
            x is not None and x.shape != (rows, -(-columns // self.group_size)) for x in (self.scales, self.offsets)
        ):
            raise ValueError(f"The scales do not fit {rows} x {columns} codes in groups of {self.group_size}.")

    def stacks_with(self, other: "Codes") -> bool:
        return self.bits == other.bits and torch.equal(self.inputs(), other.inputs())

    def inputs(self) -> Tensor:
        return torch.arange(self.codes.shape[1], device=self.codes.device) if self.order is None else self.order.long()

    def spread(self, terms: Tensor, group_size: int) -> Tensor:
        """Scales or offsets for smaller groups, which go on into the padding."""
        starts = torch.arange(0, padded(self.codes.shape[1]), group_size, device=terms.device)
        return terms[:, (starts // self.group_size).clamp_max(terms.shape[1] - 1)]


def hold(parts: Sequence[Codes]) -> Matrix:
    """Stack the parts in the smallest format that changes no weight."""
    first, columns = parts[0], parts[0].codes.shape[1]
    assert all(part.stacks_with(first) for part in parts)
    sizes = [padded(columns), *(part.group_size for part in parts if part.group_size < columns)]
    group_size = next(size for size in IMPORTED_GROUP_SIZES if not any(other % size for other in sizes))
    terms = [x for part in parts for x in (part.scales, part.offsets) if x is not None]
    dtype = torch.float16 if all(torch.equal(x.half().float(), x.float()) for x in terms) else torch.float32
    has_offsets = any(part.offsets is not None and bool(part.offsets.any()) for part in parts)
    reorders = bool((first.inputs().diff() != 1).any())
    matrix = Matrix.allocate(
        imported(first.bits, group_size, dtype, has_offsets, reorders),
        [len(part.codes) for part in parts],
        columns,
        lambda shape, dtype: first.codes.new_zeros(shape, dtype=dtype),
    )
    if matrix.order is not None:
        matrix.order.copy_(torch.arange(padded(columns)))[:columns] = first.inputs()
    for part, start in zip(parts, matrix.starts):
        rows = slice(start, start + len(part.codes))
        store_codes(pad_columns(part.codes), matrix, rows)
        for target, source in ((matrix.group_scales, part.scales), (matrix.group_offsets, part.offsets)):
            if target is not None and source is not None:
                target[rows] = part.spread(source, group_size)
    check(matrix)
    return matrix


def check(matrix: Matrix) -> None:
    """Refuse contents that would lead a kernel outside its buffers."""
    order = matrix.order
    if order is not None and not torch.equal(order.sort().values.cpu(), torch.arange(len(order), dtype=order.dtype)):
        raise ValueError("A quantized weight's order of columns does not name each column once.")
