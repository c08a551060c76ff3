"""The formats' decoder, on the panels of `layout.py`. A step is 32 integer codes, or 4 words of floats.

Floats that are multiplied as int16 have longer steps, since each step has a scale.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import torch

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.arithmetic import ROUNDER, fma, maximum
from lowbit.backends.cpu.jit.language import LANES, Bytes, Floats, Int, Pointer, Value, constant, f32, i8, i16, i32
from lowbit.backends.cpu.kernels.inputs import FIXED_BITS, input_kind
from lowbit.backends.cpu.layout import FIELDS, span_columns, span_offsets
from lowbit.formats import PAD, STEP, Format

FLOAT_WORDS = 4
LEVEL_WORDS = STEP // 4
EACH_BYTE = 0x01010101

Vectors = Iterator[tuple[int, Value]]  # each with the index, within the step, of the input word that it multiplies


class Packed(NamedTuple):
    """A `Matrix`, as a kernel's argument."""

    codes: Bytes
    row_scales: Floats
    rows: Int
    width: Int


def columns_per_step(isa: Isa, format: Format) -> int:
    if input_kind(isa, format) == "int16":
        return PAD
    return STEP if format.is_integer else FLOAT_WORDS * 32 // format.bits


@dataclass(frozen=True)
class Panel:
    isa: Isa
    format: Format
    matrix: Packed
    index: Value

    @property
    def columns(self) -> int:
        """In a step."""
        return columns_per_step(self.isa, self.format)

    @property
    def step_bytes(self) -> int:
        return span_offsets(self.format)["end"] * self.columns // span_columns(self.format)

    def stream(self, step: Value) -> Pointer:
        """How far the panel's bytes have come by that step."""
        steps = self.matrix.width // self.columns
        return self.matrix.codes + self.index * (steps * self.step_bytes) + step * self.step_bytes

    def _field(self, name: str, step: Value, size: int) -> Pointer:
        """Of a field that takes `size` bytes a step."""
        within = step % (span_columns(self.format) // STEP) if self.format.group_size > STEP else constant(0)
        return self.stream(step - within) + within * size + span_offsets(self.format)[name]

    def words(self, step: Value) -> list[list[Pointer]]:
        """For each plane, where this step's vectors are."""
        counts = (self.columns * bits // 32 for bits in self.format.planes)
        starts = ((self._field(name, step, 4 * LANES * count).view(i32), count) for name, count in zip(FIELDS, counts))
        return [[start + word * LANES for word in range(count)] for start, count in starts]

    def group(self, name: str, step: Value, word: int = 0) -> Pointer:
        """Where the scales or offsets are of the group that holds that word of levels."""
        element = {None: i8, torch.float16: i16, torch.float32: f32}[self.format.scale_dtype]
        return self._field(name, step, 0).view(element) + 4 * word // self.format.group_size * LANES

    def scale_and_base(self, step: Value, word: int = 0) -> tuple[Value, Value]:
        """Each row's level is `height * scale + base`. Both come as int16, in both halves of the row's lane."""
        group = self.group("group_scales", step, word).load()
        group = group.shuffle([lane // 2 for lane in range(2 * LANES)]).to(i16, signed=False)
        scale = group >> 4
        return scale, group * 2 - scale * (32 + self.format.offset) - 8

    def float_terms(self, step: Value) -> list[Value]:
        """An imported format's scales, and its offsets if it has any."""
        terms = [self.group(name, step).load() for name in FIELDS[2 : 3 + self.format.has_offsets]]
        return [term if term.is_float else self.isa.from_float16(term) for term in terms]

    def heights(self, step: Value) -> Vectors:
        """An integer format's values plus its offset, as bytes. Those from one stored word come together."""
        planes, format = self.words(step), self.format
        load = cache(Pointer.load)  # most vectors straddle two cache lines, so a load costs double
        for word in sorted(range(LEVEL_WORDS), key=lambda word: [word % len(places) for places in planes[::-1]]):
            fields = []
            for places, bits, position in zip(planes, format.planes, (0, format.planes[0])):
                stored, distance = load(places[word % bits]), word // bits * bits - position
                fields.append(stored >> distance if distance >= 0 else stored << -distance)
            codes, *high = fields
            if high:  # the low plane's bits from one, and all others from the other
                codes = high[0] ^ (codes ^ high[0]) & ((1 << format.planes[0]) - 1) * EACH_BYTE
            if format.bits < 8 and not (format.table and self.isa.wraps_indices):
                codes &= ((1 << format.bits) - 1) * EACH_BYTE
            yield word, self.isa.look_up(format.table, codes.view(i8)).view(i32) if format.table else codes

    def levels(self, step: Value, bias: int) -> Vectors:
        """Our own formats' levels plus `bias`, which is 0 or 128, as bytes."""
        terms: dict[int, tuple[Value, Value]] = {}
        for word, biased in self.heights(step):
            if self.format.has_group_bytes:
                group = 4 * word // self.format.group_size
                if group not in terms:
                    scale, base = self.scale_and_base(step, word)
                    terms[group] = scale, (base + 128) * 0x0101
                # A level plus 128 fits a byte, so 16-bit arithmetic does two of them without a carry.
                biased = (biased.view(i16) * terms[group][0] + terms[group][1]).view(i32)
            yield word, biased if bias else flip_signs(biased)

    def floats(self, step: Value) -> Vectors:
        """A float format's weights as float32."""
        for index, place in enumerate(self.words(step)[0]):
            word = place.load()
            if self.format.dtype == torch.float32:
                yield index, word.view(f32)
            elif self.format.dtype == torch.bfloat16:
                yield 2 * index, (word << 16).view(f32)
                yield 2 * index + 1, (word & -0x10000).view(f32)
            else:
                yield 2 * index, self.isa.from_float16(word.to(i16))
                yield 2 * index + 1, self.isa.from_float16((word >> 16).to(i16))

    def fixed_point(self, step: Value) -> tuple[Vectors, Value]:
        """Bfloat16 weights as int16, and each row's unit. Those above a 64th of their row's largest stay exact."""
        sizes = reduce(maximum, (place.load().view(i16) & 0x7FFF for place in self.words(step)[0])).view(i32)
        leading = (maximum(sizes, sizes << 16) & 0x7F800000).view(f32)  # the largest weight's highest bit
        inverse, floats = 2.0 ** (FIXED_BITS - 1) / maximum(leading, 2.0**-100), self.floats(step)

        def rounded(weights: Value) -> Value:
            return fma(weights, inverse, ROUNDER).view(i32)

        pairs = (
            (index // 2, rounded(even) & 0xFFFF | rounded(odd) << 16) for (index, even), (_, odd) in zip(floats, floats)
        )
        return pairs, leading * 2.0 ** (1 - FIXED_BITS)


def flip_signs(biased: Value) -> Value:
    """Take 128 from each byte."""
    return biased ^ -0x7F7F7F80
