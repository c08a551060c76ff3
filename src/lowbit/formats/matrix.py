"""A quantized matrix: a few ordinary tensors and the format that explains them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from lowbit.formats.catalog import Format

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
    layout. A backend may rearrange the bytes of each run of `PAD` rows, even between tensors, but keeps the shapes.
    """

    format: Format
    parts: tuple[int, ...]  # rows of each stacked weight, without padding
    columns: int  # without padding
    codes: Tensor  # uint8 [rows, columns * bits / 8], for the bits of the format's first plane
    group_scales: Tensor | None = None  # [rows, groups]: group bytes, or an imported format's floats
    row_scales: Tensor | None = None  # float32 [rows]
    channel_scales: Tensor | None = None  # float32 [columns], signed; multiplies the input before the Hadamard step
    high_codes: Tensor | None = None  # like `codes`, for the second plane
    group_offsets: Tensor | None = None  # like an imported format's `group_scales`
    order: Tensor | None = None  # int32 [columns]: the input that each column of an imported format multiplies

    ROW_FIELDS = ("codes", "high_codes", "group_scales", "group_offsets", "row_scales")
    FIELDS = (*ROW_FIELDS, "channel_scales", "order")

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first row of each part, then the padded row count."""
        return tuple(accumulate(map(padded, self.parts), initial=0))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def width(self) -> int:
        return padded(self.columns)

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
        names = ("codes", "high_codes")
        fields = {name: zeros((rows, width * bits // 8), torch.uint8) for name, bits in zip(names, format.planes)}
        for name in ("group_scales", "group_offsets")[: bool(format.group_size) + format.has_offsets]:
            fields[name] = zeros((rows, width // format.group_size), format.scale_dtype or torch.uint8)
        if format.is_transformed:
            fields |= {"row_scales": zeros((rows,), torch.float32), "channel_scales": zeros((width,), torch.float32)}
        if format.reorders:
            fields["order"] = zeros((width,), torch.int32)
        return Matrix(format, tuple(parts), columns, **fields)
