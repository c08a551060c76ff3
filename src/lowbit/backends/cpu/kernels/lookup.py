"""Dequantize single rows of a table."""

from functools import partial
from operator import itemgetter

from lowbit.backends.cpu.jit.arithmetic import clamp, hadamard
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import LANES, Floats, Int, Ints, Value, assemble, concatenate, f32, i8, i32, loop
from lowbit.backends.cpu.kernels.panels import Packed, Panel, columns_per_step
from lowbit.formats import PAD, Format


@Kernel
def lookup(
    team: Team,
    format: Format,
    *,
    count: Ints,
    ids: Ints,
    table: Packed,
    channel_scales: Floats,
    last_row: Int,
    out: Floats,
    out_stride: Int,
) -> None:
    """The format does not reorder its columns."""
    steps = PAD // columns_per_step(team.isa, format)
    with team.tasks(count[0]) as token:
        row = clamp(ids[token], 0, last_row)
        panel = Panel(team.isa, format, table, row // LANES)
        with loop(0, table.width // PAD) as run:
            x = concatenate([_read(panel, run * steps + step, row % LANES) for step in range(steps)])
            if format.is_transformed:
                x = (
                    concatenate(hadamard(x.split()))
                    * (channel_scales + run * PAD).load(PAD)
                    * (table.row_scales[row] / 8)
                )
            (out + token * out_stride + run * PAD).store(x)


def _read(panel: Panel, step: Value, lane: Value) -> Value:
    """One row's `formats.levels` in one step."""
    format = panel.format
    decode = (
        panel.heights if format.is_imported else partial(panel.levels, bias=128) if format.is_integer else panel.floats
    )
    x = assemble([vector[lane] for _, vector in sorted(decode(step), key=itemgetter(0))])
    if not format.is_integer:
        return x
    x = (x.view(i8).to(i32, signed=False) - (format.offset if format.is_imported else 128)).to(f32)
    if not format.is_imported:
        return x
    scale, *offset = (term[lane] for term in panel.float_terms(step))
    return sum(offset, x * scale)
