"""Causal attention over the paged cache, with norm and rotary applied as queries and keys are read.

A row is one query head of one token, and a program takes rows that share a key head. For a few tokens, each token's
blocks are dealt in turn to `SPLITS` programs, whose results `merge` adds in order: a fixed rule, so that a token's
result does not depend on the others in the step.
"""

import triton
import triton.language as tl

from lowbit.backends import operations
from lowbit.backends.gpu.kernels.primitives import let_next_start, wait_for_earlier

BLOCK_SIZE = tl.constexpr(operations.BLOCK_SIZE)
LOWEST = tl.constexpr(-1e30)


@triton.jit
def _read_heads(heads_at, turns_at, norm_ptr, eps, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr):
    """Float16 [rows, WIDTH], from a column of pointers to heads and one to their cosines, which the sines follow."""
    channel = tl.arange(0, WIDTH)[None, :]
    x, gain = tl.load(heads_at + channel, channel < HEAD_DIM, 0.0), 1.0
    if norm_ptr is not None:
        gain = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        x *= tl.load(norm_ptr + channel, channel < HEAD_DIM, 0.0)
    if PAIRS > 0:
        turns, other = channel < 2 * PAIRS, (channel + PAIRS) % (2 * PAIRS)
        partner = tl.load(heads_at + other, turns, 0.0)
        if norm_ptr is not None:
            partner *= tl.load(norm_ptr + other, turns, 0.0)
        cos, sin = (
            tl.load(turns_at + channel % PAIRS, turns, 1.0),
            tl.load(turns_at + PAIRS + channel % PAIRS, turns, 0.0),
        )
        x = x * cos + tl.where(channel < PAIRS, -partner, partner) * sin
    x *= gain
    return tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x)).to(tl.float16)


@triton.jit
def _keys_at(table, block, record, HEAD_DIM: tl.constexpr):
    """Where a block keeps one head's keys, [BLOCK_SIZE, HEAD_DIM], given the address of the sequence's block table."""
    start = tl.load(table.to(tl.pointer_type(tl.int64)) + block).to(tl.pointer_type(tl.float16))
    return tl.multiple_of(start, 16) + record * (BLOCK_SIZE * HEAD_DIM)


