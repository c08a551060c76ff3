"""The matmul, for any number of rows, with bias, activation, gate and residual fused into its output.

A task is a strip of 4 panels against a run of input rows. A few rows stream the packed weights straight from memory.
Many rows first widen a strip of 4-bit codes to bytes in scratch, and then reuse it from the cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

from lowbit.backends.cpu.jit.arithmetic import ACTIVATIONS, ceil_div, clamp, maximum, minimum
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import (
    CACHE_LINE,
    LANES,
    Bytes,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    Words,
    i8,
    i32,
    loop,
    select,
    stack,
    when,
)
from lowbit.backends.cpu.kernels.inputs import PreparedRow
from lowbit.backends.cpu.kernels.panels import STEP_WORDS, Panel
from lowbit.backends.cpu.kernels.products import Operands, Product, product_for
from lowbit.backends.operations import Activation
from lowbit.formats import PAD, Format

STRIP = PAD // LANES  # panels
PREFETCH_BYTES = 2048  # in front of each stream; the best of 0 to 4096 on Zen 5 and on Sapphire Rapids
FEW_ROWS = 8  # the most that stream
ROWS_PER_TASK = 264  # these meet every strip before the next rows start, and so stay in the cache
MAX_TILE_ROWS = 6  # tiles read, and ignore, up to this many rows past the input's end


class Variant(NamedTuple):
    format: Format
    activation: Activation | None
    gated: bool


def scratch_bytes(format: Format, columns: int) -> int:
    return PAD * columns if format.has_group_scales else 0


@Kernel
def matmul(
    team: Team,
    variant: Variant,
    *,
    count: Ints,
    x: Bytes,
    x_stride: Int,
    codes: Words,
    group_scales: Bytes,
    row_scales: Floats,
    bias: Floats,
    rows: Int,
    columns: Int,
    out: Floats,
    out_stride: Int,
    accumulate: Int,
) -> None:
    tokens, strips = count[0], rows // PAD
    is_few = tokens <= FEW_ROWS
    runs = ceil_div(tokens, ROWS_PER_TASK)
    run_rows = ceil_div(tokens, maximum(runs, 1) * team.isa.tile.rows) * team.isa.tile.rows
    product = product_for(team.isa, variant.format, columns)
    # Taking a task stalls the streams, so a few tokens take several strips at a time.
    pieces, together = strips * runs, select(is_few, clamp(strips // (16 * team.size), 1, 4), 1)
    with (
        team.tasks(ceil_div(pieces, together)) as taken,
        loop(taken * together, minimum((taken + 1) * together, pieces)) as task,
    ):
        index, first = task % strips, task // strips * run_rows
        strip = Strip(
            team, variant, product, _panel_indices(index, strips, is_few, variant.gated),
            x, x_stride, codes, group_scales, row_scales, bias, out, out_stride, accumulate,
        )  # fmt: skip
        for height in (1, 2):
            with when(tokens.equals(height)):
                strip.multiply(first, tokens, height, streams=True)
        with when((tokens > 2) & is_few):
            strip.multiply(first, tokens, min(4, team.isa.tile.rows), streams=True)
        with when(tokens > FEW_ROWS):
            if variant.format.has_group_scales:
                strip.widen()
            stop, height = minimum(first + run_rows, tokens), team.isa.tile.rows
            # The first two tiles fetch the next strip. The others are a few percent faster for not having to.
            lead = minimum(first + 2 * height, stop)
            strip.multiply(first, lead, height, streams=False, fetches_next=True)
            strip.multiply(lead, stop, height, streams=False)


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


@dataclass(frozen=True)
class Strip:
    team: Team
    variant: Variant
    product: Product
    indices: Pointer
    x: Pointer
    x_stride: Value
    codes: Pointer
    group_scales: Pointer
    row_scales: Pointer
    bias: Pointer
    out: Pointer
    out_stride: Value
    accumulate: Value

    def panel(self, slot: Value | int) -> Panel:
        return Panel.at(self.variant.format, self.codes, self.group_scales, self.product.columns, self.indices[slot])

    def row(self, token: Value) -> PreparedRow:
        return PreparedRow(self.x + token * self.x_stride)

    def streamed(self, panel: Panel, step: Value) -> Operands:
        for word in range(STEP_WORDS):
            (panel.word(step, word).view(i8) + PREFETCH_BYTES).prefetch()
        if panel.format.has_group_scales:
            (panel.scales(step) + 4 * CACHE_LINE).prefetch()
        return self.product.decode(panel, step)

    def widened(self, slot: Value | int, step: Value, word: int) -> Pointer:
        """Scratch holds the decoded strip as [tile across, step, word, panel in the tile] vectors."""
        width, words = self.team.isa.tile.vectors, self.product.input_words
        tile = self.team.scratch.view(i32) + (self.product.steps * (slot // width) + step) * (words * width * LANES)
        return tile + (word * width + slot % width) * LANES

    def widen(self) -> None:
        panels = [self.panel(slot) for slot in range(STRIP)]
        with loop(0, self.product.steps) as step:
            for slot, panel in enumerate(panels):
                for word, weights in self.streamed(panel, step):
                    self.widened(slot, step, word).store(weights)

    def prefetch_next(self, turn: Value, step: Value) -> None:
        """Fetch half of the strip that follows this one."""
        distance = STRIP // 2 if self.variant.gated else STRIP
        for slot in (turn % 2 * 2, turn % 2 * 2 + 1):
            panel = Panel.at(
                self.variant.format, self.codes, self.group_scales, self.product.columns, self.indices[slot] + distance
            )
            for word in range(STEP_WORDS):
                panel.word(step, word).prefetch(level=2)

    def prefetch_inputs(self, token: Value, height: int, step: Value) -> None:
        """Fetch one step's share of the next tile's rows, which lie side by side."""
        share = height * self.product.input_words * 4
        for offset in range(0, share, CACHE_LINE):
            (self.row(token).start + step * share + offset).prefetch()

    def multiply(self, first: Value, stop: Value, height: int, streams: bool, fetches_next: bool = False) -> None:
        """Tokens `first` to `stop`, in tiles of `height` rows and as many panels as the registers hold."""
        tile, product = self.team.isa.tile, self.product
        fitting = tile.rows * tile.vectors // height
        width = max(panels for panels in (1, 2, STRIP) if panels <= fitting)
        sums = stack(product.element, height * PAD)
        for place in range(STRIP):
            (self.row_scales + self.indices[place] * LANES).prefetch()
        with loop(first, stop, height) as token:
            rows = [self.row(token + offset) for offset in range(height)]
            with loop(token, token + height) as soon:
                for place in range(STRIP // 2 if self.variant.gated else STRIP):
                    (self.out + soon * self.out_stride + self.indices[place] * LANES).prefetch(writes=True)
            with loop(0, STRIP // width) as across:
                slots = [across * width + offset if width < STRIP else offset for offset in range(width)]
                panels = [self.panel(slot) for slot in slots]

                def operands(index: int, step: Value) -> Operands:
                    if not streams and index == 0:
                        self.prefetch_inputs(token + height, height, step)
                    if fetches_next and index == 0:
                        self.prefetch_next(token // height + across, step)
                    if streams or not self.variant.format.has_group_scales:
                        return (self.streamed if streams else product.decode)(panels[index], step)
                    return (
                        (word, self.widened(slots[index], step, word).load()) for word in range(product.input_words)
                    )

                for offset, line in enumerate(product.multiply(rows, panels, operands)):
                    for slot, cell in zip(slots, line):
                        (sums + offset * PAD + slot * LANES).store(cell)
            with loop(0, minimum(stop - token, height)) as done:
                self.finish(token + done, sums + done * PAD)

    def finish(self, token: Value, sums: Pointer) -> None:
        """From one token's sums to its outputs."""
        starts = [self.indices[slot] * LANES for slot in range(STRIP)]
        results = [
            Variable(self.product.result((sums + slot * LANES).load(), self.row(token), (self.row_scales + start).load))
            for slot, start in enumerate(starts)
        ]
        with when(self.bias.is_set()):
            for result, start in zip(results, starts):
                result.value += (self.bias + start).load()
        if self.variant.gated:
            results, partners = results[: STRIP // 2], results[STRIP // 2 :]
        if self.variant.activation:
            for slot, result in enumerate(results):
                activated = ACTIVATIONS[self.variant.activation](result.value)
                result.value = activated * partners[slot].value if self.variant.gated else activated
        targets = [self.out + token * self.out_stride + start for start in starts]
        with when(self.accumulate.differs(0)):
            for result, target in zip(results, targets):
                result.value += target.load()
        for result, target in zip(results, targets):
            target.store(result.value)
