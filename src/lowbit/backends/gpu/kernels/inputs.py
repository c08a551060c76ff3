"""Normalise rows of activations, and prepare them as a matmul's input."""

import triton
import triton.language as tl

from lowbit.backends.gpu.kernels.primitives import hadamard, let_next_start, wait_for_earlier

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def prepare(
    x_ptr, weight_ptr, bias_ptr, channel_scales_ptr, out_ptr, scales_ptr, eps,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr, NIBBLES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One token a program, as `out_ptr`'s type and one scale.

    A weight alone means RMSNorm, and with a bias LayerNorm. For `NIBBLES`, the inputs that meet low nibbles fill the
    first half of the row, and those that meet high nibbles the second.
    """
    let_next_start(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    inside = column < COLUMNS
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, inside, 0.0)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column, inside, 0.0)
    if channel_scales_ptr is not None:
        channel_scales = tl.load(channel_scales_ptr + column, inside, 0.0)
    wait_for_earlier(OVERLAP)

    x = tl.load(x_ptr + token * COLUMNS + column, column < WIDTH, 0.0).to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(column < WIDTH, x - tl.sum(x) / WIDTH, 0.0)
    if weight_ptr is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if bias_ptr is not None:
        x += bias

    kind: tl.constexpr = out_ptr.dtype.element_ty
    scale = 1.0
    if kind == tl.int8:
        x = hadamard(x * channel_scales, SIZE)
        step = _step(x, 127.0)
        x, scale = (x * (1 / step) + ROUNDER).to(tl.int32, bitcast=True), step / 8
        if NIBBLES:
            column = column // 32 * 16 + column % 16 + column // 16 % 2 * (COLUMNS // 2)
    elif kind == tl.float16:  # whose range is short
        scale = _step(x, 1024.0)
        x *= 1 / scale
    tl.store(out_ptr + token * COLUMNS + column, x.to(kind), inside)
    if scales_ptr is not None:
        tl.store(scales_ptr + token, scale)


@triton.jit
def _step(x, steps):
    """The largest magnitude over `steps`. Comparing bits keeps a NaN."""
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True) / steps
    return tl.where(peak < 1e-36, 1e-36, peak)


@triton.jit
def lookup(
    ids_ptr, codes_ptr, row_scales_ptr, channel_scales_ptr, out_ptr, last_row,
    COLUMNS: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Dequantize `SIZE` columns of one token's row of a table that has no group scales."""
    let_next_start(OVERLAP)
    wait_for_earlier(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    row, inside = tl.minimum(tl.maximum(tl.load(ids_ptr + token), 0), last_row).to(tl.int64), column < COLUMNS
    x = tl.load(codes_ptr + row * COLUMNS + column, inside, 0).to(tl.float32)
    if row_scales_ptr is not None:
        x = hadamard(x - 128, SIZE) * (tl.load(row_scales_ptr + row) / 8) * tl.load(channel_scales_ptr + column, inside)
    tl.store(out_ptr + token * COLUMNS + column, x, inside)


@triton.jit
def angles(
    positions_ptr, frequencies_ptr, scale, out_ptr, PAIRS: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr
):
    """One token's rotary cosines, and then its sines."""
    let_next_start(OVERLAP)
    token, pair = tl.program_id(0), tl.arange(0, SIZE)
    angle = tl.load(positions_ptr + token).to(tl.float32) * tl.load(frequencies_ptr + pair, pair < PAIRS, 0.0)
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
    wait_for_earlier(OVERLAP)
    tl.store(out_ptr + token * 2 * PAIRS + pair, cos, pair < PAIRS)
    tl.store(out_ptr + (token * 2 + 1) * PAIRS + pair, sin, pair < PAIRS)
