"""The packed layout of a matrix, and the formats' decoder.

A panel is 16 rows. Their codes are interleaved by 32-bit words, so that a vector holds one word of each row and no sum
ever crosses lanes. Their groups' terms are interleaved one by one. Kernels walk a panel in steps: 32 columns of an
integer format, or 4 words of a float one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.language import LANES, Bytes, Floats, Int, Pointer, Value, Words, f32, i8, i16, i32
from lowbit.formats import STEP, Format

FLOAT_WORDS = 4
LEVEL_WORDS = STEP // 4
EACH_BYTE = 0x01010101

Vectors = Iterator[tuple[int, Value]]  # each with the index, within the step, of the input word that it multiplies


class Packed(NamedTuple):
    """A `Matrix`, as a kernel's argument."""

    codes: Words
    high_codes: Words
    group_scales: Bytes
    group_offsets: Bytes
    row_scales: Floats
    rows: Int
    width: Int


def columns_per_step(format: Format) -> int:
    return STEP if format.is_integer else FLOAT_WORDS * 32 // format.bits


@dataclass(frozen=True)
class Panel:
    isa: Isa
    format: Format
    matrix: Packed
    index: Value

    def words(self, step: Value) -> list[list[Pointer]]:
        """For each plane, where this step's vectors are."""
        columns, places = columns_per_step(self.format), []
        for plane, bits in zip((self.matrix.codes, self.matrix.high_codes), self.format.planes):
            count = columns * bits // 32
            start = plane + self.index * (self.matrix.width * bits // 32 * LANES) + step * (count * LANES)
            places.append([start + word * LANES for word in range(count)])
        return places

    def group(self, terms: Pointer, step: Value, word: int = 0) -> Pointer:
        """Where the scales or offsets are of the group that holds that word of levels."""
        size = self.format.group_size
        element = {None: i8, torch.float16: i16, torch.float32: f32}[self.format.scale_dtype]
        group = step * (STEP // size) + 4 * word // size if size <= STEP else step // (size // STEP)
        return terms.view(element) + self.index * (self.matrix.width // size * LANES) + group * LANES

    def scale_and_base(self, step: Value, word: int = 0) -> tuple[Value, Value]:
        """Each row's level is `height * scale + base`. Both come as int16, in both halves of the row's lane."""
        group = self.group(self.matrix.group_scales, step, word).load()
        group = group.shuffle([lane // 2 for lane in range(2 * LANES)]).to(i16, signed=False)
        scale = group >> 4
        return scale, group * 2 - scale * (32 + self.format.offset) - 8

    def float_terms(self, step: Value) -> list[Value]:
        """An imported format's scales, and its offsets if it has any."""
        places = (self.matrix.group_scales, self.matrix.group_offsets)[: 1 + self.format.has_offsets]
        terms = [self.group(place, step).load() for place in places]
        return [term if term.is_float else self.isa.from_float16(term) for term in terms]

    def heights(self, step: Value) -> Vectors:
        """An integer format's values plus its offset, as bytes. Those from one stored word come together."""
        planes, format = self.words(step), self.format
        for word in sorted(range(LEVEL_WORDS), key=lambda word: word % len(planes[0])):
            fields = []
            for places, bits, position in zip(planes, format.planes, (0, format.planes[0])):
                stored, distance = places[word % bits].load(), word // bits * bits - position
                moved = stored >> distance if distance >= 0 else stored << -distance
                fields.append(moved if bits == 8 else moved & ((1 << bits) - 1 << position) * EACH_BYTE)
            codes = fields[0] | fields[1] if len(fields) > 1 else fields[0]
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


def flip_signs(biased: Value) -> Value:
    """Take 128 from each byte."""
    return biased ^ -0x7F7F7F80
