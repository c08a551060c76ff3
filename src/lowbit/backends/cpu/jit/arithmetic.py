"""Arithmetic that kernels share, in portable vector code."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from lowbit.backends.cpu.jit.language import LANES, Operand, Value, constant, f32, i16, i32, overloaded, select

# Adding this to a float below 2**22 leaves the nearest integer in the low bits of the mantissa.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000

# 2**x on [-0.5, 0.5], highest power first; relative error 2e-7.
EXP2 = (1.3276472e-3, 9.6755410e-3, 5.5507133e-2, 2.4022120e-1, 6.9314697e-1, 1.0000001)
LOG2_E = math.log2(math.e)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return overloaded("llvm.fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return overloaded("llvm.sqrt", x)


def maximum(a: Value, b: Operand) -> Value:
    """A NaN in `a` is kept."""
    return select(a < b, _like(a, b), a)


def minimum(a: Value, b: Operand) -> Value:
    return select(a > b, _like(a, b), a)


def _like(a: Value, b: Operand) -> Value:
    return Value(a.match(b)[1])


def clamp(x: Value, lowest: Operand, highest: Operand) -> Value:
    return minimum(maximum(x, lowest), highest)


def ceil_div(a: Value, b: Operand) -> Value:
    return (a + b - 1) // b


def nearest(x: Value) -> Value:
    return x + ROUNDER - ROUNDER


def round_to_int(x: Value) -> Value:
    return (x + ROUNDER).view(i32) - ROUNDER_BITS


def to_bfloat16(x: Value) -> Value:
    """As int16, rounded to the nearest, and to even on a tie."""
    bits = x.view(i32)
    return (select(x.equals(x), bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000) >> 16).to(i16)


def power_of_two(n: Value) -> Value:
    """Exactly 2**n for a whole float n of at most 127; zero below -126."""
    return ((maximum(n, -127) + (ROUNDER + 127)).view(i32) << 23).view(f32)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[0], f32).splat(x.lanes)
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def exp2(x: Value, coefficients: Sequence[float] = EXP2) -> Value:
    """For x of at most 127. Exactly zero below -126.5."""
    x = maximum(x, -127)
    biased = x + (ROUNDER + 127)
    return polynomial(x - (biased - (ROUNDER + 127)), coefficients) * (biased.view(i32) << 23).view(f32)


def across(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Combine all lanes in a fixed order. Each of the result's 16 lanes holds the answer."""
    assert x.lanes and x.lanes % LANES == 0
    x = reduce(combine, x.split())
    for distance in (8, 4, 2, 1):
        x = combine(x, x.shuffle([lane ^ distance for lane in range(LANES)]))
    return x


def across_each(combine: Callable[[Value, Value], Value], vectors: Sequence[Value]) -> Value:
    """Lane i of the result combines all lanes of the i-th of 16 vectors."""
    while len(vectors) > 1:
        vectors = [
            combine(*(a.shuffle(range(start, 2 * LANES, 2), b) for start in (0, 1)))
            for a, b in zip(vectors[::2], vectors[1::2])
        ]
    return vectors[0]


def total(x: Value) -> Value:
    return across(Value.__add__, x)[0]


def magnitude_bits(x: Value) -> Value:
    """Integers that order like |x|, with NaN above everything, so that a maximum does not lose it."""
    return x.view(i32) & 0x7FFFFFFF


def hadamard(x: Sequence[Value]) -> list[Value]:
    """The Hadamard step over 4 vectors of 16, without its factor of 1/8."""
    for distance in (1, 2, 4, 8):
        signs = constant([-1 if lane & distance else 1 for lane in range(LANES)], f32)
        x = [fma(part, signs, part.shuffle([lane ^ distance for lane in range(LANES)])) for part in x]
    a, b, c, d = x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]
    return [a + c, b + d, a - c, b - d]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of 16 vectors of 16."""
    half = LANES // 2
    weaves = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(4):
        rows = [rows[row].shuffle(weave, rows[row + half]) for row in range(half) for weave in weaves]
    return list(rows)


def _times_sigmoid(x: Value, exponent: Value) -> Value:
    """x / (1 + 2**exponent)"""
    return x / (exp2(minimum(exponent, 100)) + 1)


def sigmoid(x: Value) -> Value:
    return _times_sigmoid(constant(1, f32), x * -LOG2_E)


def capped(x: Value, cap: Value) -> Value:
    return fma(sigmoid(x * (2 / cap)), 2 * cap, -cap)


def _gelu(x: Value) -> Value:
    # erfc by Abramowitz and Stegun's formula 7.1.26, whose error is below 2e-7.
    t = 1 / fma(abs(x), 0.3275911 / math.sqrt(2), 1)
    series = polynomial(t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0))
    tail = series * exp2(maximum(x * x * (-0.5 * LOG2_E), -100)) * 0.5
    return x * select(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return _times_sigmoid(x, x * fma(x * x, slope * 0.044715, slope))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: _times_sigmoid(x, x * -LOG2_E),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: _times_sigmoid(x, x * (-1.702 * LOG2_E)),
    "relu": lambda x: maximum(x, 0),
}
