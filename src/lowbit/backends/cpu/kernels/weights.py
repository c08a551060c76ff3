"""Kernels between float weights and panels: statistics, quantizing, and looking up rows."""

from functools import reduce

import torch

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.arithmetic import (
    ceil_div,
    clamp,
    fma,
    hadamard,
    maximum,
    minimum,
    nearest,
    round_to_int,
    transpose,
)
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import (
    LANES,
    Bytes,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    Words,
    concatenate,
    constant,
    f32,
    i8,
    i16,
    i32,
    loop,
    overloaded,
    select,
    stack,
    zeros,
)
from lowbit.backends.cpu.kernels.inputs import QUARTERS, transform_row
from lowbit.backends.cpu.kernels.panels import STEP_WORDS, Panel, columns_per_step
from lowbit.formats import GROUP_SIZE, PAD, Format
from lowbit.formats.rounding import SEARCH, TINY

POWER_ROWS = 256  # rows in one task of `column_power`


def _load_floats(isa: Isa, dtype: torch.dtype, data: Pointer, index: Value) -> Value:
    if dtype == torch.float32:
        return (data.view(f32) + index).load()
    bits = (data.view(i16) + index).load()
    return (bits.to(i32) << 16).view(f32) if dtype == torch.bfloat16 else isa.from_float16(bits)


@Kernel
def column_power(team: Team, dtype: torch.dtype, *, weight: Bytes, rows: Int, columns: Int, out: Floats) -> None:
    """Each run of `POWER_ROWS` rows adds its squares to its own row of `out`."""
    with team.tasks(ceil_div(rows, POWER_ROWS)) as task:
        with loop(task * POWER_ROWS, minimum((task + 1) * POWER_ROWS, rows)) as row:
            with loop(0, columns, LANES) as column:
                x, sums = _load_floats(team.isa, dtype, weight, row * columns + column), out + task * columns + column
                sums.store(fma(x, x, sums.load()))


def quantize_scratch_bytes(columns: int) -> int:
    return 4 * LANES * (columns + LANES + columns // GROUP_SIZE)


@Kernel
def quantize(
    team: Team,
    dtype: torch.dtype,
    format: Format,
    *,
    weight: Bytes,
    rows: Int,
    columns: Int,
    inverse_scales: Floats,
    codes: Words,
    group_scales: Bytes,
    row_scales: Floats,
) -> None:
    """`formats.quantize` for an integer format, a panel per task. Padding rows get a row scale of zero."""
    stride = columns + LANES
    values = team.scratch.view(f32)
    with team.tasks(ceil_div(rows, LANES)) as index:
        peaks = stack(f32, LANES)
        with loop(0, LANES) as lane:
            start = minimum(index * LANES + lane, rows - 1) * columns
            peaks[lane] = transform_row(
                lambda column: _load_floats(team.isa, dtype, weight, start + column),
                inverse_scales,
                columns,
                values + lane * stride,
            )
        # From here on each lane is one row: column c lies at `values + c % 16 * stride + c // 16 * 16`.
        with loop(0, columns, LANES) as column:
            places = [values + lane * stride + column for lane in range(LANES)]
            for place, vector in zip(places, transpose([place.load() for place in places])):
                place.store(vector)

        reach = format.offset * (format.max_group_scale + 0.5) if format.has_group_scales else 127
        unit = maximum(peaks.load() / reach, TINY)
        inverse, panel, width = (
            1 / unit,
            Panel.at(format, codes, group_scales, columns, index),
            columns_per_step(format),
        )
        with loop(0, columns // width) as step:
            places = [values + at % LANES * stride + step * width + at // LANES * LANES for at in range(width)]
            _round_step(panel, step, [place.load() * inverse for place in places])
        is_real = constant(range(LANES), i32) < (rows - index * LANES).to(i32)
        (row_scales + index * LANES).store(select(is_real, unit / 8, 0))


def _round_step(panel: Panel, step: Value, x: list[Value]) -> None:
    format = panel.format
    if format.has_group_scales:
        scale = _best_scale(x, format)
        panel.scales(step).store(round_to_int(scale).to(i8))
        inverse = 1 / scale
        x = [clamp(column * inverse, -format.offset, format.offset - 1) for column in x]
    codes = [round_to_int(column) + format.offset for column in x]
    if format.bits == 4:
        codes = [low | high << 4 for low, high in zip(codes, codes[GROUP_SIZE // 2 :])]
    for word in range(STEP_WORDS):
        panel.word(step, word).store(reduce(Value.__or__, (codes[4 * word + at] << 8 * at for at in range(4))))


def _best_scale(x: list[Value], format: Format) -> Value:
    lowest, highest = reduce(minimum, x), reduce(maximum, x)
    reach = select(highest > -lowest, highest, lowest) * (-1 / format.offset)
    best, least = Variable(constant(1, f32).splat()), Variable(constant(torch.inf, f32).splat())
    with loop(SEARCH[0], SEARCH[-1] + 1) as step:
        size = clamp(nearest(abs(reach)) + step.to(f32), 1, format.max_group_scale)
        scale = overloaded("llvm.copysign", size, reach)
        inverse, errors = 1 / scale, [zeros(f32), zeros(f32)]
        for at, column in enumerate(x):
            exact = column * inverse
            miss = exact - nearest(clamp(exact, -format.offset, format.offset - 1))
            errors[at % 2] = fma(miss, miss, errors[at % 2])
        error = (errors[0] + errors[1]) * (size * size)
        best.value, least.value = select(error < least.value, scale, best.value), minimum(error, least.value)
    return best.value


@Kernel
def lookup(
    team: Team,
    format: Format,
    *,
    count: Ints,
    ids: Ints,
    codes: Words,
    row_scales: Floats,
    channel_scales: Floats,
    rows: Int,
    columns: Int,
    out: Floats,
    out_stride: Int,
) -> None:
    """Dequantize some rows of a table whose format has no group scales."""
    words = PAD * format.bits // 32
    with team.tasks(count[0]) as token:
        row = clamp(ids[token], 0, rows - 1)
        source = Panel.at(format, codes, codes, columns, row // LANES).codes + row % LANES
        gathered = stack(i32, words)
        with loop(0, columns // PAD) as run:
            for word in range(words):
                gathered[word] = source[(run * words + word) * LANES]
            target = out + token * out_stride + run * PAD
            if format.dtype is not None:
                parts = [_load_floats(team.isa, format.dtype, gathered, constant(at)) for at in QUARTERS]
                target.store(concatenate(parts))
            else:
                levels = (gathered.view(i8).load(PAD).to(i32, signed=False) - format.offset).to(f32)
                scales = (channel_scales + run * PAD).load(PAD) * (row_scales[row] / 8)
                target.store(concatenate(hadamard(levels.split())) * scales)
