"""From packed codes to what is multiplied, four columns to a 32-bit word.

A step of 32 columns is 8 words, and kernels take it as two halves: words 0 to 3, and words 4 to 7. In any plane of
fewer than 8 bits, word w and word w + 4 come from the same stored word. The low byte of `heights` and `levels`
depends only on the low bytes of their arguments, so they also serve single bytes. 8-bit codes need no decoding: the
backend keeps their values, as int8.
"""

import triton
import triton.language as tl

from lowbit.backends.gpu.kernels.primitives import let_next_start, permute, wait_for_earlier

EACH_BYTE, EACH_NIBBLE, NIBBLES = tl.constexpr(0x01010101), tl.constexpr(0x11111111), tl.constexpr(0x0F0F0F0F)


@triton.jit
def _field(stored, word, BITS: tl.constexpr):
    """Each byte's low nibble holds the bits of the first half, and its high nibble those of the second."""
    if BITS < 4:
        stored = stored >> word // BITS * BITS & ((1 << BITS) - 1) * EACH_NIBBLE
    return stored


@triton.jit
def mixed_heights(low, high, word, CODING: tl.constexpr, PTX: tl.constexpr):
    """The values plus the format's offset, of that word of each half, from the stored words of the planes.

    For a format with a table, the two results are as `mix` would give them.
    """
    low = _field(low, word, CODING.low_bits)
    if CODING.bits == 3:
        low |= _field(high, word, 1) << 2
    elif CODING.bits > 4:
        high = _field(high, word, CODING.high_bits)
    if len(CODING.runs) > 0:
        if CODING.bits > 4:
            low, high = low & 7 * EACH_NIBBLE, low >> 3 & EACH_NIBBLE | high << 1
        first, second = _look_up(low, high, CODING, PTX), _look_up(low >> 16, high >> 16, CODING, PTX)
    else:
        first, second = low & NIBBLES, low >> 4 & NIBBLES
        if CODING.bits > 4:
            first, second = first | (high & NIBBLES) << 4, second | high & 0x30303030
    return first, second


@triton.jit
def mix(first, second, CODING: tl.constexpr, PTX: tl.constexpr):
    if len(CODING.runs) > 0:
        first, second = permute(first, second, 0x5140, PTX), permute(first, second, 0x7362, PTX)
    return first, second


@triton.jit
def heights(low, high, word, CODING: tl.constexpr, PTX: tl.constexpr):
    first, second = mixed_heights(low, high, word, CODING, PTX)
    if len(CODING.runs) > 0:
        first, second = permute(first, second, 0x6420, PTX), permute(first, second, 0x7531, PTX)
    return first, second


@triton.jit
def _look_up(places, runs, CODING: tl.constexpr, PTX: tl.constexpr):
    """From four nibbles. A table of 64 is a base for each run of 8 codes, plus one of a few distinct runs."""
    RUNS: tl.constexpr = CODING.runs
    result = permute(RUNS[0], RUNS[1], places, PTX)
    if CODING.bits == 4:  # a selector of 8 or more gives zero
        result |= permute(RUNS[2], RUNS[3], places ^ 0x8888, PTX)
    elif CODING.bits > 4:
        for at in tl.static_range(2, len(RUNS), 2):
            mask = permute(CODING.masks[at], CODING.masks[at + 1], runs, PTX)
            result = result & ~mask | permute(RUNS[at], RUNS[at + 1], places, PTX) & mask
        result += permute(CODING.bases[0], CODING.bases[1], runs, PTX)
    return result


@triton.jit
def own(start_ptr, first, unit, inside):
    """One element a thread, beside its codes: a vector load would have to be handed round through shared memory."""
    return tl.load(start_ptr + tl.max_contiguous(first + unit, [1, 1, 1]), inside, 0, eviction_policy="evict_first")


@triton.jit
def _load_plane(plane_ptr, first, unit, part, inside, BITS: tl.constexpr):
    if BITS < 4:
        stored = (own(plane_ptr, first, unit, inside) >> 32 * (part % BITS)).to(tl.int32)
    else:
        words_at = plane_ptr + first * part.shape[2] + (unit * part.shape[2] + part)
        stored = tl.load(words_at, inside, 0, eviction_policy="evict_first")
    return stored


@triton.jit
def load_units(matrix, first, unit, part, inside, CODING: tl.constexpr):
    """Both planes as [unit, row, part]. A unit is one step, or 16 bytes for formats of 8 bits and more."""
    low = _load_plane(matrix.codes, first, unit, part, inside, CODING.low_bits)
    high = _load_plane(matrix.high_codes, first, unit, part, inside, CODING.high_bits) if CODING.high_bits > 0 else low
    return low, high


@triton.jit
def scale_and_base(groups, HALF: tl.constexpr, CODING: tl.constexpr):
    """From a step's group bytes as int32. A level is `height * scale + base`."""
    if CODING.group_size == 16:
        groups = groups >> 8 * HALF & 255
    scale = groups >> 4
    return scale, 2 * groups - (32 + CODING.offset) * scale - 8


@triton.jit
def levels(heights, groups, HALF: tl.constexpr, CODING: tl.constexpr):
    """As int8. A level plus 128 fits a byte, so one multiply does four without a carry."""
    scale, base = scale_and_base(groups, HALF, CODING)
    return heights * scale + (base + 128) * EACH_BYTE ^ -0x7F7F7F80


@triton.jit
def widen(matrix, out_ptr, steps, CODING: tl.constexpr, SIZE: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr):
    """Write the levels of `SIZE` of a matrix's steps, as an 8-bit format holds them."""
    let_next_start(OVERLAP)
    first, unit = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, SIZE)[:, None, None]
    part, inside = tl.arange(0, 4)[None, None, :], first + unit < steps
    low, high = load_units(matrix, first, unit, part, inside, CODING)
    halves, groups = heights(low, high, part, CODING, PTX), own(matrix.group_scales, first, unit, inside).to(tl.int32)
    words = tl.join(levels(halves[0], groups, 0, CODING), levels(halves[1], groups, 1, CODING))
    word = tl.arange(0, 8 * SIZE)
    wait_for_earlier(OVERLAP)
    tl.store(
        out_ptr + 8 * first + word, tl.reshape(tl.permute(words, 0, 1, 3, 2), word.shape), first + word // 8 < steps
    )
