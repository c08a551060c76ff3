"""From packed codes to what is multiplied, four columns to a 32-bit word.

A step of 32 columns is 8 words, and kernels take it as two halves: words 0 to 3, and words 4 to 7. In any plane of
fewer than 8 bits, word w and word w + 4 come from the same stored word. Each byte of a result depends only on the same
byte of the arguments, so the functions here also serve single bytes.
"""

import triton
import triton.language as tl

from lowbit.backends.gpu.kernels.primitives import permute

EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _field(stored, word, HALF: tl.constexpr, BITS: tl.constexpr):
    if BITS < 4:
        stored >>= word // BITS * BITS
    return stored >> 4 * HALF & ((1 << BITS) - 1) * EACH_BYTE


@triton.jit
def heights(low, high, word, HALF: tl.constexpr, CODING: tl.constexpr, PTX: tl.constexpr):
    """The values plus the format's offset, of word `4 * HALF + word`, from the stored words of the planes."""
    codes = _field(low, word, HALF, CODING.low_bits)
    if CODING.high_bits > 0:
        codes |= _field(high, word, HALF, CODING.high_bits) << CODING.low_bits
    if len(CODING.runs) > 0:
        codes = look_up(codes, CODING, PTX)
    return codes


@triton.jit
def _selectors(codes, PTX: tl.constexpr):
    """From four bytes below 16 to four nibbles."""
    return permute(codes | codes >> 4, 0, 0x4420, PTX)


@triton.jit
def look_up(codes, CODING: tl.constexpr, PTX: tl.constexpr):
    """A table of 64 is a base for each run of 8 codes, plus one of a few distinct runs, which its mask picks."""
    RUNS: tl.constexpr = CODING.runs
    if CODING.bits <= 4:  # a selector of 8 or more gives zero
        places = _selectors(codes, PTX)
        result = permute(RUNS[0], RUNS[1], places, PTX)
        if CODING.bits == 4:
            result |= permute(RUNS[2], RUNS[3], places ^ 0x8888, PTX)
    else:
        places, runs = _selectors(codes & 0x07070707, PTX), _selectors(codes >> 3 & 0x07070707, PTX)
        result = permute(RUNS[0], RUNS[1], places, PTX)
        for at in tl.static_range(2, len(RUNS), 2):
            mask = permute(CODING.masks[at], CODING.masks[at + 1], runs, PTX)
            result = result & ~mask | permute(RUNS[at], RUNS[at + 1], places, PTX) & mask
        result += permute(CODING.bases[0], CODING.bases[1], runs, PTX)
    return result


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
    if CODING.bits < 8:
        scale, base = scale_and_base(groups, HALF, CODING)
        heights = heights * scale + (base + 128) * EACH_BYTE
    return heights ^ -0x7F7F7F80
