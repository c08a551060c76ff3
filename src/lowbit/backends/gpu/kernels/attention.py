"""Causal attention over the paged cache, with norm and rotary applied as queries and keys are read.

A row is one query head of one token, and a program takes rows that share a key head. For a few tokens, each token's
blocks are dealt in turn to `SPLITS` programs, whose results `merge` adds in order: a fixed rule, so that a token's
result does not depend on the others in the step.
"""

import triton
import triton.language as tl

from lowbit.backends import operations
from lowbit.backends.gpu.kernels.primitives import ROUNDER, capped, let_next_start, step_of, wait_for_earlier

BLOCK_SIZE = tl.constexpr(operations.BLOCK_SIZE)
LOWEST = tl.constexpr(-1e30)


@triton.jit
def _read_heads(heads_at, turns_at, norm_ptr, eps, HEADS: tl.constexpr, PAIRS: tl.constexpr):
    """Float16 [rows, width], from a column of pointers to heads and one to their cosines, which the sines follow."""
    channel = tl.arange(0, HEADS.width)[None, :]
    x, gain = tl.load(heads_at + channel, channel < HEADS.head_dim, 0.0).to(tl.float32), 1.0
    if norm_ptr is not None:
        gain = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEADS.head_dim + eps)
        x *= tl.load(norm_ptr + channel, channel < HEADS.head_dim, 0.0)
    if PAIRS > 0:
        if HEADS.adjacent:
            other, pair, is_first = channel ^ 1, channel // 2, channel % 2 == 0
        else:
            other, pair, is_first = (channel + PAIRS) % (2 * PAIRS), channel % PAIRS, channel < PAIRS
        turns = channel < 2 * PAIRS
        partner = tl.load(heads_at + other, turns, 0.0).to(tl.float32)
        if norm_ptr is not None:
            partner *= tl.load(norm_ptr + other, turns, 0.0)
        cos, sin = tl.load(turns_at + pair, turns, 1.0), tl.load(turns_at + PAIRS + pair, turns, 0.0)
        x = x * cos + tl.where(is_first, -partner, partner) * sin
    x *= gain
    return tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x)).to(tl.float16)


@triton.jit
def _keys_at(table, block, record, HEADS: tl.constexpr):
    """Where a block keeps one head's keys, given the address of the sequence's block table."""
    kind: tl.constexpr = tl.float16 if HEADS.cache_bits == 16 else tl.int8
    start = tl.load(table.to(tl.pointer_type(tl.int64)) + block).to(tl.pointer_type(kind))
    return tl.multiple_of(start, 16) + record * HEADS.record_size


@triton.jit
def _scales_at(record_at, HEADS: tl.constexpr):
    return (record_at + BLOCK_SIZE * HEADS.head_dim).to(tl.pointer_type(tl.float32))


@triton.jit
def _entry(qkv_ptr, turns_ptr, key_norm_ptr, eps, token, head, HEADS: tl.constexpr):
    """One token's key and value for one head."""
    row_at, turns_at = qkv_ptr + token * HEADS.stride + head * HEADS.head_stride, turns_ptr + token * (2 * HEADS.pairs)
    key = _read_heads(row_at + HEADS.key_column, turns_at, key_norm_ptr, eps, HEADS, HEADS.pairs)
    return key, _read_heads(row_at + HEADS.value_column, turns_at, None, eps, HEADS, 0)


@triton.jit
def _queries(qkv_ptr, turns_ptr, norm_ptr, eps, token, head, HEADS: tl.constexpr):
    heads_at, turns_at = (
        qkv_ptr + token * HEADS.stride + head * HEADS.head_stride,
        turns_ptr + token * (2 * HEADS.pairs),
    )
    return _read_heads(heads_at, turns_at, norm_ptr, eps, HEADS, HEADS.pairs)


@triton.jit
def _rounded(x):
    scale = step_of(x.to(tl.float32), 127.0)[:, None]
    return (x * (1 / scale) + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8), scale


@triton.jit
def _as_cached(x, HEADS: tl.constexpr):
    if HEADS.cache_bits == 8:
        codes, scale = _rounded(x)
        x = (codes * scale).to(tl.float16)
    return x


