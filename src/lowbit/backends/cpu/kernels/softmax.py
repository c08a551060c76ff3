"""Attention's online softmax, in base 2, one block of the cache at a time.

A row's running state is its weighted sum of values, 16 lanes that add up to its denominator, and the power of two that
both are to be multiplied by.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from lowbit.backends.cpu.blocks import VALUE_PEAK
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.arithmetic import (
    LOG2_E,
    ROUNDER,
    across_each,
    capped,
    ceil_div,
    exp2,
    fma,
    maximum,
    minimum,
    power_of_two,
    total,
)
from lowbit.backends.cpu.jit.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    constant,
    f32,
    i16,
    i32,
    loop,
    overloaded,
    select,
    stack,
    when,
    zeros,
)
from lowbit.backends.cpu.kernels.heads import Heads
from lowbit.backends.operations import BLOCK_SIZE
from lowbit.formats import padded

TASK_ROWS = 48
WEIGHT_PEAK = 4090  # a block's largest softmax weight lies between half of this and this
LOWEST = -1e38  # below any real score
MASKED = 2 * LOWEST
# `WEIGHT_PEAK` * 2**x on [-0.5, 0.5]; its relative error of 8e-5 is below that of rounding the weights.
SCALED_EXP2 = tuple(WEIGHT_PEAK * term for term in (5.5171669e-2, 2.4261112e-1, 6.9326099e-1, 9.9992807e-1))

assert BLOCK_SIZE * VALUE_PEAK * (WEIGHT_PEAK + 1) < 2**31


def tokens_per_task(heads: Heads) -> int:
    return max(1, TASK_ROWS // heads.group)


def state_size(heads: Heads) -> int:
    return heads.record.width + 2 * LANES


@dataclass(frozen=True)
class State:
    heads: Heads
    start: Pointer

    def __getitem__(self, index: Value) -> "State":
        return State(self.heads, self.start + index * state_size(self.heads))

    @property
    def denominator(self) -> Pointer:
        return self.start + self.heads.record.width

    @property
    def exponent(self) -> Pointer:
        return self.denominator + LANES

    def clear(self) -> None:
        self.start.store(zeros(f32, self.heads.record.width + LANES))
        self.exponent.store(constant(LOWEST, f32).splat())

    def rebase(self, exponent: Value) -> tuple[Value, Value]:
        """Adopt the larger exponent. Gives the factors for the present sums and for those that are to be added."""
        old = self.exponent.load()
        new = maximum(old, exponent)
        self.exponent.store(new)
        return power_of_two(old - new), power_of_two(exponent - new)

    def merge(self, other: "State") -> None:
        keep, gain = self.rebase(other.exponent.load())
        for at in range(0, self.heads.record.width + LANES, LANES):
            _blend(self.start + at, keep, (other.start + at).load(), gain)

    def finish(self, out: Pointer) -> None:
        out.store(self.start.load(self.heads.head_dim) * (1 / total(self.denominator.load())))


def _blend(sums: Pointer, keep: Value, more: Value, gain: Value) -> None:
    sums.store(fma(more, gain, sums.load() * keep))


@dataclass(frozen=True)
class Rows:
    """The rows of one task."""

    heads: Heads
    first_token: Value
    count: Value
    queries: Pointer
    visible: Pointer
    window: Value

    def token(self, row: Value) -> Value:
        return self.first_token + row // self.heads.group

    def slots_seen(self, row: Value) -> tuple[Value, Value]:
        stop = self.visible[self.token(row)]
        return maximum(stop - self.window, 0), stop


def add_block(isa: Isa, rows: Rows, states: State, record: Pointer, upcoming: Pointer, first_slot: Value) -> None:
    """Add one block to the rows' states. Each stage covers all rows, so that no long chain holds up the core."""
    heads, layout = rows.heads, rows.heads.record
    most = padded(tokens_per_task(heads) * heads.group, LANES)
    logs, weights, peaks = stack(f32, most * BLOCK_SIZE), stack(i32, most * BLOCK_SIZE // 2), stack(f32, most * LANES)
    block_exponents, keeps, gains = stack(f32, most), stack(f32, most), stack(f32, most)
    key_scales, value_exponents = (record.view(f32) + field for field in (layout.key_scales, layout.exponents))
    for at in range(layout.key_scales, layout.size, LANES):
        (upcoming + at).prefetch()
    filled_pairs = minimum(ceil_div(rows.slots_seen(rows.count - 1)[1] - first_slot, 2), BLOCK_SIZE // 2)
    with (
        when(first_slot.equals(0)),
        loop(0, filled_pairs * (layout.width * layout.bits // 16), LANES) as word,
    ):  # no block came before it
        (record + layout.values + word).prefetch()

    def score(row: Value, column: Value, dots: Value) -> None:
        # A value's exponent joins its score, so that the rounded weights apply to the stored integers.
        query = rows.queries.view(f32) + row * heads.query_words
        scales, exponents = (
            (key_scales + column).load() * query[heads.query_words - 1],
            (value_exponents + column).load(),
        )
        if heads.cap:
            log = capped(dots.to(f32) * scales, constant(heads.cap * LOG2_E, f32)) + exponents
        else:
            log = fma(dots.to(f32), scales, exponents)
        (logs + row * BLOCK_SIZE + column).store(log)

    keys = record.view(layout.element), upcoming.view(layout.element)
    Products(isa, rows.queries, heads.query_words, *keys, layout.width // 2, BLOCK_SIZE, score).run(rows)

    is_edge = (rows.slots_seen(rows.count - 1)[0] > first_slot) | (
        rows.visible[rows.first_token] < first_slot + BLOCK_SIZE
    )
    with when(is_edge), loop(0, rows.count) as row:
        start, stop = rows.slots_seen(row)
        seen = (constant(range(BLOCK_SIZE), i32) + (first_slot - start).to(i32)).within((stop - start).to(i32))
        line = logs + row * BLOCK_SIZE
        line.store(select(seen, line.load(BLOCK_SIZE), MASKED))
    with loop(0, rows.count) as row:
        (peaks + row * LANES).store(reduce(maximum, (logs + row * BLOCK_SIZE).load(BLOCK_SIZE).split()))
    with loop(0, rows.count, LANES) as row:
        highest = across_each(maximum, [(peaks + row * LANES + at * LANES).load() for at in range(LANES)])
        (block_exponents + row).store(maximum(overloaded("llvm.ceil", highest), LOWEST))

    inverse_scales = layout.inverse_scales(value_exponents.load(BLOCK_SIZE)).split()
    with loop(0, rows.count) as row:
        exponent = block_exponents[row].splat()
        powers = [exp2(log - exponent, SCALED_EXP2) for log in (logs + row * BLOCK_SIZE).load(BLOCK_SIZE).split()]
        for at in (0, 2):
            low, high = ((power + ROUNDER).view(i16) for power in powers[at : at + 2])
            (weights + row * (BLOCK_SIZE // 2) + at * LANES // 2).store(low.shuffle(range(0, 4 * LANES, 2), high))
        mass = reduce(lambda mass, pair: fma(pair[0], pair[1], mass), zip(powers, inverse_scales), zeros(f32))
        keep, gain = states[row].rebase(exponent)
        _blend(states[row].denominator, keep, mass, gain)
        keeps[row], gains[row] = keep[0], gain[0]

    def accumulate(row: Value, column: Value, sums: Value) -> None:
        _blend(states[row].start + column, keeps[row], sums.to(f32), gains[row])

    values = (record + layout.values).view(layout.element), (upcoming + layout.values).view(layout.element)
    Products(isa, weights, BLOCK_SIZE // 2, *values, filled_pairs, layout.width, accumulate).run(rows)


@dataclass(frozen=True)
class Products:
    """`inputs` [rows, depth] times `matrix` [depth, width], both in pairs. The inputs are int16."""

    isa: Isa
    inputs: Pointer
    input_stride: int
    matrix: Pointer
    upcoming: Pointer  # the next block's matrix
    depth: Value | int
    width: int
    use: Callable[[Value, Value, Value], None]  # takes a row, a column and 16 sums

    def run(self, rows: Rows) -> None:
        """In full tiles, and then by single tokens. Those are what decoding has, so they prefetch."""
        full = self.isa.tile.rows
        narrow = max(height for height in range(1, full + 1) if rows.heads.group % height == 0)
        whole = rows.count - rows.count % math.lcm(full, narrow) if narrow < full else constant(0)
        with loop(whole, rows.count, narrow) as row:
            self._tile(row, narrow, prefetches=True)
        if narrow < full:
            with loop(0, whole, full) as row:
                self._tile(row, full, prefetches=False)

    def _tile(self, first: Value, height: int, prefetches: bool) -> None:
        fitting = min(4, self.isa.tile.rows * self.isa.tile.vectors // height)
        vectors = max(count for count in range(1, fitting + 1) if self.width // LANES % count == 0)
        inputs = self.inputs + first * self.input_stride
        with loop(0, self.width // (vectors * LANES)) as across:
            start = across * (vectors * LANES) if vectors * LANES < self.width else constant(0)
            sums = [[Variable(zeros(i32)) for _ in range(vectors)] for _ in range(height)]
            with loop(0, self.depth, 2) as pair:
                offset = 2 * (pair * self.width + start)
                for word in (0, 1):
                    places = [2 * (word * self.width + index * LANES) for index in range(vectors)]
                    operands = [(self.matrix + offset + place).load(2 * LANES).to(i16) for place in places]
                    for place in places if prefetches else ():
                        (self.upcoming + offset + place).prefetch()
                    for row, line in enumerate(sums):
                        x = (inputs + pair)[row * self.input_stride + word].splat()
                        for cell, operand in zip(line, operands):
                            cell.value = self.isa.dot_pairs(cell.value, operand, x)
            for row, line in enumerate(sums):
                for index, cell in enumerate(line):
                    self.use(first + row, start + index * LANES, cell.value)
