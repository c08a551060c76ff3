"""Rows of a matrix that another tool has quantized."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from lowbit import formats
from lowbit.formats import STEP, Codes, hold
from lowbit.formats.catalog import IMPORTED_BITS


@dataclass(frozen=True, eq=False)
class Quantized:
    kind: str  # as its own tool names it
    bits: int
    shape: tuple[int, int]
    decode: Callable[[slice], Codes | Tensor]  # some rows: as codes if our kernels can hold them, or else as values

    def __getitem__(self, rows: slice) -> Tensor:
        decoded = self.decode(rows)
        return formats.dequantize(hold([decoded])) if isinstance(decoded, Codes) else decoded


def affine(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Codes | Tensor:
    """`scales * (codes - zeros)`, where `groups` gives each column's group. Without `zeros`, the middle code is 0."""
    scales, middle, columns = scales.float(), 1 << (bits - 1), len(groups)
    order, size = groups.argsort(stable=True), max(1, int((groups == 0).sum()))
    is_even = torch.equal(groups[order], torch.arange(columns) // size) and scales.shape[1] == -(-columns // size)
    if not (is_even and bits in IMPORTED_BITS and (size % STEP == 0 or size == columns)):
        return scales[:, groups] * (codes.float() - (middle if zeros is None else zeros[:, groups]))
    offsets = None if zeros is None else scales * (middle - zeros.float())
    if torch.equal(order, torch.arange(columns)):
        return Codes(codes, bits, size, scales, offsets)
    return Codes(codes[:, order], bits, size, scales, offsets, order)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Cut each row, taken as a little-endian stream of bits, into uint8 codes."""
    stream = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([stream >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-1).flatten(-2)
    single = torch.from_numpy(numpy.unpackbits(stream.numpy(), axis=-1, bitorder="little")).unfold(-1, bits, bits)
    return sum((single[..., place] << place for place in range(1, bits)), single[..., 0])


def misfit(name: str, method: str) -> ValueError:
    return ValueError(
        f"The {method} tensors of {name} are incomplete, or their shapes do not fit each other or the config. "
        "The checkpoint is damaged: download it again."
    )
