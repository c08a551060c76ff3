"""The matmul, for any number of rows, with bias, activation, gate and residual fused into its output.

A task is a strip of 4 panels against a run of input rows. A few rows stream the packed weights straight from memory.
With many rows, the first tile leaves the weights that it decodes in scratch, and the others reuse them from the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.isa.generic import Grid
from lowbit.backends.cpu.jit.arithmetic import ACTIVATIONS, capped, ceil_div, clamp, minimum
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import (
    CACHE_LINE,
    LANES,
    Bytes,
    Float,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    concatenate,
    constant,
    f32,
    i32,
    loop,
    select,
    stack,
    when,
)
from lowbit.backends.cpu.kernels.inputs import PreparedRow
from lowbit.backends.cpu.kernels.operands import Decoded, Stored
from lowbit.backends.cpu.kernels.panels import Packed, Panel, columns_per_step
from lowbit.backends.cpu.kernels.products import Product, product_for
from lowbit.backends.operations import Activation
from lowbit.formats import PAD, Format

STRIP = PAD // LANES  # panels
FEW_ROWS = 8  # the most that stream
FIRST_ROWS = 4  # of a tile that decodes, which needs registers for that
ROWS_PER_TASK = 256  # these meet every strip before the next rows start, and so stay in the cache
MAX_TILE_ROWS = 32  # tiles read, and ignore, up to this many rows past the input's end
RUN_WORDS = 3  # of an entry in a list of runs: its first row, its end, and its expert


class Variant(NamedTuple):
    format: Format
    activation: Activation | None
    gated: bool
    is_scaled: bool
    has_experts: bool


class Output(NamedTuple):
    """Where the results go, and what happens to them on the way."""

    data: Floats
    stride: Int
    width: Int  # columns past this are not written
    accumulates: Int
    bias: Floats
    scale: Float
    cap: Float


def scratch_bytes(isa: Isa, format: Format, columns: int) -> int:
    product = product_for(isa, format)
    return (
        product.widens * (product.words + product.term_count) * STRIP * CACHE_LINE * columns // columns_per_step(format)
    )


@Kernel
def matmul(
    team: Team,
    variant: Variant,
    *,
    count: Ints,
    x: Bytes,
    x_stride: Int,
    matrix: Packed,
    out: Output,
    runs: Ints,
) -> None:
    """With experts, `matrix.rows` are one expert's, and `runs` is a count and then that many runs of rows."""
    tokens, strips = count[0], matrix.rows // PAD
    run_count = runs[0] if variant.has_experts else ceil_div(tokens, ROWS_PER_TASK)
    # Taking a task stalls the streams, so a few tokens take several strips at a time.
    pieces = strips * run_count
    together = select(tokens <= FEW_ROWS * run_count, clamp(pieces // (16 * team.size), 1, 4), 1)
    with (
        team.tasks(ceil_div(pieces, together)) as taken,
        loop(taken * together, minimum((taken + 1) * together, pieces)) as task,
    ):
        run = task // strips
        if variant.has_experts:
            first, stop, expert = (runs[run * RUN_WORDS + field + 1] for field in range(RUN_WORDS))
        else:
            length = ceil_div(tokens, run_count * MAX_TILE_ROWS) * MAX_TILE_ROWS
            first, stop, expert = run * length, minimum((run + 1) * length, tokens), constant(0)
        indices = _panel_indices(task % strips, strips, stop - first <= FEW_ROWS, variant.gated)
        product, first_panel = product_for(team.isa, variant.format), expert * strips * STRIP
        Strip(team, variant, product, matrix, first_panel, indices, x, x_stride, out).run(first, stop)


def _panel_indices(strip: Value, strips: Value, is_few: Value, gated: bool) -> Pointer:
    """The panels of a strip. A gated strip has two from the first half of the matrix, then their partners.

    When streaming, the panels lie far apart and the next strip's follow them in memory. A thread then reads four long
    runs at once, which a core needs to fill its bus, and prefetching carries on from one task into the next.
    """
    indices, width = stack(strip.type, STRIP), STRIP // 2 if gated else STRIP
    for slot in range(STRIP):
        half, place = divmod(slot, width)
        indices[slot] = half * width * strips + select(is_few, strip + place * strips, strip * width + place)
    return indices


Pass = Literal["streaming", "decoding", "fetching", "cached"]  # "fetching" is cached, and asks for the next strip


@dataclass(frozen=True)
class Strip:
    team: Team
    variant: Variant
    product: Product
    matrix: Packed
    first_panel: Value
    indices: Pointer
    x: Pointer
    x_stride: Value
    out: Output

    def run(self, first: Value, stop: Value) -> None:
        tokens, product = stop - first, self.product
        # A matrix unit adds floats in its own order, so a token's result would depend on which kernel it met.
        if product.matrix_tile and product.element != i32:
            self.on_matrix_unit(first, stop)
            return
        fewest = 0
        for height in (1, 2, 4, FEW_ROWS):
            if height <= self.registers:
                most = FEW_ROWS if 2 * height > self.registers else height
                with when((tokens > fewest) & (tokens <= most)):
                    self.in_registers(first, stop, height, "streaming")
                fewest = most
        with when(tokens > FEW_ROWS):
            (self.on_matrix_unit if product.matrix_tile else self.many_in_registers)(first, stop)

    def many_in_registers(self, first: Value, stop: Value) -> None:
        height = self.product.tile.rows
        if self.product.widens:
            self.in_registers(first, first + min(FIRST_ROWS, height), min(FIRST_ROWS, height), "decoding")
            first += min(FIRST_ROWS, height)
        # Two tiles fetch the next strip. The others are a few percent faster for not having to.
        lead = minimum(first + 2 * height, stop)
        self.in_registers(first, lead, height, "fetching")
        self.in_registers(lead, stop, height, "cached")

    @property
    def registers(self) -> int:
        """The vectors of sums that fit."""
        return self.product.tile.rows * self.product.tile.vectors

    @property
    def steps(self) -> Value:
        return self.matrix.width // columns_per_step(self.variant.format)

    def row(self, token: Value) -> PreparedRow:
        return PreparedRow(self.x + token * self.x_stride)

    def stored(self, slot: Value | int, ahead: int = 0) -> Stored:
        index = self.first_panel + self.indices[slot] + ahead
        return Stored(self.product, Panel(self.team.isa, self.variant.format, self.matrix, index))

    def decoded(self, slot: Value | int) -> Decoded:
        panels = (self.product.matrix_tile or self.product.tile)[1]
        size = self.steps * ((self.product.words + self.product.term_count) * panels * LANES)
        return Decoded(
            self.product, self.team.scratch.view(i32) + size * (slot // panels) + slot % panels * LANES, panels
        )

    def operands(self, slot: Value | int, kind: Pass) -> Stored | Decoded:
        if kind in ("streaming", "decoding"):
            return replace(self.stored(slot), streams=True, copy=self.decoded(slot) if kind == "decoding" else None)
        return self.decoded(slot) if self.product.widens else self.stored(slot)

    def prefetch_next(self, turn: Value, step: Value) -> None:
        """Fetch half of the strip that follows this one."""
        for slot in (turn % 2 * 2, turn % 2 * 2 + 1):
            self.stored(slot, STRIP // 2 if self.variant.gated else STRIP).prefetch(step, ahead=False)

    def in_registers(self, first: Value, stop: Value, height: int, kind: Pass) -> None:
        """In tiles of `height` rows and as many panels as the registers hold."""
        width = max(panels for panels in (1, 2, STRIP) if panels * height <= self.registers)

        def tile(token: Value, slots: list[Value | int], sums: Grid) -> None:
            def fetch(step: Value) -> None:
                if kind != "streaming":  # one step's share of the next tile's rows, which lie side by side
                    share = height * self.product.words * 4
                    for offset in range(0, share, CACHE_LINE):
                        (self.row(token + height).start + step * share + offset).prefetch()
                if kind == "fetching":
                    self.prefetch_next(token // height + slots[0] // width, step)

            rows, panels = [self.row(token + at) for at in range(height)], [self.operands(slot, kind) for slot in slots]
            for at, line in enumerate(self.product.multiply(rows, panels, self.matrix.width, fetch)):
                for place, cell in enumerate(line):
                    (sums.row(at) + place * LANES).store(cell)

        self.tiles(first, stop, height, width, tile)

    def on_matrix_unit(self, first: Value, stop: Value) -> None:
        isa, product = self.team.isa, self.product
        assert product.matrix_tile
        if product.widens:
            panels = [self.operands(slot, "decoding") for slot in range(STRIP)]
            with loop(0, self.steps) as step:
                for panel in panels:
                    list(panel.vectors(step))

        def tile(token: Value, slots: list[Value | int], sums: Grid) -> None:
            x = Grid(self.row(token).values.view(i32), self.x_stride // 4)
            isa.multiply_matrices(
                x, [self.operands(slot, "cached").grid for slot in slots], self.steps * product.words, sums
            )

        with isa.matrix_unit():
            self.tiles(first, stop, *product.matrix_tile, tile)

    def tiles(
        self, first: Value, stop: Value, height: int, width: int, tile: Callable[[Value, list[Value | int], Grid], None]
    ) -> None:
        """Tokens `first` to `stop`. `tile` writes the sums of `height` tokens with the panels in `width` slots."""
        sums = stack(self.product.element, height * PAD)
        for slot in range(STRIP):
            (self.matrix.row_scales + (self.first_panel + self.indices[slot]) * LANES).prefetch()
        with loop(first, stop, height) as token:
            count = minimum(stop - token, height)
            with loop(token, token + count) as soon:
                for slot in range(STRIP // 2 if self.variant.gated else STRIP):
                    (self.out.data + soon * self.out.stride + self.indices[slot] * LANES).prefetch(writes=True)
            with loop(0, STRIP, width) as across:
                slots: list[Value | int] = [across + offset if width < STRIP else offset for offset in range(width)]
                tile(token, slots, Grid(sums + slots[0] * LANES, PAD))
            with loop(0, count) as done:
                self.finish(token + done, sums + done * PAD)

    def finish(self, token: Value, sums: Pointer) -> None:
        """From one token's sums to its outputs."""
        starts = [self.indices[slot] * LANES for slot in range(STRIP)]
        row_scales, bias = (terms + self.first_panel * LANES for terms in (self.matrix.row_scales, self.out.bias))
        results = [
            Variable(self.product.result((sums + slot * LANES).load(), self.row(token), (row_scales + start).load))
            for slot, start in enumerate(starts)
        ]
        with when(self.out.bias.is_set()):
            for result, start in zip(results, starts):
                result.value += (bias + start).load()
        for result in results if self.variant.is_scaled else ():
            result.value *= self.out.scale
            with when(self.out.cap > 0):
                result.value = capped(result.value, self.out.cap)
        if self.variant.gated:
            results, partners = results[: STRIP // 2], results[STRIP // 2 :]
        if self.variant.activation:
            for slot, result in enumerate(results):
                activated = ACTIVATIONS[self.variant.activation](result.value)
                result.value = activated * partners[slot].value if self.variant.gated else activated
        targets = [self.out.data + token * self.out.stride + start for start in starts]
        with when(self.out.accumulates.differs(0)):
            for result, target in zip(results, targets):
                result.value += target.load()
        is_inside = starts[len(results) - 1] + LANES <= self.out.width
        with when(is_inside):
            for result, target in zip(results, targets):
                target.store(result.value)
        with when(is_inside.equals(0)):
            spare = stack(f32, PAD)
            spare.store(concatenate([result.value for result in results]))
            with loop(0, len(results) * LANES) as cell:
                column = self.indices[cell // LANES] * LANES + cell % LANES
                with when(column < self.out.width):
                    self.out.data[token * self.out.stride + column] = spare[cell]
