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
    select,
    stack,
    zeros,
)
from lowbit.backends.cpu.kernels.inputs import QUARTERS, transform_row
from lowbit.backends.cpu.kernels.panels import STEP_WORDS, Panel, columns_per_step
from lowbit.formats import GROUP_SIZE, PAD, Format
from lowbit.formats.rounding import LOPSIDED, ROW_SPAN, SCALE_STEPS, SHIFT_STEPS, TINY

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

    def transposed(first: Value, count: int) -> list[Value]:
        return [(values + at % LANES * stride + first + at // LANES * LANES).load() for at in range(count)]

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
        # From here on each lane is one row.
        with loop(0, columns, LANES) as column:
            places = [values + lane * stride + column for lane in range(LANES)]
            for place, vector in zip(places, transpose([place.load() for place in places])):
                place.store(vector)

        if format.has_group_scales:
            widest = Variable(zeros(f32))
            with loop(0, columns, GROUP_SIZE) as column:
                widest.value = maximum(widest.value, _extent(transposed(column, GROUP_SIZE))[0])
        unit = maximum(widest.value / ROW_SPAN if format.has_group_scales else peaks.load() / 127, TINY)
        inverse, panel, width = (
            1 / unit,
            Panel.at(format, codes, group_scales, columns, index),
            columns_per_step(format),
        )
        with loop(0, columns // width) as step:
            _round_step(panel, step, [column * inverse for column in transposed(step * width, width)])
        is_real = constant(range(LANES), i32) < (rows - index * LANES).to(i32)
        (row_scales + index * LANES).store(select(is_real, unit / 8, 0))


def _round_step(panel: Panel, step: Value, x: list[Value]) -> None:
    format = panel.format
    if format.has_group_scales:
        scale, shift = _search(x)
        panel.scales(step).store(round_to_int(scale * 16 + shift).to(i8))
        x = [clamp(exact, -8, 7) for exact in _exact_codes(x, scale, shift)]
    codes = [round_to_int(column) + format.offset for column in x]
    if format.bits == 4:
        codes = [low | high << 4 for low, high in zip(codes, codes[GROUP_SIZE // 2 :])]
    for word in range(STEP_WORDS):
        panel.word(step, word).store(reduce(Value.__or__, (codes[4 * word + at] << 8 * at for at in range(4))))


def _extent(x: list[Value]) -> tuple[Value, Value]:
    """A group's span and its middle."""
    lowest, highest = reduce(minimum, x), reduce(maximum, x)
    return maximum(highest - lowest, maximum(highest, -lowest) * LOPSIDED), (highest + lowest) * 0.5


def _exact_codes(x: list[Value], scale: Value, shift: Value) -> list[Value]:
    inverse = 1 / scale
    start = (8 - shift * 2) * inverse
    return [fma(column, inverse, start) for column in x]


def _search(x: list[Value]) -> tuple[Value, Value]:
    span, middle = _extent(x)
    best_scale, best_shift, least = (Variable(constant(start, f32).splat()) for start in (1, 0, torch.inf))
    with loop(SCALE_STEPS.start, SCALE_STEPS.stop) as scale_step:
        scale = clamp(nearest(span * (1 / 15)) + scale_step.to(f32), 1, 15)
        centred = clamp(nearest(middle * 0.5 + scale * 0.25 + 4), -SHIFT_STEPS[0], 15 - SHIFT_STEPS[-1])
        with loop(SHIFT_STEPS.start, SHIFT_STEPS.stop) as shift_step:
            shift, errors = centred + shift_step.to(f32), [zeros(f32)] * 4
            for at, exact in enumerate(_exact_codes(x, scale, shift)):
                miss = exact - nearest(clamp(exact, -8, 7))
                errors[at % 4] = fma(miss, miss, errors[at % 4])
            error = reduce(Value.__add__, errors) * (scale * scale)
            for best, tried in ((best_scale, scale), (best_shift, shift)):
                best.value = select(error < least.value, tried, best.value)
            least.value = minimum(error, least.value)
    return best_scale.value, best_shift.value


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
