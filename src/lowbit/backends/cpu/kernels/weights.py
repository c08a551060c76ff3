"""From float weights to panels: statistics and quantizing."""

from dataclasses import dataclass
from functools import reduce

import torch

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.arithmetic import (
    ceil_div,
    clamp,
    fma,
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
    Pointer,
    Value,
    Variable,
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
from lowbit.backends.cpu.kernels.inputs import transform_row
from lowbit.backends.cpu.kernels.panels import Packed, Panel
from lowbit.formats import STEP, Format
from lowbit.formats.rounding import LOPSIDED, SCALE_STEPS, SHIFT_STEPS, TINY, row_reach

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
    return 4 * LANES * (columns + LANES)


@Kernel
def quantize(
    team: Team,
    dtype: torch.dtype,
    format: Format,
    *,
    weight: Bytes,
    rows: Int,
    inverse_scales: Floats,
    grid_values: Floats,
    grid_codes: Floats,
    matrix: Packed,
) -> None:
    """`formats.quantize` for an integer format, a panel per task. Padding rows get a row scale of zero."""
    columns, size = matrix.width, format.group_size
    values, stride, rounder = team.scratch.view(f32), columns + LANES, Rounder(format, grid_values, grid_codes)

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

        widest = Variable(zeros(f32) if size else peaks.load())
        if size:
            with loop(0, columns, size) as column:
                widest.value = maximum(widest.value, _extent(transposed(column, size))[0])
        unit = maximum(widest.value / row_reach(format), TINY)
        inverse, panel = 1 / unit, Panel(team.isa, format, matrix, index)
        with loop(0, columns // STEP) as step:
            rounder.store(panel, step, [column * inverse for column in transposed(step * STEP, STEP)])
        is_real = constant(range(LANES), i32) < (rows - index * LANES).to(i32)
        (matrix.row_scales + index * LANES).store(select(is_real, unit / 8, 0))


@dataclass(frozen=True)
class Rounder:
    """The two tables are those of `rounding.halves`."""

    format: Format
    grid_values: Pointer
    grid_codes: Pointer

    def _half(self, exact: Value) -> Value:
        lowest, highest = self.format.grid[0], self.format.grid[-1]
        return clamp(round_to_int(fma(clamp(exact, lowest, highest), 2, -2 * lowest - 0.5)), 0, 2 * (highest - lowest))

    def value(self, exact: Value) -> Value:
        if self.format.grid:
            return self.grid_values[self._half(exact)]
        return nearest(clamp(exact, -self.format.offset, self.format.span - self.format.offset))

    def code(self, exact: Value) -> Value:
        return round_to_int(
            self.grid_codes[self._half(exact)] if self.format.grid else self.value(exact) + self.format.offset
        )

    def store(self, panel: Panel, step: Value, x: list[Value]) -> None:
        size = self.format.group_size
        for start in range(0, STEP, size) if size else ():
            scale, shift = self._search(x[start : start + size])
            panel.group("group_scales", step, start // 4).store(round_to_int(scale * 16 + shift).to(i8))
            x[start : start + size] = _exact(x[start : start + size], scale, shift)
        codes = list(map(self.code, x))
        for places, bits in zip(panel.words(step), self.format.planes):
            for word, place in enumerate(places):
                fields = (
                    (code & (1 << bits) - 1) << column % 4 * 8 + column // (4 * bits) * bits
                    for column, code in enumerate(codes)
                    if column // 4 % bits == word
                )
                place.store(reduce(Value.__or__, fields))
            codes = [code >> bits for code in codes]

    def _search(self, x: list[Value]) -> tuple[Value, Value]:
        format, (extent, middle) = self.format, _extent(x)
        below, above = format.offset, format.span - format.offset
        best_scale, best_shift, least = (Variable(constant(start, f32).splat()) for start in (1, 0, torch.inf))
        with loop(SCALE_STEPS.start, SCALE_STEPS.stop) as scale_step:
            scale = clamp(nearest(extent * (format.reach / format.span)) + scale_step.to(f32), 1, format.max_scale)
            centred = nearest(middle * 0.5 + scale * ((below - above) / 4) + 4)
            centred = clamp(centred, -SHIFT_STEPS[0], 15 - SHIFT_STEPS[-1])
            fewest, most = nearest(scale * (below / 2) - 59.75), nearest(67.25 - scale * (above / 2))
            with loop(SHIFT_STEPS.start, SHIFT_STEPS.stop) as shift_step:
                shift, errors = clamp(centred + shift_step.to(f32), fewest, most), [zeros(f32)] * 4
                for at, exact in enumerate(_exact(x, scale, shift)):
                    miss = exact - self.value(exact)
                    errors[at % 4] = fma(miss, miss, errors[at % 4])
                error = reduce(Value.__add__, errors) * (scale * scale)
                for best, tried in ((best_scale, scale), (best_shift, shift)):
                    best.value = select(error < least.value, tried, best.value)
                least.value = minimum(error, least.value)
        return best_scale.value, best_shift.value


def _extent(x: list[Value]) -> tuple[Value, Value]:
    """A group's extent and its middle."""
    lowest, highest = reduce(minimum, x), reduce(maximum, x)
    return maximum(highest - lowest, maximum(highest, -lowest) * LOPSIDED), (highest + lowest) * 0.5


def _exact(x: list[Value], scale: Value, shift: Value) -> list[Value]:
    inverse = 1 / scale
    start = (8 - shift * 2) * inverse
    return [fma(column, inverse, start) for column in x]