@triton.jit
def _entry(
    qkv_ptr, turns_ptr, key_norm_ptr, eps, token, head,
    STRIDE: tl.constexpr, KEY_COLUMN: tl.constexpr, VALUE_COLUMN: tl.constexpr,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """One token's key and value for one head."""
    row_at, turns_at = qkv_ptr + token * STRIDE + head * HEAD_DIM, turns_ptr + token * (2 * PAIRS)
    key = _read_heads(row_at + KEY_COLUMN, turns_at, key_norm_ptr, eps, HEAD_DIM, WIDTH, PAIRS)
    return key, _read_heads(row_at + VALUE_COLUMN, turns_at, None, eps, HEAD_DIM, WIDTH, 0)


@triton.jit
def _write_entry(keys_at, slot, key, value, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    channel = tl.arange(0, key.shape[1])[None, :]
    target = keys_at + slot % BLOCK_SIZE * HEAD_DIM + channel
    tl.store(target, key, channel < HEAD_DIM)
    tl.store(target + KV_HEADS * BLOCK_SIZE * HEAD_DIM, value, channel < HEAD_DIM)


@triton.jit
def _read_block(keys_at, filled, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """The keys and values of the first `filled` slots. The rest of a block may hold anything, and reads as zero."""
    place, channel = tl.arange(0, BLOCK_SIZE)[:, None], tl.arange(0, WIDTH)[None, :]
    cells_at, inside = keys_at + place * HEAD_DIM + channel, (place < filled) & (channel < HEAD_DIM)
    return tl.load(cells_at, inside, 0.0), tl.load(cells_at + KV_HEADS * BLOCK_SIZE * HEAD_DIM, inside, 0.0)


@triton.jit
def _add_block(queries, keys, values, block, visible, window, scale, peak, mass, sums):
    """The online softmax, in base 2."""
    slot = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    scores = tl.where(
        (slot < visible) & (slot >= visible - window), tl.dot(queries, tl.trans(keys)) * scale, 2 * LOWEST
    )
    higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    weights, keep = tl.exp2(scores - higher), tl.exp2(peak - higher)
    return higher, mass * keep + tl.sum(weights, 1, keep_dims=True), tl.dot(weights.to(tl.float16), values, sums * keep)


@triton.jit(do_not_specialize=["layer"])
def store(
    qkv_ptr, turns_ptr, key_norm_ptr, eps, slots_ptr, tables_ptr, layer,
    STRIDE: tl.constexpr, KEY_COLUMN: tl.constexpr, VALUE_COLUMN: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Put one token's key and value for one head in its slot."""
    let_next_start(OVERLAP)
    token, head = tl.program_id(0), tl.program_id(1)
    slot, table = tl.load(slots_ptr + token), tl.load(tables_ptr + token)
    wait_for_earlier(OVERLAP)
    if slot >= 0:
        keys_at = _keys_at(table, slot // BLOCK_SIZE, 2 * layer * KV_HEADS + head, HEAD_DIM)
        key, value = _entry(qkv_ptr, turns_ptr, key_norm_ptr, eps, token, head,
                            STRIDE, KEY_COLUMN, VALUE_COLUMN, HEAD_DIM, WIDTH, PAIRS)  # fmt: skip
        _write_entry(keys_at, slot, key, value, KV_HEADS, HEAD_DIM)


@triton.jit(do_not_specialize=["layer", "window"])
def attend(
    qkv_ptr, turns_ptr, key_norm_ptr, eps, slots_ptr, tables_ptr, layer,
    query_norm_ptr, visible_ptr, runs_ptr, window, scale, out_ptr, totals_ptr,
    STRIDE: tl.constexpr, KEY_COLUMN: tl.constexpr, VALUE_COLUMN: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr, GROUP: tl.constexpr, OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, STORES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A run of tokens, or with `SPLITS` one token's share of blocks. A step of one token `STORES` it here as well."""
    let_next_start(OVERLAP)
    head, split = tl.program_id(1), tl.program_id(2)
    if SPLITS > 1:
        first = tl.program_id(0)
        stop = first + 1
    else:  # the longest runs start first
        run = tl.num_programs(0) - 1 - tl.program_id(0)
        first, stop = tl.load(runs_ptr + run).to(tl.int32), tl.load(runs_ptr + run + 1).to(tl.int32)
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    live, token = first + row // GROUP < stop, tl.minimum(first + row // GROUP, stop - 1)
    newest = tl.load(visible_ptr + stop - 1, first < stop, 0).to(tl.int32)
    first_block = (
        tl.maximum(tl.load(visible_ptr + first, first < stop, 0).to(tl.int32) - window, 0) // BLOCK_SIZE + split
    )
    blocks, record = tl.cdiv(newest, BLOCK_SIZE), 2 * layer * KV_HEADS + head
    if first_block >= blocks:
        wait_for_earlier(OVERLAP)
        return
    table, visible = tl.load(tables_ptr + first), tl.load(visible_ptr + token).to(tl.int32)
    if STORES:  # all but the token's own entry was written by earlier steps, and can be read already
        own = tl.load(slots_ptr + first).to(tl.int32)
        own_keys_at = _keys_at(table, blocks - 1, record, HEAD_DIM)
        keys_at = _keys_at(table, first_block, record, HEAD_DIM)
        keys, values = _read_block(keys_at, newest - first_block * BLOCK_SIZE, KV_HEADS, HEAD_DIM, WIDTH)
    wait_for_earlier(OVERLAP)

    query_head = head * GROUP + row % GROUP
    queries_at, turns_at = qkv_ptr + token * STRIDE + query_head * HEAD_DIM, turns_ptr + token * (2 * PAIRS)
    queries = _read_heads(queries_at, turns_at, query_norm_ptr, eps, HEAD_DIM, WIDTH, PAIRS)
    peak, mass = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    if STORES:
        key, value = _entry(qkv_ptr, turns_ptr, key_norm_ptr, eps, first, head,
                            STRIDE, KEY_COLUMN, VALUE_COLUMN, HEAD_DIM, WIDTH, PAIRS)  # fmt: skip
        for block in range(first_block, blocks, SPLITS):
            is_own = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None] == own
            whole_keys, whole_values = tl.where(is_own, key, keys), tl.where(is_own, value, values)
            keys_at = _keys_at(table, tl.minimum(block + SPLITS, blocks - 1), record, HEAD_DIM)
            keys, values = _read_block(keys_at, newest - (block + SPLITS) * BLOCK_SIZE, KV_HEADS, HEAD_DIM, WIDTH)
            peak, mass, sums = _add_block(
                queries, whole_keys, whole_values, block, visible, window, scale, peak, mass, sums
            )
        if (own >= 0) & (split == 0):
            _write_entry(own_keys_at, own, key, value, KV_HEADS, HEAD_DIM)
    else:
        for block in range(first_block, blocks, SPLITS):
            keys_at = _keys_at(table, block, record, HEAD_DIM)
            keys, values = _read_block(keys_at, newest - block * BLOCK_SIZE, KV_HEADS, HEAD_DIM, WIDTH)
            peak, mass, sums = _add_block(queries, keys, values, block, visible, window, scale, peak, mass, sums)

    if SPLITS > 1:
        partial = (token * (KV_HEADS * GROUP) + query_head) * SPLITS + split
        tl.store(out_ptr + partial * WIDTH + channel, sums, live)
        tl.store(totals_ptr + 2 * partial, peak, live)
        tl.store(totals_ptr + 2 * partial + 1, mass, live)
    else:
        tl.store(
            out_ptr + token * OUT_STRIDE + query_head * HEAD_DIM + channel, sums / mass, live & (channel < HEAD_DIM)
        )


@triton.jit(do_not_specialize=["window"])
def merge(
    sums_ptr, totals_ptr, visible_ptr, window, out_ptr,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, OUT_STRIDE: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One head of one token."""
    let_next_start(OVERLAP)
    token, head, split, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, SPLITS)[:, None], tl.arange(0, WIDTH)
    visible = tl.load(visible_ptr + token)
    used = split < tl.cdiv(visible, BLOCK_SIZE) - tl.maximum(visible - window, 0) // BLOCK_SIZE
    partial = (token * tl.num_programs(1) + head) * SPLITS + split
    wait_for_earlier(OVERLAP)
    peaks, masses = tl.load(totals_ptr + 2 * partial, used, LOWEST), tl.load(totals_ptr + 2 * partial + 1, used, 0.0)
    sums = tl.load(sums_ptr + partial * WIDTH + channel[None, :], used, 0.0)
    gains = tl.exp2(peaks - tl.max(peaks))
    result = tl.sum(sums * gains, 0) / tl.where(visible > 0, tl.sum(masses * gains), 1.0)
    tl.store(out_ptr + token * OUT_STRIDE + head * HEAD_DIM + channel, result, channel < HEAD_DIM)
