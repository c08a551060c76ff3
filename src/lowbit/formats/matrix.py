"""A quantized matrix: a few ordinary tensors and the format that explains them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from lowbit.formats.catalog import GROUP_SIZE, Format

PAD = 64
MAX_COLUMNS = 131_072  # 127 * 127 * MAX_COLUMNS stays below 2**31


def padded(size: int, multiple: int = PAD) -> int:
    return -(-size // multiple) * multiple


def pad_columns(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % PAD
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


@dataclass(frozen=True, eq=False)
class Matrix:
    """One or more weights that read the same input, stacked by rows.

    Each part's rows, and the columns, are padded with zeros to a multiple of `PAD`. The shapes below are the portable
    layout. A backend may rearrange the bytes within each run of `PAD` rows, but keeps the shapes.
    """

    format: Format
    parts: tuple[int, ...]  # rows of each stacked weight, without padding
    columns: int  # without padding
    codes: Tensor  # uint8 [rows, columns * bits / 8]
    group_scales: Tensor | None = None  # uint8 [rows, columns / GROUP_SIZE]
    row_scales: Tensor | None = None  # float32 [rows]
    channel_scales: Tensor | None = None  # float32 [columns], signed; multiplies the input before the Hadamard step

    ROW_FIELDS = ("codes", "group_scales", "row_scales")
    FIELDS = (*ROW_FIELDS, "channel_scales")

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first row of each part, then the padded row count."""
        return tuple(accumulate(map(padded, self.parts), initial=0))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self, fields: Sequence[str] = FIELDS) -> dict[str, Tensor]:
        return {name: tensor for name in fields if (tensor := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor], fields: Sequence[str] = FIELDS) -> "Matrix":
        changed: dict = {name: change(tensor) for name, tensor in self.tensors(fields).items()}
        return replace(self, **changed)

    def part(self, index: int) -> "Matrix":
        """A view of one stacked weight."""
        rows = slice(self.starts[index], self.starts[index + 1])
        return replace(self.map(lambda tensor: tensor[rows], self.ROW_FIELDS), parts=(self.parts[index],))

    def select(self, rows: Tensor) -> "Matrix":
        """Some rows of a matrix in the portable layout, for `dequantize`."""
        return replace(self.map(lambda tensor: tensor[rows], self.ROW_FIELDS), parts=(len(rows),))

    @staticmethod
    def allocate(
        format: Format,
        parts: Sequence[int],
        columns: int,
        zeros: Callable[[tuple[int, ...], torch.dtype], Tensor],
    ) -> "Matrix":
        rows, width = sum(map(padded, parts)), padded(columns)
        return Matrix(
            format,
            tuple(parts),
            columns,
            codes=zeros((rows, width * format.bits // 8), torch.uint8),
            group_scales=zeros((rows, width // GROUP_SIZE), torch.uint8) if format.has_group_scales else None,
            row_scales=zeros((rows,), torch.float32) if format.is_integer else None,
            channel_scales=zeros((width,), torch.float32) if format.is_integer else None,
        )
