"""Causal attention over the paged cache, with an online softmax in base 2.

A row is one query head of one token. A task takes the rows of a few tokens that share a key head, so each block is read
once for all of them. Keys are always summed block by block within splits of `SPLIT` keys, and the splits are merged in
order. A row's result is therefore the same whether one task does all its splits, or each goes to another thread.

A row's running state is its weighted sum of values, 16 lanes that add up to its denominator, and the power of two that
both are to be multiplied by.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from lowbit.backends.cpu.blocks import VALUE_PEAK
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.arithmetic import (
    across,
    ceil_div,
    exp2,
    fma,
    maximum,
    minimum,
    nearest,
    power_of_two,
    round_to_int,
    total,
)
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import (
    LANES,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    Words,
    concatenate,
    constant,
    f32,
    i16,
    i32,
    loop,
    select,
    stack,
    when,
    zeros,
)
from lowbit.backends.cpu.kernels.heads import Heads
from lowbit.backends.operations import BLOCK_SIZE

SPLIT = 4 * BLOCK_SIZE
TASK_ROWS = 48
WEIGHT_BITS = 11  # a block's largest softmax weight rounds to between 2**10.5 and 2**11.5
MASKED = -1e6  # a score below any real one, and still within `nearest`'s range

assert BLOCK_SIZE * VALUE_PEAK * 2 ** (WEIGHT_BITS + 0.5) < 2**31


def tokens_per_task(heads: Heads) -> int:
    return max(1, TASK_ROWS // heads.group)


def state_size(heads: Heads) -> int:
    return heads.record.width + 2 * LANES


def scratch_bytes(heads: Heads) -> int:
    return 2 * 4 * state_size(heads) * tokens_per_task(heads) * heads.group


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
        self.exponent.store(constant(MASKED, f32).splat())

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


@Kernel
def attend(
    team: Team,
    heads: Heads,
    *,
    runs: Ints,
    run_starts: Ints,
    splits: Ints,
    partials: Ints,
    visible: Ints,
    tables: Ints,
    queries: Words,
    kv_heads: Int,
    layer: Int,
    window: Int,
    out: Floats,
    out_stride: Int,
) -> None:
    """Attend for each run of tokens. With `splits` above 1, each split is a task and `merge_splits` finishes."""
    spread, group = splits[0], heads.group
    with team.tasks(kv_heads * runs[0] * spread) as task:
        head, run, share = task // (runs[0] * spread), task // spread % runs[0], task % spread
        first, stop = run_starts[run], run_starts[run + 1]
        rows = Rows(heads, first, (stop - first) * group, head, kv_heads, queries, visible, window)
        oldest, newest = maximum(visible[first] - window, 0), visible[stop - 1]
        current = State(heads, team.scratch.view(f32))
        merged = current[constant(tokens_per_task(heads) * group)]
        with loop(0, rows.count) as row:
            merged[row].clear()

        is_whole = spread.equals(1)
        with loop(
            select(is_whole, oldest // SPLIT, share), select(is_whole, ceil_div(newest, SPLIT), share + 1)
        ) as split:
            with loop(0, rows.count) as row:
                current[row].clear()
            blocks = ceil_div(newest, BLOCK_SIZE)
            with loop(
                maximum(split * SPLIT, oldest) // BLOCK_SIZE, minimum((split + 1) * (SPLIT // BLOCK_SIZE), blocks)
            ) as block:
                record, upcoming = (
                    heads.locate(tables + first, index, layer * kv_heads + head)
                    for index in (block, minimum(block + 1, blocks - 1))
                )
                _attend_block(team.isa, rows, current, record, upcoming, block * BLOCK_SIZE)
            with loop(0, rows.count) as row:
                merged[row].merge(current[row])

        with loop(0, rows.count) as row:
            token, query = rows.token(row), rows.query_head(row)
            with when(is_whole):
                merged[row].finish(out + token * out_stride + query * heads.head_dim)
            with when(spread > 1):
                partial = State(heads, partials.follow(f32))[(token * kv_heads * group + query) * spread + share]
                partial.start.store(merged[row].start.load(state_size(heads)))


@Kernel
def merge_splits(
    team: Team, heads: Heads, *, count: Ints, splits: Ints, partials: Ints, kv_heads: Int, out: Floats, out_stride: Int
) -> None:
    spread = splits[0]
    with team.tasks(select(spread > 1, count[0] * kv_heads, 0)) as task, loop(0, heads.group) as member:
        merged = State(heads, stack(f32, state_size(heads)))
        merged.clear()
        with loop(0, spread) as share:
            merged.merge(State(heads, partials.follow(f32))[(task * heads.group + member) * spread + share])
        query = task % kv_heads * heads.group + member
        merged.finish(out + task // kv_heads * out_stride + query * heads.head_dim)


@dataclass(frozen=True)
class Rows:
    """The rows of one task."""

    heads: Heads
    first_token: Value
    count: Value
    kv_head: Value
    kv_heads: Value
    queries: Pointer
    visible: Pointer
    window: Value

    def token(self, row: Value) -> Value:
        return self.first_token + row // self.heads.group

    def query_head(self, row: Value) -> Value:
        return self.kv_head * self.heads.group + row % self.heads.group

    def query(self, row: Value) -> Pointer:
        index = self.token(row) * self.kv_heads * self.heads.group + self.query_head(row)
        return self.queries + index * self.heads.query_words

    def sees(self, row: Value, slots: Value) -> Value:
        stop = self.visible[self.token(row)]
        start = maximum(stop - self.window, 0)
        return (slots - start.to(i32)).within((stop - start).to(i32))


def _attend_block(isa: Isa, rows: Rows, states: State, record: Pointer, upcoming: Pointer, first_slot: Value) -> None:
    """Add one block to the states of all rows: in full tiles, and then one token's heads, or part of them, at a time."""
    heads, layout = rows.heads, rows.heads.record
    most = tokens_per_task(heads) * heads.group
    scores, weights = stack(i32, most * BLOCK_SIZE), stack(i32, most * BLOCK_SIZE // 2)
    factors, sums = stack(f32, most * 2 * LANES), stack(i32, most * layout.width)

    def products(inputs: Callable[[Value], Pointer], offset: int, depth: int, width: int, out: Pointer) -> None:
        narrow = max(height for height in range(1, isa.tile.rows + 1) if heads.group % height == 0)
        unit = math.lcm(isa.tile.rows, narrow)
        whole = rows.count // unit * unit
        for start, stop, height in ((0, whole, isa.tile.rows), (whole, rows.count, narrow)):
            with loop(start, stop, height) as row:
                ahead = upcoming + offset if height == narrow else None
                _tile(
                    isa,
                    [inputs(row + at) for at in range(height)],
                    record + offset,
                    ahead,
                    depth,
                    width,
                    out + row * width,
                )

    products(rows.query, 0, layout.width // 2, BLOCK_SIZE, scores)
    for at in range(layout.key_scales, layout.size, LANES):
        (upcoming + at).prefetch()

    key_scales = (record + layout.key_scales).view(f32).load(BLOCK_SIZE).split()
    exponents = (record + layout.exponents).view(f32).load(BLOCK_SIZE).split()
    inverse_scales = [power_of_two(-exponent) for exponent in exponents]
    slots = [constant(range(at, at + LANES), i32) + first_slot.to(i32) for at in range(0, BLOCK_SIZE, LANES)]
    with loop(0, rows.count) as row:
        scale = rows.query(row).view(f32)[heads.query_words - 1]
        seen = [rows.sees(row, part) for part in slots]
        dots = (scores + row * BLOCK_SIZE).load(BLOCK_SIZE).to(f32).split()
        # A value's exponent joins its score, so that the rounded weights apply to the stored integers.
        logs = [
            select(ok, fma(dot, key * scale, e), MASKED) for ok, dot, key, e in zip(seen, dots, key_scales, exponents)
        ]
        exponent = nearest(across(maximum, reduce(maximum, logs))) - WEIGHT_BITS
        powers = [select(ok, exp2(log - exponent), 0) for ok, log in zip(seen, logs)]
        (weights + row * (BLOCK_SIZE // 2)).store(round_to_int(concatenate(powers)).to(i16))
        mass = reduce(
            Value.__add__, (select(ok, power * inverse, 0) for ok, power, inverse in zip(seen, powers, inverse_scales))
        )
        keep, gain = states[row].rebase(exponent)
        _blend(states[row].denominator, keep, mass, gain)
        (factors + row * (2 * LANES)).store(concatenate([keep, gain]))

    products(lambda row: weights + row * (BLOCK_SIZE // 2), layout.values, BLOCK_SIZE // 2, layout.width, sums)
    with loop(0, rows.count) as row:
        keep, gain = (factors + row * (2 * LANES)).load(2 * LANES).split()
        for at in range(0, layout.width, LANES):
            _blend(states[row].start + at, keep, (sums + row * layout.width + at).load().to(f32), gain)


def _tile(
    isa: Isa, inputs: Sequence[Pointer], matrix: Pointer, ahead: Pointer | None, depth: int, width: int, out: Pointer
) -> None:
    """`inputs` [rows, depth] times `matrix` [depth, width], both in pairs of int16, into `out` [rows, width]."""
    fitting = min(4, isa.tile.rows * isa.tile.vectors // len(inputs))
    vectors = max(count for count in range(1, fitting + 1) if width // LANES % count == 0)
    with loop(0, width, vectors * LANES) as column:
        sums = [[Variable(zeros(i32)) for _ in range(vectors)] for _ in inputs]
        with loop(0, depth, 2) as pair:
            for word in (pair, pair + 1):
                places = [word * width + column + index * LANES for index in range(vectors)]
                operands = [(matrix + place).load() for place in places]
                for place in places if ahead else ():
                    (ahead + place).prefetch()
                for line, words in zip(sums, inputs):
                    x = words[word].splat()
                    for cell, operand in zip(line, operands):
                        cell.value = isa.dot_pairs(cell.value, operand, x)
        for row, line in enumerate(sums):
            for index, cell in enumerate(line):
                (out + column + (row * width + index * LANES)).store(cell.value)
