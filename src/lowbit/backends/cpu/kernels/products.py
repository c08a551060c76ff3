"""The inner loop of a matmul: a format's decoder, an instruction set's dot product and a tile's shape, put together."""

from collections.abc import Callable, Iterator, Sequence

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.arithmetic import fma
from lowbit.backends.cpu.jit.language import Value, Variable, f32, i32, loop, zeros
from lowbit.backends.cpu.kernels.inputs import PreparedRow
from lowbit.backends.cpu.kernels.panels import Panel, columns_per_step
from lowbit.formats import Format

Operands = Iterator[tuple[int, Value]]  # vectors of weights, each with the index of its input word within the step


class Product:
    """Levels as bytes, times int8 inputs."""

    element = i32

    def __init__(self, isa: Isa, format: Format, columns: Value) -> None:
        self.isa, self.columns = isa, columns
        self.steps = columns // columns_per_step(format)
        self.input_words = columns_per_step(format) // (4 if format.is_integer else 1)

    def decode(self, panel: Panel, step: Value) -> Operands:
        return panel.levels(step, self.isa.weight_bias)

    def open_step(self, sums: Value) -> Value:
        return sums

    def dot(self, partial: Value, weights: Value, inputs: Value) -> Value:
        return self.isa.dot_bytes(partial, weights, inputs)

    def close_step(self, sums: Value, partial: Value, row: PreparedRow, panel: Panel, step: Value) -> Value:
        return partial

    def result(self, sums: Value, row: PreparedRow, row_scales: Callable[[], Value]) -> Value:
        return self.exact(sums, row).to(f32) * (row_scales() * row.scale[0])

    def exact(self, sums: Value, row: PreparedRow) -> Value:
        return sums - row.sum[0] * self.isa.weight_bias

    def multiply(
        self, rows: Sequence[PreparedRow], panels: Sequence[Panel], operands: Callable[[int, Value], Operands]
    ) -> list[list[Value]]:
        """The sums of each row with each panel. `operands(i, step)` gives the weights of `panels[i]`."""
        sums = [[Variable(zeros(self.element)) for _ in panels] for _ in rows]
        with loop(0, self.steps) as step:
            inputs = [row.values.view(self.element) + step * self.input_words for row in rows]
            partial = [[self.open_step(cell.value) for cell in line] for line in sums]
            for weights in zip(*(operands(index, step) for index in range(len(panels)))):
                for line, words in zip(partial, inputs):
                    x = words[weights[0][0]].splat()
                    line[:] = [self.dot(cell, vector, x) for cell, (_, vector) in zip(line, weights)]
                self.isa.pin([cell for line in partial for cell in line])
            for cells, line, row in zip(sums, partial, rows):
                for cell, part, panel in zip(cells, line, panels):
                    cell.value = self.close_step(cell.value, part, row, panel, step)
        return [[cell.value for cell in line] for line in sums]


class NibbleProduct(Product):
    """4-bit codes as stored, summed per group in pairs of int16, which 16 * 15 * 127 fits, and then scaled."""

    def decode(self, panel: Panel, step: Value) -> Operands:
        return panel.nibbles(step)

    def open_step(self, sums: Value) -> Value:
        return zeros(i32)

    def dot(self, partial: Value, weights: Value, inputs: Value) -> Value:
        return self.isa.dot_nibbles(partial, weights, inputs)

    def close_step(self, sums: Value, partial: Value, row: PreparedRow, panel: Panel, step: Value) -> Value:
        scale, base = panel.scale_and_base(step)
        sums = self.isa.dot_pairs(sums, partial, scale)
        return self.isa.dot_pairs(sums, row.group_sums(self.columns)[step].splat(), base)

    def exact(self, sums: Value, row: PreparedRow) -> Value:
        return sums


class FloatProduct(Product):
    """Each sum runs through the columns in order, so it does not depend on the tile."""

    element = f32

    def decode(self, panel: Panel, step: Value) -> Operands:
        return panel.floats(step, self.isa)

    def dot(self, partial: Value, weights: Value, inputs: Value) -> Value:
        return fma(weights, inputs, partial)

    def result(self, sums: Value, row: PreparedRow, row_scales: Callable[[], Value]) -> Value:
        return sums


def product_for(isa: Isa, format: Format, columns: Value) -> Product:
    if not format.is_integer:
        return FloatProduct(isa, format, columns)
    return (NibbleProduct if format.bits == 4 and isa.multiplies_nibbles else Product)(isa, format, columns)
