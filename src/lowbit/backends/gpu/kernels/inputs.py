"""Normalise rows of activations, and prepare them as a matmul's input."""

import triton
import triton.language as tl

from lowbit.backends import operations
from lowbit.backends.gpu.kernels.decode import heights, levels
from lowbit.backends.gpu.kernels.primitives import ROUNDER, hadamard, let_next_start, step_of, wait_for_earlier

LONG = tl.constexpr(operations.LONG)
LONG_BIT, AXIS_BITS = tl.constexpr(operations.LONG_BIT), tl.constexpr(operations.AXIS_BITS)


@triton.jit
def _normalise(x, weight, bias, eps, inside, WIDTH: tl.constexpr):
    """A weight alone means RMSNorm, and with a bias LayerNorm."""
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if bias is not None:
        x += bias
    return x


@triton.jit
def prepare(
    x_ptr, weight_ptr, bias_ptr, channel_scales_ptr, order_ptr, out_ptr, scales_ptr, eps,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr, HALVED: tl.constexpr,
    STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, ADDS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One token a program."""
    let_next_start(OVERLAP)
    _prepare_token(
        tl.program_id(0), x_ptr, weight_ptr, bias_ptr, channel_scales_ptr, order_ptr, out_ptr, scales_ptr, eps,
        WIDTH, COLUMNS, SIZE, HALVED, STRIDE, OUT_STRIDE, ADDS, OVERLAP,
    )  # fmt: skip


@triton.jit
def prepare_together(
    raw, out_ptr, scales_ptr, tokens, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr,
    HALVED: tl.constexpr,
):  # fmt: skip
    """Within a matmul, to save a launch. Its programs claim tokens, and then wait until all are done.

    A program only waits for those that are running, so their order is free. The last one clears the counters.
    """
    claimed, done, passed = raw.counters, raw.counters + 1, raw.counters + 2
    token = tl.atomic_add(claimed, 1, sem="relaxed")
    while token < tokens:
        _prepare_token(
            token, raw.x, None, None, raw.channel_scales, raw.order, out_ptr, scales_ptr, 0.0,
            WIDTH, COLUMNS, SIZE, HALVED, WIDTH, COLUMNS, False, False,
        )  # fmt: skip
        tl.debug_barrier()
        tl.atomic_add(done, 1, sem="release")
        token = tl.atomic_add(claimed, 1, sem="relaxed")
    finished = tl.atomic_add(done, 0, sem="acquire")
    while finished < tokens:
        finished = tl.atomic_add(done, 0, sem="acquire")
    if tl.atomic_add(passed, 1) == tl.num_programs(0) * tl.num_programs(1) - 1:
        tl.store(raw.counters + tl.arange(0, 4), 0)


@triton.jit
def _prepare_token(
    token, x_ptr, weight_ptr, bias_ptr, channel_scales_ptr, order_ptr, out_ptr, scales_ptr, eps,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr, HALVED: tl.constexpr,
    STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, ADDS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """As `out_ptr`'s type and one scale. Int8 without the transform has a scale per step.

    When `HALVED`, the first 16 inputs of each step fill the first half of the row, and the others the second.
    """
    token, column = token.to(tl.int64), tl.arange(0, SIZE)
    inside = column < COLUMNS
    source = column if order_ptr is None else tl.load(order_ptr + column, inside, COLUMNS)
    weight = None if weight_ptr is None else tl.load(weight_ptr + source, inside, 0.0)
    bias = None if bias_ptr is None else tl.load(bias_ptr + source, inside, 0.0)
    if channel_scales_ptr is not None:
        channel_scales = tl.load(channel_scales_ptr + column, inside, 0.0)
    wait_for_earlier(OVERLAP)

    x = tl.load(x_ptr + token * STRIDE + source, source < WIDTH, 0.0).to(tl.float32)
    x = _normalise(x, weight, bias, eps, source < WIDTH, WIDTH)
    kind: tl.constexpr = out_ptr.dtype.element_ty
    if kind == tl.int8 and channel_scales_ptr is None:
        x, index = tl.reshape(x, (SIZE // 32, 32)), tl.arange(0, SIZE // 32)
        steps = step_of(x, 127.0)
        x = tl.reshape(x * (1 / steps[:, None]), (SIZE,))
        tl.store(scales_ptr + token * (COLUMNS // 32) + index, steps, index < COLUMNS // 32)
    elif kind == tl.int8:
        x = hadamard(x * channel_scales, SIZE)
        step = step_of(x, 127.0)
        x *= 1 / step
        tl.store(scales_ptr + token, step / 8)
    elif kind == tl.float16:  # whose range is short
        step = step_of(x, 1024.0)
        x *= 1 / step
        tl.store(scales_ptr + token, step)
    elif scales_ptr is not None:
        tl.store(scales_ptr + token, 1.0)
    if kind == tl.int8:
        x = (x + ROUNDER).to(tl.int32, bitcast=True)
    if HALVED:
        column = column // 32 * 16 + column % 16 + column // 16 % 2 * (COLUMNS // 2)
    if ADDS:
        x += tl.load(out_ptr + token * OUT_STRIDE + column, inside)
    tl.store(out_ptr + token * OUT_STRIDE + column, x.to(kind), inside)


@triton.jit
def lookup(
    ids_ptr, table, channel_scales_ptr, out_ptr, last_row,
    COLUMNS: tl.constexpr, CODING: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Dequantize `SIZE` columns of one token's row of a table."""
    let_next_start(OVERLAP)
    wait_for_earlier(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    row, inside = tl.minimum(tl.maximum(tl.load(ids_ptr + token), 0), last_row).to(tl.int64), column < COLUMNS
    cell = row * COLUMNS + column
    if CODING.group_size > 0:
        scales = tl.load(table.group_scales + cell // max(CODING.group_size, 32), inside, 0)
    if CODING.bits >= 8:
        x = tl.load(table.codes + cell, inside, 0)
    else:
        low, is_first = _byte(table.codes, cell, inside, CODING.low_bits), column % 32 < 16
        high = _byte(table.high_codes, cell, inside, CODING.high_bits) if CODING.high_bits > 0 else low
        first, second = heights(low, high, column // 4 % 4, CODING, False)
        if CODING.is_imported:
            x = tl.where(is_first, first, second).to(tl.int8) - CODING.offset
        else:
            groups = scales.to(tl.int32)
            x = tl.where(is_first, levels(first, groups, 0, CODING), levels(second, groups, 1, CODING)).to(tl.int8)
    x = x.to(tl.float32)
    if CODING.is_imported:
        x *= scales
        if table.group_offsets is not None:
            x += tl.load(table.group_offsets + cell // CODING.group_size, inside, 0.0)
    elif CODING.bits <= 8:
        x = hadamard(x, SIZE) * (tl.load(table.row_scales + row) / 8) * tl.load(channel_scales_ptr + column, inside)
    tl.store(out_ptr + token * COLUMNS + column, x, inside)


@triton.jit
def _byte(plane_ptr, cell, inside, BITS: tl.constexpr):
    return tl.load(plane_ptr + cell // 32 * (4 * BITS) + cell % (4 * BITS), inside, 0).to(tl.int32) & 255


@triton.jit
def angles(
    positions_ptr, frequencies_ptr, scale, axes_ptr, switch, long_frequencies_ptr, out_ptr,
    PAIRS: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One token's rotary cosines, and then its sines."""
    let_next_start(OVERLAP)
    token, pair = tl.program_id(0), tl.arange(0, SIZE)
    position, frequencies = tl.load(positions_ptr + token), tl.load(frequencies_ptr + pair, pair < PAIRS, 0.0)
    if long_frequencies_ptr is not None:
        frequencies = tl.where(position >= switch, tl.load(long_frequencies_ptr + pair, pair < PAIRS, 0.0), frequencies)
        position %= LONG
    if axes_ptr is not None:
        axis = tl.load(axes_ptr + pair, pair < PAIRS, 0).to(tl.int64)
        distance = position << 63 - LONG_BIT - axis * AXIS_BITS >> 64 - AXIS_BITS
        position = (position & LONG - 1) + tl.where(axis > 0, distance, 0)
    angle = position.to(tl.float32) * frequencies
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
    wait_for_earlier(OVERLAP)
    tl.store(out_ptr + token * 2 * PAIRS + pair, cos, pair < PAIRS)
    tl.store(out_ptr + (token * 2 + 1) * PAIRS + pair, sin, pair < PAIRS)
