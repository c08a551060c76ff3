"""Pieces that the kernels share. Those that use NVIDIA's PTX, under `PTX`, have a portable form beside it."""

import triton
import triton.language as tl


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
def dot4(unsigned, signed, total, PTX: tl.constexpr):
    """`total` plus the products of the four bytes of each pair of words."""
    if PTX:
        total = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [unsigned, signed, total], tl.int32, True, 1
        )
    else:
        for byte in tl.static_range(4):
            total += (unsigned >> 8 * byte & 255) * (signed << 24 - 8 * byte >> 24)
    return total


@triton.jit
def scale_and_base(group):
    """From a group's byte as int32. A level is `code * scale + base`."""
    scale = group >> 4
    return scale, 2 * group - 40 * scale - 8


@triton.jit
def nibble_levels(codes, groups, PTX: tl.constexpr):
    """The int8 levels of the low and of the high nibbles. Runs of 4 bytes share their group's byte, given as int32."""
    if PTX:
        # A level plus 128 fits a byte, so one multiply does four without a carry. `lift` is base + 128 in each byte.
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 scale, lift, a, b;
            shr.u32 scale, $3, 4;
            mad.lo.s32 lift, $3, 0x02020202, 0x78787878; mad.lo.s32 lift, scale, 0xD7D7D7D8, lift;
            and.b32 a, $2, 0x0F0F0F0F; shr.u32 b, $2, 4; and.b32 b, b, 0x0F0F0F0F;
            mad.lo.s32 a, a, scale, lift; mad.lo.s32 b, b, scale, lift;
            xor.b32 $0, a, 0x80808080; xor.b32 $1, b, 0x80808080; }""",
            "=r,=r,r,r,r,r,r", [codes, groups], (tl.int8, tl.int8), True, 4,
        )  # fmt: skip
    else:
        wide = codes.to(tl.int32)
        scale, base = scale_and_base(groups)
        low, high = ((wide & 15) * scale + base).to(tl.int8), ((wide >> 4 & 15) * scale + base).to(tl.int8)
    return low, high


@triton.jit
def byte_levels(codes, PTX: tl.constexpr):
    if PTX:
        levels = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [codes], tl.int8, True, 4)
    else:
        levels = (codes.to(tl.int32) ^ 128).to(tl.int8)
    return levels


@triton.jit
def hadamard(x, SIZE: tl.constexpr):
    """The Hadamard step on a vector, without its factor of 1/8. A sum over a pair is one shuffle at most."""
    twice_second = 2.0 * tl.arange(0, 2)[None, :, None]
    for stage in tl.static_range(6):
        pairs = tl.reshape(x, (SIZE >> stage + 1, 2, 1 << stage))
        x = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice_second * pairs, (SIZE,))
    return x


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    return x
