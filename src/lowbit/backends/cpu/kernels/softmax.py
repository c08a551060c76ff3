"""Attention's online softmax, in base 2, one block of the cache at a time.

A row's running state is its weighted sum of values, 16 lanes that add up to its denominator, and the power of two that
both are to be multiplied by.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from lowbit.backends.cpu.blocks import VALUE_PEAK, Record
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.isa.generic import Grid
from lowbit.backends.cpu.jit.arithmetic import (
    LOG2_E,
    ROUNDER,
    across_each,
    capped,
    ceil_div,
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
from lowbit.backends.cpu.kernels.dots import Dots
from lowbit.backends.cpu.kernels.heads import Heads
from lowbit.backends.operations import BLOCK_SIZE

WEIGHT_PEAK = 4090  # a block's largest softmax weight lies between half of this and this
LOWEST = -1e38  # below any real score
MASKED = 2 * LOWEST
# `WEIGHT_PEAK` * 2**x on [-0.5, 0.5]; its relative error of 8e-5 is below that of rounding the weights.
SCALED_EXP2 = tuple(WEIGHT_PEAK * term for term in (5.5171669e-2, 2.4261112e-1, 6.9326099e-1, 9.9992807e-1))

assert BLOCK_SIZE * VALUE_PEAK * (WEIGHT_PEAK + 1) < 2**31


def state_size(heads: Heads) -> int:
    """In floats, of a state that stands alone."""
    return heads.record.width + 2 * LANES


@dataclass(frozen=True)
class State:
    heads: Heads
    start: Pointer
    exponent: Pointer

    @staticmethod
    def at(heads: Heads, memory: Pointer, rows: int = 1) -> "State":
        """The first of that many. Their exponents lie side by side, after their sums."""
        return State(heads, memory, memory + rows * (heads.record.width + LANES))

    def __getitem__(self, index: Value) -> "State":
        return State(self.heads, self.start + index * self.sums.stride, self.exponent + index)

    @property
    def sums(self) -> Grid:
        return Grid(self.start, self.heads.record.width + LANES)

    @property
    def denominator(self) -> Pointer:
        return self.start + self.heads.record.width

    def clear(self) -> None:
        self.start.store(zeros(f32, self.heads.record.width + LANES))
        self.exponent.store(constant(LOWEST, f32))

    def rebase(self, exponent: Value) -> tuple[Value, Value]:
        """Adopt the larger exponent, in a row for each lane. Gives the factors for present and for new sums."""
        old = self.exponent.load(exponent.lanes)
        new = maximum(old, exponent)
        self.exponent.store(new)
        return power_of_two(old - new), power_of_two(exponent - new)

    def merge(self, other: "State") -> None:
        keep, gain = self.rebase(other.exponent[0])
        for at in range(0, self.heads.record.width + LANES, LANES):
            (self.start + at).store(_blend(self.start + at, keep, (other.start + at).load(), gain))

    def finish(self, out: Pointer) -> None:
        out.store(self.start.load(self.heads.head_dim) * (1 / total(self.denominator.load())))


def _blend(sums: Pointer, keep: Value, more: Value, gain: Value) -> Value:
    return fma(more, gain, sums.load() * keep)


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
    most = heads.most_rows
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

    def score(row: Value, column: Value, dots: Value) -> Value:
        # A value's exponent joins its score, so that the rounded weights apply to the stored integers.
        query = rows.queries.view(f32) + row * heads.query_words
        scales, exponents = (
            (key_scales + column).load() * query[heads.query_words - 1],
            (value_exponents + column).load(),
        )
        if heads.cap:
            return capped(dots * scales, constant(heads.cap * LOG2_E, f32)) + exponents
        return fma(dots, scales, exponents)

    keys = record.view(layout.element), upcoming.view(layout.element)
    queries, depth = Grid(rows.queries, heads.query_words), layout.width // 2
    Dots(isa, heads, queries, *keys, depth, BLOCK_SIZE, constant(depth), score, Grid(logs, BLOCK_SIZE)).run(rows.count)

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
        exponents = maximum(overloaded("llvm.ceil", highest), LOWEST)
        for target, terms in zip((block_exponents, keeps, gains), (exponents, *states[row].rebase(exponents))):
            (target + row).store(terms)

    inverse_scales = layout.inverse_scales(value_exponents.load(BLOCK_SIZE)).split()
    with loop(0, rows.count) as row:
        exponent = block_exponents[row].splat()
        powers = [isa.exp2(log - exponent, SCALED_EXP2) for log in (logs + row * BLOCK_SIZE).load(BLOCK_SIZE).split()]
        for at in (0, 2):
            (weights + row * (BLOCK_SIZE // 2) + at * LANES // 2).store(_paired(powers[at : at + 2], layout))
        mass = reduce(lambda mass, pair: fma(pair[0], pair[1], mass), zip(powers, inverse_scales), zeros(f32))
        states[row].denominator.store(_blend(states[row].denominator, keeps[row], mass, gains[row]))

    def accumulate(row: Value, column: Value, sums: Value) -> Value:
        return _blend(states[row].start + column, keeps[row], sums, gains[row])

    values = (record + layout.values).view(layout.element), (upcoming + layout.values).view(layout.element)
    inputs = Grid(weights, BLOCK_SIZE // 2)
    Dots(isa, heads, inputs, *values, BLOCK_SIZE // 2, layout.width, filled_pairs, accumulate, states.sums).run(
        rows.count
    )


def _paired(weights: Sequence[Value], layout: Record) -> Value:
    """Two vectors of weights as one of 16-bit numbers: the rounded upper halves of the floats, or whole numbers."""
    low, high = ((x.view(i32) + 0x8000 if layout.is_float else x + ROUNDER).view(i16) for x in weights)
    return low.shuffle(range(layout.is_float, 4 * LANES, 2), high)
