"""Pieces that the kernels share. Those that use NVIDIA's PTX, under `PTX`, have a portable form beside it."""

import triton
import triton.language as tl

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    """Let the next kernel start, so that it fetches its weights while this one runs. Needs sm_90."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_earlier(OVERLAP: tl.constexpr):
    """Every program calls this before it writes, or reads what an earlier kernel of the step wrote."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def dot4(a, b, total, PTX: tl.constexpr):
    """`total` plus the products of the four signed bytes of each pair of words."""
    if PTX:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        for byte in tl.static_range(4):
            total += (a << 24 - 8 * byte >> 24) * (b << 24 - 8 * byte >> 24)
    return total


@triton.jit
def permute(low, high, selectors, PTX: tl.constexpr):
    """Four of the eight bytes of two words, by the selectors' low nibbles. Adding 8 to one zeroes a byte below 128."""
    low, high, selectors = tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(selectors, tl.int32)
    if PTX:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1
        )
    else:
        result = tl.zeros_like(low + selectors)
        for byte in tl.static_range(4):
            nibble = selectors >> 4 * byte & 15
            result |= tl.where(nibble < 8, tl.where(nibble < 4, low, high) >> 8 * (nibble & 3) & 255, 0) << 8 * byte
    return result


@triton.jit
def as_words(codes, PTX: tl.constexpr):
    """int8 to int32, for `as_bytes` to undo. With PTX the first of each four holds all four; the rest are unused."""
    if PTX:
        words = tl.inline_asm_elementwise(
            "mov.b32 $0, $4; mov.b32 $1, $4; mov.b32 $2, $4; mov.b32 $3, $4;",
            "=r,=r,=r,=r,r",
            [codes],
            tl.int32,
            True,
            4,
        )
    else:
        words = codes.to(tl.int32) & 255
    return words


@triton.jit
def as_bytes(words, PTX: tl.constexpr):
    if PTX:
        codes = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], tl.int8, True, 4)
    else:
        codes = words.to(tl.int8)
    return codes


@triton.jit
def hadamard(x, SIZE: tl.constexpr):
    """The Hadamard step on a vector, without its factor of 1/8. A sum over a pair is one shuffle at most."""
    twice_second = 2.0 * tl.arange(0, 2)[None, :, None]
    for stage in tl.static_range(6):
        pairs = tl.reshape(x, (SIZE >> stage + 1, 2, 1 << stage))
        x = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice_second * pairs, (SIZE,))
    return x


@triton.jit
def step_of(x, steps):
    """The largest magnitude along the last axis, over `steps`. Comparing bits keeps a NaN."""
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1).to(tl.float32, bitcast=True) / steps
    return tl.where(peak < 1e-36, 1e-36, peak)


@triton.jit
def capped(x, CAP: tl.constexpr):
    if CAP is not None:
        x = tl.sigmoid(x * (2 / CAP)) * (2 * CAP) - CAP
    return x


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    return x