@triton.jit
def _write(record_at, slot, x, HEADS: tl.constexpr):
    channel = tl.arange(0, HEADS.width)[None, :]
    if HEADS.cache_bits == 8:
        x, scale = _rounded(x)
        tl.store(_scales_at(record_at, HEADS) + slot % BLOCK_SIZE + tl.zeros(scale.shape, tl.int32), scale)
    tl.store(record_at + slot % BLOCK_SIZE * HEADS.head_dim + channel, x, channel < HEADS.head_dim)


@triton.jit
def _write_entry(keys_at, slot, key, value, HEADS: tl.constexpr):
    _write(keys_at, slot, key, HEADS)
    _write(keys_at + HEADS.kv_heads * HEADS.record_size, slot, value, HEADS)


@triton.jit
def _read(record_at, filled, HEADS: tl.constexpr):
    place, channel = tl.arange(0, BLOCK_SIZE)[:, None], tl.arange(0, HEADS.width)[None, :]
    x = tl.load(record_at + place * HEADS.head_dim + channel, (place < filled) & (channel < HEADS.head_dim), 0)
    if HEADS.cache_bits == 8:
        x = (x * tl.load(_scales_at(record_at, HEADS) + place, place < filled, 0.0)).to(tl.float16)
    return x


@triton.jit
def _read_block(keys_at, filled, HEADS: tl.constexpr):
    """The keys and values of the first `filled` slots. The rest of a block may hold anything, and reads as zero."""
    return _read(keys_at, filled, HEADS), _read(keys_at + HEADS.kv_heads * HEADS.record_size, filled, HEADS)


@triton.jit
def _sees(block, visible, window):
    slot = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    return (slot < visible) & (slot >= visible - window)


@triton.jit
def _add_block(queries, keys, values, sees, scale, peak, mass, sums, CAP: tl.constexpr):
    """The online softmax, in base 2. Without `sees`, each row sees the whole block."""
    scores = capped(tl.dot(queries, tl.trans(keys)) * scale, CAP)
    if sees is not None:
        scores = tl.where(sees, scores, 2 * LOWEST)
    higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    weights, keep = tl.exp2(scores - higher), tl.exp2(peak - higher)
    return higher, mass * keep + tl.sum(weights, 1, keep_dims=True), tl.dot(weights.to(tl.float16), values, sums * keep)


