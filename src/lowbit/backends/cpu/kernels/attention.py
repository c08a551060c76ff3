"""Causal attention over the paged cache.

A row is one query head of one token. A task takes the rows of a few tokens that share a key head, so each block is read
once for all of them. Keys are always summed block by block within splits of `SPLIT` keys, and the splits are merged in
order. A row's result is therefore the same whether one task does all its splits, or each goes to another thread.
"""

from contextlib import nullcontext

from lowbit.backends.cpu.jit.arithmetic import ceil_div, maximum, minimum
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import (
    LANES,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Words,
    f32,
    loop,
    select,
    stack,
    when,
)
from lowbit.backends.cpu.kernels.heads import Heads
from lowbit.backends.cpu.kernels.softmax import Rows, State, add_block, state_size
from lowbit.backends.operations import BLOCK_SIZE

SPLIT = 8 * BLOCK_SIZE


def scratch_bytes(heads: Heads) -> int:
    return 2 * 4 * state_size(heads) * heads.most_rows


def _partial(heads: Heads, partials: Pointer, index: Value) -> State:
    return State.at(heads, partials.follow(f32) + index * state_size(heads))


@Kernel
def attend(
    team: Team,
    heads: Heads,
    *,
    count: Ints,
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
        own_queries = heads.query(queries, count[0], head, first)
        rows = Rows(heads, first, (stop - first) * group, own_queries, visible, window)
        oldest, newest = maximum(visible[first] - window, 0), visible[stop - 1]
        current, merged = (
            State.at(heads, team.scratch.view(f32) + at * heads.most_rows * state_size(heads), heads.most_rows)
            for at in range(2)
        )
        with loop(0, rows.count) as row:
            merged[row].clear()

        is_whole = spread.equals(1)
        with (
            team.isa.matrix_unit() if heads.record.is_float else nullcontext(),
            loop(
                select(is_whole, oldest // SPLIT, share), select(is_whole, ceil_div(newest, SPLIT), share + 1)
            ) as split,
        ):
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
                add_block(team.isa, rows, current, record, upcoming, block * BLOCK_SIZE)
            with loop(0, rows.count) as row:
                merged[row].merge(current[row])

        with loop(0, rows.count) as row:
            token, query = rows.token(row), head * group + row % group
            with when(is_whole):
                merged[row].finish(out + token * out_stride + query * heads.head_dim)
            with when(spread > 1):
                partial = _partial(heads, partials, (token * kv_heads * group + query) * spread + share)
                partial.start.store(merged[row].start.load(heads.record.width + LANES))
                partial.exponent.store(merged[row].exponent[0])


@Kernel
def merge_splits(
    team: Team, heads: Heads, *, count: Ints, splits: Ints, partials: Ints, kv_heads: Int, out: Floats, out_stride: Int
) -> None:
    spread = splits[0]
    with team.tasks(select(spread > 1, count[0] * kv_heads, 0)) as task, loop(0, heads.group) as member:
        merged = State.at(heads, stack(f32, state_size(heads)))
        merged.clear()
        with loop(0, spread) as share:
            merged.merge(_partial(heads, partials, (task * heads.group + member) * spread + share))
        query = task % kv_heads * heads.group + member
        merged.finish(out + task // kv_heads * out_stride + query * heads.head_dim)
