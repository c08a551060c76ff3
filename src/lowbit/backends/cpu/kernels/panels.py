"""The packed layout of a matrix, and each format's decoder.

A panel is 16 rows. Their codes are interleaved by 32-bit words, so that a vector holds one word of each row and no sum
ever crosses lanes. Their group scales are interleaved by bytes. Kernels walk a panel in steps of 4 words: one group of
4-bit codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.language import LANES, Pointer, Value, f32, i16, i32
from lowbit.formats import GROUP_SIZE, Format

STEP_WORDS = 4
NIBBLES = 0x0F0F0F0F


def columns_per_step(format: Format) -> int:
    return STEP_WORDS * 32 // format.bits


@dataclass(frozen=True)
class Panel:
    format: Format
    codes: Pointer
    group_scales: Pointer

    @staticmethod
    def at(format: Format, codes: Pointer, group_scales: Pointer, columns: Value, index: Value) -> "Panel":
        rows = index * LANES
        return Panel(
            format, codes + rows * (columns * format.bits // 32), group_scales + rows * (columns // GROUP_SIZE)
        )

    def word(self, step: Value, index: int) -> Pointer:
        return self.codes + step * (STEP_WORDS * LANES) + index * LANES

    def scales(self, step: Value) -> Pointer:
        return self.group_scales + step * LANES

    def scale_and_base(self, step: Value) -> tuple[Value, Value]:
        """Each row's level is `code * scale + base`. Both come as int16, in both halves of the row's lane."""
        group = self.scales(step).load().shuffle([lane // 2 for lane in range(2 * LANES)]).to(i16, signed=False)
        scale = group >> 4
        return scale, group * 2 - scale * 40 - 8

    def nibbles(self, step: Value) -> Iterator[tuple[int, Value]]:
        """4-bit codes widened to bytes, each vector with the index of the input word that it multiplies."""
        for index in range(STEP_WORDS):
            word = self.word(step, index).load()
            yield index, word & NIBBLES
            yield index + STEP_WORDS, word >> 4 & NIBBLES

    def levels(self, step: Value, bias: int) -> Iterator[tuple[int, Value]]:
        """An integer format's levels plus `bias`, which is 0 or 128, as bytes."""

        def rebias(biased: Value) -> Value:
            return biased if bias else biased ^ -0x7F7F7F80  # 0x80 in each byte

        if not self.format.has_group_scales:
            yield from ((index, rebias(self.word(step, index).load())) for index in range(STEP_WORDS))
            return
        # A level plus 128 fits a byte, so 16-bit arithmetic does two of them without a carry.
        scale, base = self.scale_and_base(step)
        lift = (base + 128) * 0x0101
        for index, codes in self.nibbles(step):
            yield index, rebias((codes.view(i16) * scale + lift).view(i32))

    def floats(self, step: Value, isa: Isa) -> Iterator[tuple[int, Value]]:
        """A float format's weights as float32."""
        for index in range(STEP_WORDS):
            word = self.word(step, index).load()
            if self.format.dtype == torch.float32:
                yield index, word.view(f32)
            elif self.format.dtype == torch.bfloat16:
                yield 2 * index, (word << 16).view(f32)
                yield 2 * index + 1, (word & -0x10000).view(f32)
            else:
                yield 2 * index, isa.from_float16(word.to(i16))
                yield 2 * index + 1, isa.from_float16((word >> 16).to(i16))