@triton.jit(do_not_specialize=["layer"])
def store(
    qkv_ptr, turns_ptr, key_norm_ptr, eps, slots_ptr, tables_ptr, layer, query_norm_ptr, queries_ptr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Put `COUNT` of a token's keys and values in its slot, and perhaps their queries, ready for use, in `queries`."""
    let_next_start(OVERLAP)
    token, first = tl.program_id(0), tl.program_id(1) * COUNT
    slot, table = tl.load(slots_ptr + token), tl.load(tables_ptr + token)
    wait_for_earlier(OVERLAP)
    if queries_ptr is not None:
        query_head = first * GROUP + tl.minimum(tl.arange(0, ROWS)[:, None], COUNT * GROUP - 1)
        queries = _queries(qkv_ptr, turns_ptr, query_norm_ptr, eps, token, query_head, HEADS)
        place = token * (HEADS.kv_heads * GROUP) + query_head
        tl.store(queries_ptr + place * HEADS.width + tl.arange(0, HEADS.width)[None, :], queries)
    if slot >= 0:
        head = first + tl.arange(0, COUNT)[:, None]
        keys_at = _keys_at(table, slot // BLOCK_SIZE, 2 * layer * HEADS.kv_heads + head, HEADS)
        key, value = _entry(qkv_ptr, turns_ptr, key_norm_ptr, eps, token, head, HEADS)
        _write_entry(keys_at, slot, key, value, HEADS)


@triton.jit(do_not_specialize=["layer", "window"])
def attend(
    qkv_ptr, turns_ptr, key_norm_ptr, eps, slots_ptr, tables_ptr, layer,
    query_norm_ptr, queries_ptr, visible_ptr, runs_ptr, window, scale, out_ptr, totals_ptr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, OUT_STRIDE: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
    STORES: tl.constexpr, OVERLAP: tl.constexpr,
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
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, HEADS.width)[None, :]
    live, token = first + row // GROUP < stop, tl.minimum(first + row // GROUP, stop - 1)
    newest = tl.load(visible_ptr + stop - 1, first < stop, 0).to(tl.int32)
    oldest = tl.load(visible_ptr + first, first < stop, 0).to(tl.int32)
    first_block = tl.maximum(oldest - window, 0) // BLOCK_SIZE + split
    blocks, record = tl.cdiv(newest, BLOCK_SIZE), 2 * layer * HEADS.kv_heads + head
    if first_block >= blocks:
        wait_for_earlier(OVERLAP)
        return
    table, visible = tl.load(tables_ptr + first), tl.load(visible_ptr + token).to(tl.int32)
    if STORES:  # all but the token's own entry was written by earlier steps, and can be read already
        own = tl.load(slots_ptr + first).to(tl.int32)
        own_keys_at = _keys_at(table, blocks - 1, record, HEADS)
        keys_at = _keys_at(table, first_block, record, HEADS)
        keys, values = _read_block(keys_at, newest - first_block * BLOCK_SIZE, HEADS)
    wait_for_earlier(OVERLAP)

    query_head = head * GROUP + row % GROUP
    if queries_ptr is None:
        queries = _queries(qkv_ptr, turns_ptr, query_norm_ptr, eps, token, query_head, HEADS)
    else:
        queries = tl.load(queries_ptr + (token * (HEADS.kv_heads * GROUP) + query_head) * HEADS.width + channel)
    peak, mass = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    sums = tl.zeros(queries.shape, tl.float32)
    if STORES:
        key, value = _entry(qkv_ptr, turns_ptr, key_norm_ptr, eps, first, head, HEADS)
        own_key, own_value = _as_cached(key, HEADS), _as_cached(value, HEADS)
        for block in range(first_block, blocks, SPLITS):
            is_own = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None] == own
            whole_keys, whole_values = tl.where(is_own, own_key, keys), tl.where(is_own, own_value, values)
            keys_at = _keys_at(table, tl.minimum(block + SPLITS, blocks - 1), record, HEADS)
            keys, values = _read_block(keys_at, newest - (block + SPLITS) * BLOCK_SIZE, HEADS)
            sees = _sees(block, visible, window)
            peak, mass, sums = _add_block(queries, whole_keys, whole_values, sees, scale, peak, mass, sums, HEADS.cap)
        if (own >= 0) & (split == 0):
            _write_entry(own_keys_at, own, key, value, HEADS)
    else:
        first_whole, wholes = tl.cdiv(tl.maximum(newest - window, 0), BLOCK_SIZE), 0
        if SPLITS == 1:  # blocks that every row sees whole need no masks
            wholes = tl.maximum(oldest // BLOCK_SIZE - first_whole, 0)
            for block in range(first_whole, first_whole + wholes):
                keys, values = _read_block(_keys_at(table, block, record, HEADS), BLOCK_SIZE, HEADS)
                peak, mass, sums = _add_block(queries, keys, values, None, scale, peak, mass, sums, HEADS.cap)
        for edge in range(first_block, blocks - wholes, SPLITS):
            block = edge + tl.where(edge < first_whole, 0, wholes)
            keys, values = _read_block(_keys_at(table, block, record, HEADS), newest - block * BLOCK_SIZE, HEADS)
            sees = _sees(block, visible, window)
            peak, mass, sums = _add_block(queries, keys, values, sees, scale, peak, mass, sums, HEADS.cap)

    if SPLITS > 1:
        partial = (token * (HEADS.kv_heads * GROUP) + query_head) * SPLITS + split
        tl.store(out_ptr + partial * HEADS.width + channel, sums, live)
        tl.store(totals_ptr + 2 * partial, peak, live)
        tl.store(totals_ptr + 2 * partial + 1, mass, live)
    else:
        target = out_ptr + token * OUT_STRIDE + query_head * HEADS.head_dim + channel
        tl.store(target, (sums / mass).to(out_ptr.dtype.element_ty), live & (channel < HEADS.head_dim))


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
