"""The CPU's layout of the KV cache.

Keys and values are int16 with a scale per token and head. They feed the int16 dot product as they are, at twice the
rate of float32, and they are about as precise as float16 without its limit on range.

One head of one layer of a block is a record of 32-bit words:

    keys        [width / 2, BLOCK_SIZE] pairs of channels; each key has a length of `KEY_LENGTH`
    values      [BLOCK_SIZE / 2, width] pairs of tokens; each value's largest channel is at most `VALUE_PEAK`
    key scales  [BLOCK_SIZE] float32
    exponents   [BLOCK_SIZE] float32; a value's scale is 2 to this power

The 8-bit cache has the same pairs as int8, which are widened as they are read. There, the largest channel of each key
and value is 127, and exponents are not whole numbers.

A matrix unit has no int16 product. Where it has one for bfloat16, the 16-bit cache holds the same integers rounded to
that type, and so never a NaN, which a weight of zero would not hide from the block's next user. A model that computes
in float32 or float16 keeps int16 there too.
"""

from dataclasses import dataclass

import torch
from llvmlite import ir
from torch import Tensor
from torch.nn.functional import pad

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.arithmetic import clamp, exp2, power_of_two, round_to_int, to_bfloat16
from lowbit.backends.cpu.jit.language import LANES, Value, f32, i8, i16
from lowbit.backends.operations import BLOCK_SIZE, CacheShape
from lowbit.formats import padded

KEY_LENGTH = 16_000  # queries too, so that the sum of a channel of each fits int16
VALUE_BITS = 13
VALUE_PEAK = 1 << VALUE_BITS
LEAST_EXPONENT = -60


@dataclass(frozen=True)
class Record:
    """Offsets in words."""

    head_dim: int
    bits: int
    is_float: bool

    @staticmethod
    def on(isa: Isa, cache: CacheShape) -> "Record":
        has_unit = isa.multiplies_bfloat16 and isa.matrix_tile is not None
        return Record(cache.head_dim, cache.bits, has_unit and cache.bits == 16 and not cache.is_fine)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_float else torch.int16 if self.bits == 16 else torch.int8

    @property
    def element(self) -> ir.Type:
        return i16 if self.bits == 16 else i8

    def rounded(self, x: Value, element: ir.Type) -> Value:
        """Scaled floats as they are stored."""
        # Only a NaN needs the clamp. A sum that overflowed with it would spoil the tokens that it is crossed with.
        whole = clamp(round_to_int(x), -KEY_LENGTH, KEY_LENGTH).to(element)
        return to_bfloat16(whole.to(f32)) if self.is_float else whole

    def inverse_scales(self, exponents: Value) -> Value:
        return power_of_two(-exponents) if self.bits == 16 else exp2(-exponents)

    @property
    def width(self) -> int:
        return padded(self.head_dim, 2 * LANES if self.is_float else LANES)

    @property
    def values(self) -> int:
        return BLOCK_SIZE * self.width * self.bits // 32

    @property
    def key_scales(self) -> int:
        return 2 * self.values

    @property
    def exponents(self) -> int:
        return self.key_scales + BLOCK_SIZE

    @property
    def size(self) -> int:
        return self.exponents + BLOCK_SIZE

    def decode(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """int32 [..., size] to keys and values [..., BLOCK_SIZE, head_dim]."""
        keys, values, scales, exponents = records.tensor_split([self.values, self.key_scales, self.exponents], -1)
        keys = keys.view(self.dtype).unflatten(-1, (-1, BLOCK_SIZE, 2)).transpose(-3, -2).flatten(-2)
        values = values.view(self.dtype).unflatten(-1, (-1, self.width, 2)).mT.flatten(-3, -2)
        return (
            keys[..., : self.head_dim] * scales.view(torch.float32)[..., None],
            values[..., : self.head_dim] * exponents.view(torch.float32).exp2()[..., None],
        )

    def encode(self, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = (pad(x.float(), (0, self.width - self.head_dim)) for x in (keys, values))
        scales, exponents = keys.abs().amax(-1) / 127, (values.abs().amax(-1) / 127).log2()
        if self.bits == 16:
            scales, exponents = keys.norm(dim=-1) / KEY_LENGTH, values.abs().amax(-1).log2().floor() + 1 - VALUE_BITS
        scales, exponents, dtype = scales.clamp_min(1e-30), exponents.clamp_min(LEAST_EXPONENT), self.dtype
        if self.is_float:
            scales = scales.log2().ceil().exp2()
        keys, values = (
            (x / scale[..., None]).round().short().to(dtype)
            for x, scale in ((keys, scales), (values, exponents.exp2()))
        )
        keys = keys.unflatten(-1, (-1, 2)).transpose(-3, -2).flatten(-3)
        values = values.unflatten(-2, (-1, 2)).mT.flatten(-3)
        return torch.cat([field.view(torch.int32) for field in (keys, values, scales, exponents)], dim=-1)
