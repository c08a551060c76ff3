"""llama.cpp's blocks as codes. The `gguf` library gives the values of the types that are not here."""

from collections.abc import Callable
from functools import partial

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from lowbit.formats import Codes
from lowbit.hf.imported.pieces import Quantized, unpack
from lowbit.hf.stored import Piece

GROUP = 32

# Of blocks [rows, blocks, bytes]: codes, scales, and the value of code 0 unless the middle code is zero.
Parts = tuple[Tensor, Tensor, Tensor | None]


def is_readable(kind: Type) -> bool:
    try:
        gguf.dequantize(torch.zeros(gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8).numpy(), kind)
    except NotImplementedError:
        return False
    return True


def quantized(kind: Type, raw: Piece) -> Quantized:
    """`raw` holds each row's bytes."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]

    def decode(rows: slice) -> Codes | Tensor:
        if kind not in EXACT:
            return torch.from_numpy(gguf.dequantize(raw[rows].numpy(), kind))
        bits, split = EXACT[kind]
        codes, scales, lowest = split(raw[rows].unflatten(1, (-1, size)))
        offsets = None if lowest is None else (lowest + (1 << (bits - 1)) * scales).flatten(1)
        return Codes(codes.flatten(1), bits, GROUP, scales.flatten(1), offsets)

    bits = EXACT[kind][0] if kind in EXACT else 8 * size // weights
    return Quantized(kind.name, bits, (raw.shape[0], raw.shape[1] // size * weights), decode)


def _half(blocks: Tensor, index: int) -> Tensor:
    return blocks[..., 2 * index : 2 * index + 2].view(torch.float16).float()


def _nibbles(pairs: Tensor) -> Tensor:
    return torch.cat([pairs & 15, pairs >> 4], dim=-1)


def _small(blocks: Tensor, bits: int, has_minimum: bool) -> Parts:
    """A scale, perhaps a minimum, 32 fifth bits if any, and 16 bytes whose low nibbles come first."""
    codes = _nibbles(blocks[..., -16:])
    if bits == 5:
        codes |= unpack(blocks[..., -20:-16], 1) << 4
    return codes, _half(blocks, 0), _half(blocks, 1) if has_minimum else None


def _q8_0(blocks: Tensor) -> Parts:
    return blocks[..., 2:] ^ 128, _half(blocks, 0), None


def _k(blocks: Tensor, bits: int) -> Parts:
    """Eight groups: two units, a 6-bit multiple of each per group, fifth bits if any, and a byte for two groups."""
    multiples = gguf.quants.Q4_K.get_scale_min(blocks[..., 4:16].flatten(0, 1).numpy())
    scales, minima = (torch.from_numpy(x).view(*blocks.shape[:2], 8) for x in multiples)
    codes = _nibbles(blocks[..., -128:].unflatten(-1, (4, GROUP))).flatten(-2).unflatten(-1, (8, GROUP))
    if bits == 5:
        codes |= (blocks[..., None, 16:48] >> torch.arange(8, dtype=torch.uint8)[:, None] & 1) << 4
    return codes, _half(blocks, 0) * scales, -_half(blocks, 1) * minima


EXACT: dict[Type, tuple[int, Callable[[Tensor], Parts]]] = {
    Type.Q4_0: (4, partial(_small, bits=4, has_minimum=False)),
    Type.Q4_1: (4, partial(_small, bits=4, has_minimum=True)),
    Type.Q5_0: (5, partial(_small, bits=5, has_minimum=False)),
    Type.Q5_1: (5, partial(_small, bits=5, has_minimum=True)),
    Type.Q8_0: (8, _q8_0),
    Type.Q4_K: (4, partial(_k, bits=4)),
    Type.Q5_K: (5, partial(_k, bits=5)),
}
