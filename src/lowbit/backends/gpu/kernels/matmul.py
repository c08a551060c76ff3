"""Matmuls on packed weights, with bias, activation, gate and residual fused into their output.

Our own integer formats' sums are exact and both kernels end the same way, so a token's result does not depend on the
kernel. With experts, `rows` are one expert's. A choice is one of a token's experts, and has a row of output.
`FAN` choices share a row of input. A unit is what `decode.load_units` reads of one row.
With `RAW`, the input has yet to be prepared from `raw`; it holds that one's width, and a power of two for a padded row.
"""

import triton
import triton.language as tl

from lowbit.backends.gpu.kernels.decode import (
    EACH_BYTE,
    heights,
    levels,
    load_units,
    mix,
    mixed_heights,
    own,
    scale_and_base,
)
from lowbit.backends.gpu.kernels.inputs import prepare_together
from lowbit.backends.gpu.kernels.primitives import (
    activate,
    as_bytes,
    as_words,
    capped,
    dot4,
    let_next_start,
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
def _row_scales(row_scales_ptr, row):
    return tl.full(row.shape, 1.0, tl.float32) if row_scales_ptr is None else tl.load(row_scales_ptr + row)


@triton.jit
def _bias(bias_ptr, row, WIDTH: tl.constexpr):
    if WIDTH is not None:
        row = tl.minimum(row, WIDTH - 1)
    return tl.zeros(row.shape, tl.float32) if bias_ptr is None else tl.load(bias_ptr + row).to(tl.float32)


@triton.jit
def _columns(tile, live, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """A tile's columns of the output, and which of its cells exist."""
    column = tile * COUNT + tl.arange(0, COUNT)[None, :]
    if WIDTH is not None:
        live &= column < WIDTH
    return column, live


@triton.jit
def _outputs(sums, token_scales, row_scales, bias, ENDING: tl.constexpr):
    """From sums [tokens, rows]."""
    y = sums.to(tl.float32) * (token_scales * row_scales[None, :]) + bias[None, :]
    ACTIVATION: tl.constexpr = ENDING.activation
    y = capped(y * ENDING.scale, ENDING.cap)
    if ENDING.gated:
        gate, partner = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = activate(gate, ACTIVATION) * partner
    else:
        y = activate(y, ACTIVATION)
    return y


@triton.jit
def _dot_words(weights, x, PTX: tl.constexpr):
    return tl.sum(dot4(weights, x, tl.zeros_like(x), PTX), 2, keep_dims=True)


@triton.jit
def one_token(
    x_ptr, token_scales_ptr, raw, matrix, bias_ptr, out_ptr, rows, chosen_ptr,
    COLUMNS: tl.constexpr, CODING: tl.constexpr, ENDING: tl.constexpr, RAW: tl.constexpr,
    OUT_STRIDE: tl.constexpr, FAN: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds `ROWS` whole rows in registers, and has asked for all of them before its input is ready.

    Integer codes come as int32 words, and float weights as themselves. An imported format's input has a
    scale per step.
    """
    let_next_start(OVERLAP)
    tile, choice = tl.program_id(0), tl.program_id(1)
    row = _tile_rows(tile, rows, ROWS, ENDING.gated)
    if chosen_ptr is not None:
        wait_for_earlier(OVERLAP)
        row += tl.load(chosen_ptr + choice) * rows
    BITS: tl.constexpr = CODING.bits
    UNIT: tl.constexpr = 32 if BITS < 8 else 128 // BITS
    PARTS: tl.constexpr = 4 if BITS <= 8 else UNIT
    unit = tl.arange(0, UNITS)[:, None, None]  # first, so that Triton spreads the threads along it
    part, inside = tl.arange(0, PARTS)[None, None, :], unit < COLUMNS // UNIT
    first = row.to(tl.int64)[None, :, None] * (COLUMNS // UNIT)
    low, high = load_units(matrix, first, unit, part, inside, CODING)
    if CODING.group_size > 0:
        SHARING: tl.constexpr = max(CODING.group_size, UNIT) // UNIT
        group_scales = own(matrix.group_scales, first // SHARING, unit // SHARING, inside)
        if matrix.group_offsets is not None:
            group_offsets = own(matrix.group_offsets, first // SHARING, unit // SHARING, inside)
    row_scales = _row_scales(matrix.row_scales, row)
    wait_for_earlier(OVERLAP)
    bias = _bias(bias_ptr, row, ENDING.width)  # on the general tier, the caller may just have computed it
    if RAW is not None:
        prepare_together(raw, x_ptr, token_scales_ptr, 1, RAW[0], COLUMNS, RAW[1], BITS < 8)
    if BITS <= 8:
        x_ptr = x_ptr.to(tl.pointer_type(tl.int32))

    x_at = x_ptr + choice // FAN * (COLUMNS // 4 if BITS <= 8 else COLUMNS) + unit * PARTS + part
    x = tl.load(x_at, inside, 0)
    if BITS > 8:
        sums = tl.sum(low.to(tl.float32) * x.to(tl.float32), 2, keep_dims=True)
    elif BITS == 8:
        sums, x_sums = _dot_words(low, x, PTX), _dot_words(tl.full(x.shape, EACH_BYTE, tl.int32), x, PTX)
    else:
        x_rest, ones = tl.load(x_at + COLUMNS // 8, inside, 0), tl.full(x.shape, EACH_BYTE, tl.int32)
        weights, inputs = mixed_heights(low, high, part, CODING, PTX), mix(x, x_rest, CODING, PTX)
        sums, rest = _dot_words(weights[0], inputs[0], PTX), _dot_words(weights[1], inputs[1], PTX)
        x_sums, x_rest = _dot_words(ones, x, PTX), _dot_words(ones, x_rest, PTX)
        if CODING.group_size != 16:
            x_sums, sums = x_sums + x_rest, sums + rest
        if CODING.is_imported:
            sums -= CODING.offset * x_sums
        else:
            scale, base = scale_and_base(group_scales.to(tl.int32), 0, CODING)
            sums = sums * scale + x_sums * base
        if CODING.group_size == 16:
            tl.static_assert(len(CODING.runs) == 0, "a table would mix the two groups")
            scale, base = scale_and_base(group_scales.to(tl.int32), 1, CODING)
            sums += rest * scale + x_rest * base
    if CODING.is_imported:
        sums = sums * group_scales.to(tl.float32)
        if matrix.group_offsets is not None:
            sums += x_sums * group_offsets.to(tl.float32)
        sums *= own(token_scales_ptr, choice // FAN * (COLUMNS // 32), unit // (32 // UNIT), inside)
    token_scale = 1.0 if CODING.is_imported else tl.load(token_scales_ptr + choice // FAN)
    y = _outputs(tl.reshape(tl.sum(sums, 0), (1, ROWS)), token_scale, row_scales, bias, ENDING)
    column, live = _columns(tile, tl.full((1, 1), True, tl.int1), y.shape[1], ENDING.width)
    target = out_ptr + choice * OUT_STRIDE + column
    if ENDING.adds:
        tl.atomic_add(target, y, live, sem="relaxed")  # the only writer, but it need not wait for a load
    else:
        tl.store(target, y.to(out_ptr.dtype.element_ty), live)


@triton.jit
def _dot(weights, x, sums, WEIGHTS_LEFT: tl.constexpr, PRECISION: tl.constexpr):
    if PRECISION == "widened":  # Triton's interpreter cannot multiply bfloat16
        sums = _dot(weights.to(tl.float32), x.to(tl.float32), sums, WEIGHTS_LEFT, "ieee")
    elif WEIGHTS_LEFT:
        sums = tl.dot(weights, tl.trans(x), sums, input_precision=PRECISION, out_dtype=sums.dtype)
    else:
        sums = tl.dot(x, tl.trans(weights), sums, input_precision=PRECISION, out_dtype=sums.dtype)
    return sums


@triton.jit
def _plane(plane_ptr, row, start, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr):
    """[rows, DEPTH] elements from `start` on. Below 8 bits a step takes 16, so a narrow plane's bytes repeat."""
    place = tl.arange(0, DEPTH)[None, :]
    if BITS < 4:
        start, place = start // 4 * BITS, place // 16 * (4 * BITS) + place % (4 * BITS)
    return tl.load(plane_ptr + row.to(tl.int64)[:, None] * (COLUMNS * min(BITS, 8) // 8) + place + start)


@triton.jit
def _group_terms(terms_ptr, row, start, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, CODING: tl.constexpr):
    """The terms of the elements that `_plane` gives."""
    SIZE: tl.constexpr = max(CODING.group_size, 32)
    LENGTH: tl.constexpr = SIZE // 2 if CODING.bits < 8 else SIZE
    COUNT: tl.constexpr = max(1, DEPTH // LENGTH)
    terms = tl.load(terms_ptr + row[:, None] * (COLUMNS // SIZE) + tl.arange(0, COUNT)[None, :] + start // LENGTH)
    terms = terms.to(tl.float16 if CODING.is_imported else tl.int32)
    return tl.reshape(tl.broadcast_to(terms[:, :, None], (row.shape[0], COUNT, DEPTH // COUNT)), (row.shape[0], DEPTH))


@triton.jit
def _weights(words, scales, offsets, HALF: tl.constexpr, CODING: tl.constexpr, PTX: tl.constexpr):
    """From heights to int8 levels, or to an imported format's weights as float16."""
    if CODING.is_imported:  # these bits make the float 1024 + height
        biased = (as_bytes(words, PTX).to(tl.uint8, bitcast=True).to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)
        weights = (biased - (1024 + CODING.offset)) * scales
        if offsets is not None:
            weights += offsets
    else:
        weights = as_bytes(levels(words, scales, HALF, CODING), PTX)
    return weights


@triton.jit(do_not_specialize=["tokens"])
def many_tokens(
    x_ptr, token_scales_ptr, raw, matrix, bias_ptr, out_ptr, rows, lists_ptr, partials_ptr, arrivals_ptr, tokens,
    COLUMNS: tl.constexpr, CODING: tl.constexpr, ENDING: tl.constexpr, RAW: tl.constexpr,
    OUT_STRIDE: tl.constexpr, FAN: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr, WEIGHTS_LEFT: tl.constexpr, PRECISION: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Tiles of `TOKENS` by `ROWS` on the tensor cores, `DEPTH` columns at a time, or twice that below 8 bits.

    `SPLITS` programs share a tile's columns. The last to arrive adds their sums in a fixed order and finishes.
    Each expert's list is a count and then room for `tokens` choices.
    """
    let_next_start(OVERLAP)
    token_tiles, split = tl.cdiv(tokens, TOKENS), tl.program_id(1)
    tile, first = tl.program_id(0) // token_tiles, tl.program_id(0) % token_tiles * TOKENS
    row, token = _tile_rows(tile, rows, ROWS, ENDING.gated), first + tl.arange(0, TOKENS)
    wait_for_earlier(OVERLAP)
    if RAW is not None:
        prepare_together(raw, x_ptr, token_scales_ptr, tokens, RAW[0], COLUMNS, RAW[1], CODING.bits < 8)
    if lists_ptr is not None:
        list_at = lists_ptr + tl.program_id(2) * (tokens + 1)
        count = tl.load(list_at)
        if first >= count:
            return
        row += tl.program_id(2) * rows
        live, token = (token < count)[:, None], tl.load(list_at + 1 + tl.minimum(token, count - 1))
    else:
        live, token = (token < tokens)[:, None], tl.minimum(token, tokens - 1)
    HALVES: tl.constexpr = 2 if CODING.bits < 8 else 1
    STEPS: tl.constexpr = COLUMNS // (HALVES * DEPTH * SPLITS)
    x_at = x_ptr + (token // FAN).to(tl.int64)[:, None] * COLUMNS + tl.arange(0, DEPTH)[None, :]

    kind: tl.constexpr = tl.int32 if x_ptr.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, TOKENS) if WEIGHTS_LEFT else (TOKENS, ROWS), kind)
    for step in range(STEPS):
        start = tl.multiple_of((split * STEPS + step) * DEPTH, DEPTH)
        low = _plane(matrix.codes, row, start, COLUMNS, DEPTH, CODING.low_bits)
        high = _plane(matrix.high_codes, row, start, COLUMNS, DEPTH, CODING.high_bits) if CODING.high_bits > 0 else low
        scales = (
            _group_terms(matrix.group_scales, row, start, COLUMNS, DEPTH, CODING) if CODING.group_size > 0 else None
        )
        offsets = (
            None
            if matrix.group_offsets is None
            else _group_terms(matrix.group_offsets, row, start, COLUMNS, DEPTH, CODING)
        )
        if CODING.bits < 8:
            word = tl.arange(0, DEPTH)[None, :] // 4 % 4
            halves = heights(as_words(low, PTX), as_words(high, PTX), word, CODING, PTX)
        elif CODING.is_imported:
            halves = (as_words(low, PTX) ^ -0x7F7F7F80,)
        for half in tl.static_range(HALVES):
            weights = _weights(halves[half], scales, offsets, half, CODING, PTX) if CODING.group_size > 0 else low
            sums = _dot(weights, tl.load(x_at + half * (COLUMNS // 2) + start), sums, WEIGHTS_LEFT, PRECISION)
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
        row_scales, bias = _row_scales(matrix.row_scales, row), _bias(bias_ptr, row, ENDING.width)
        token_scales = 1.0 if token_scales_ptr is None else tl.load(token_scales_ptr + token[:, None] // FAN)
        y = _outputs(total, token_scales, row_scales, bias, ENDING)
        column, wanted = _columns(tile, live, y.shape[1], ENDING.width)
        target = out_ptr + token.to(tl.int64)[:, None] * OUT_STRIDE + column
        if ENDING.adds:
            y += tl.load(target, wanted)
        tl.store(target, y.to(out_ptr.dtype.element_ty), wanted)
