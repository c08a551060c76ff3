"""Matmuls on the portable layout, with bias, activation, gate and residual fused into their output.

An integer format's sums are exact and both kernels end the same way, so a token's result does not depend on the kernel.
"""

import triton
import triton.language as tl

from lowbit.backends.gpu.kernels.primitives import (
    activate,
    byte_levels,
    dot4,
    let_next_start,
    nibble_levels,
    scale_and_base,
    wait_for_earlier,
)


@triton.jit
def _tile_rows(tile, rows, ROWS: tl.constexpr, GATED: tl.constexpr):
    """A gated tile takes a row from the first half of the matrix and its partner in turn."""
    index = tl.arange(0, ROWS)
    if GATED:
        row = tile * (ROWS // 2) + index // 2 + index % 2 * (rows // 2)
    else:
        row = tile * ROWS + index
    return row


@triton.jit
def _row_terms(row_scales_ptr, bias_ptr, row):
    scales, bias = tl.full(row.shape, 1.0, tl.float32), tl.zeros(row.shape, tl.float32)
    if row_scales_ptr is not None:
        scales = tl.load(row_scales_ptr + row)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + row)
    return scales, bias


@triton.jit
def _outputs(sums, token_scales, row_scales, bias, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    """From sums [tokens, rows]."""
    y = sums.to(tl.float32) * (token_scales * row_scales[None, :]) + bias[None, :]
    if GATED:
        gate, partner = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = activate(gate, ACTIVATION) * partner
    else:
        y = activate(y, ACTIVATION)
    return y


@triton.jit
def one_token(
    x_ptr, token_scales_ptr, codes_ptr, group_scales_ptr, row_scales_ptr, bias_ptr, out_ptr, rows,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, UNITS: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds `ROWS` whole rows in registers, and has asked for all of them before its input is ready.

    A unit is the 16 bytes that a thread loads at once: one group, for 4-bit codes. Integer codes and inputs come as
    int32 words, and float weights as themselves.
    """
    let_next_start(OVERLAP)
    tile = tl.program_id(0)
    row = _tile_rows(tile, rows, ROWS, GATED)
    ROW_UNITS: tl.constexpr = COLUMNS * BITS // 128
    PER_UNIT: tl.constexpr = 128 // codes_ptr.dtype.element_ty.primitive_bitwidth
    unit = tl.arange(0, UNITS)[:, None, None]  # first, so that Triton spreads the threads along it
    place, inside = unit * PER_UNIT + tl.arange(0, PER_UNIT)[None, None, :], unit < ROW_UNITS
    first_unit = row.to(tl.int64)[None, :, None] * ROW_UNITS
    codes = tl.load(codes_ptr + first_unit * PER_UNIT + place, inside, 0, eviction_policy="evict_first")
    if BITS == 4:
        # One scale a thread, beside its codes: a vector load would have to be handed round through shared memory.
        group = tl.max_contiguous(first_unit + unit, [1, 1, 1])
        group_scales = tl.load(group_scales_ptr + group, inside, 0, eviction_policy="evict_first")
    row_scales, bias = _row_terms(row_scales_ptr, bias_ptr, row)
    wait_for_earlier(OVERLAP)

    x, token_scale = tl.load(x_ptr + place, inside, 0), tl.load(token_scales_ptr)
    if BITS == 4:
        high = tl.load(x_ptr + COLUMNS // 8 + place, inside, 0)
        ones, zeros = tl.full(x.shape, 0x01010101, tl.int32), tl.zeros_like(x)
        x_sums = tl.sum(dot4(ones, high, dot4(ones, x, zeros, PTX), PTX), 2, keep_dims=True)
        products = dot4(codes >> 4 & 0x0F0F0F0F, high, dot4(codes & 0x0F0F0F0F, x, zeros, PTX), PTX)
        scale, base = scale_and_base(group_scales.to(tl.int32))
        sums = tl.sum(products, 2, keep_dims=True) * scale + x_sums * base
    elif BITS == 8:
        offset = -128 * dot4(tl.full(x.shape, 0x01010101, tl.int32), x, tl.zeros_like(x), PTX)
        sums = tl.sum(dot4(codes, x, offset, PTX), 2, keep_dims=True)
    else:
        sums = tl.sum(codes.to(tl.float32) * x.to(tl.float32), 2, keep_dims=True)
    y = _outputs(tl.reshape(tl.sum(sums, 0), (1, ROWS)), token_scale, row_scales, bias, ACTIVATION, GATED)
    target = out_ptr + tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    if ADD:
        tl.atomic_add(target, y, sem="relaxed")  # the only writer, but it need not wait for a load
    else:
        tl.store(target, y.to(out_ptr.dtype.element_ty))


@triton.jit
def _dot(weights, x, sums, WEIGHTS_LEFT: tl.constexpr, PRECISION: tl.constexpr):
    if PRECISION == "widened":  # Triton's interpreter cannot multiply bfloat16
        sums = _dot(weights.to(tl.float32), x.to(tl.float32), sums, WEIGHTS_LEFT, "ieee")
    elif WEIGHTS_LEFT:
        sums = tl.dot(weights, tl.trans(x), sums, input_precision=PRECISION, out_dtype=sums.dtype)
    else:
        sums = tl.dot(x, tl.trans(weights), sums, input_precision=PRECISION, out_dtype=sums.dtype)
    return sums


@triton.jit(do_not_specialize=["tokens"])
def many_tokens(
    x_ptr, token_scales_ptr, codes_ptr, group_scales_ptr, row_scales_ptr, bias_ptr, out_ptr, rows,
    partials_ptr, arrivals_ptr, tokens,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, WEIGHTS_LEFT: tl.constexpr,
    PRECISION: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Tiles of `TOKENS` by `ROWS` on the tensor cores, `DEPTH` elements of `codes_ptr` at a time.

    `SPLITS` programs share a tile's columns. The last to arrive adds their sums in a fixed order and finishes.
    """
    let_next_start(OVERLAP)
    token_tiles, split = tl.cdiv(tokens, TOKENS), tl.program_id(1)
    tile = tl.program_id(0) // token_tiles
    token = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)
    row = _tile_rows(tile, rows, ROWS, GATED)
    LENGTH: tl.constexpr = COLUMNS // 2 if BITS == 4 else COLUMNS
    STEPS: tl.constexpr = LENGTH // (DEPTH * SPLITS)
    depth = split * (STEPS * DEPTH) + tl.arange(0, DEPTH)[None, :]
    codes_at = codes_ptr + row.to(tl.int64)[:, None] * LENGTH + depth
    x_at = x_ptr + tl.minimum(token, tokens - 1).to(tl.int64)[:, None] * COLUMNS + depth
    if BITS == 4:
        group = split * (STEPS * DEPTH // 16) + tl.arange(0, DEPTH // 16)[None, :]
        scales_at = group_scales_ptr + row[:, None] * (COLUMNS // 32) + group
    wait_for_earlier(OVERLAP)

    sums = tl.zeros((ROWS, TOKENS) if WEIGHTS_LEFT else (TOKENS, ROWS), tl.int32 if BITS <= 8 else tl.float32)
    for step in range(STEPS):
        weights, x = tl.load(codes_at + step * DEPTH), tl.load(x_at + step * DEPTH)
        if BITS == 4:
            scales = tl.load(scales_at + step * (DEPTH // 16)).to(tl.int32)
            scales = tl.reshape(tl.broadcast_to(scales[:, :, None], (ROWS, DEPTH // 16, 16)), (ROWS, DEPTH))
            weights, high = nibble_levels(weights, scales, PTX)
            sums = _dot(high, tl.load(x_at + LENGTH + step * DEPTH), sums, WEIGHTS_LEFT, PRECISION)
        elif BITS == 8:
            weights = byte_levels(weights, PTX)
        sums = _dot(weights, x, sums, WEIGHTS_LEFT, PRECISION)
    if WEIGHTS_LEFT:
        sums = tl.trans(sums)

    is_last = True
    if SPLITS > 1:
        cell = tl.arange(0, TOKENS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        partials_at = partials_ptr + tl.program_id(0) * (SPLITS * TOKENS * ROWS) + cell
        tl.store(partials_at + split * (TOKENS * ROWS), sums)
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals_ptr + tl.program_id(0), 1) == SPLITS - 1
    if is_last:
        if SPLITS > 1:
            tl.store(arrivals_ptr + tl.program_id(0), 0)
            total = tl.load(partials_at, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                total += tl.load(partials_at + other * (TOKENS * ROWS), cache_modifier=".cg")
        else:
            total = sums
        live = (token < tokens)[:, None]
        row_scales, bias = _row_terms(row_scales_ptr, bias_ptr, row)
        y = _outputs(total, tl.load(token_scales_ptr + token[:, None], live), row_scales, bias, ACTIVATION, GATED)
        width = rows // 2 if GATED else rows
        target = out_ptr + token.to(tl.int64)[:, None] * width + tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
        if ADD:
            y += tl.load(target, live)
        tl.store(target, y.to(out_ptr.dtype.element_ty), live)
