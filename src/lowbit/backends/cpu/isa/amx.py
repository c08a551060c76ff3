"""AMX: Intel's servers from Sapphire Rapids. Its eight registers each hold 16 rows of 16 words."""

import ctypes
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product

from lowbit.backends.cpu.isa.avx512_bf16 import Avx512Bf16
from lowbit.backends.cpu.isa.generic import Grid, Tile
from lowbit.backends.cpu.jit.language import LANES, Pointer, Value, call, constant, f32, i8, loop, stack, void, when

INPUTS, WEIGHTS = 4, 6  # two registers from each of these on; the first four hold sums
CONFIGURATION = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]  # the palette, bytes a row, and rows
AHEAD = 32  # words of the weights that are prefetched; prefetching the inputs gained nothing


def _request_tiles() -> int:
    """Linux's arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). Until it succeeds, AMX is an illegal instruction."""
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) if sys.platform == "linux" else -1


class Amx(Avx512Bf16):
    name = "amx"
    features = (*Avx512Bf16.features, "amx-tile", "amx-int8", "amx-bf16")
    matrix_tile = Tile(32, 2)
    prefers_one_stream = False

    def is_usable(self, host: Mapping[str, bool]) -> bool:
        return super().is_usable(host) and _request_tiles() == 0

    def instruction(
        self, name: str, *registers: int, at: Pointer | None = None, stride: Value | int | None = None
    ) -> None:
        memory = [] if at is None else [at] if stride is None else [at, constant(4) * stride]
        call(f"llvm.x86.{name}", void, *(constant(register, i8) for register in registers), *memory)

    @contextmanager
    def matrix_unit(self) -> Iterator[None]:
        configuration = stack(i8, len(CONFIGURATION))
        configuration.store(constant(CONFIGURATION, i8))
        self.instruction("ldtilecfg", at=configuration)
        yield
        self.instruction("tilerelease")

    def multiply_matrices(self, x: Grid, weights: Sequence[Grid], words: Value, sums: Grid, adds: Value) -> None:
        cells, dot = list(product(range(2), repeat=2)), "tdpbf16ps" if sums.start.element == f32 else "tdpbsud"
        places = [sums.row(half * LANES) + panel * LANES for half, panel in cells]
        for register, place in enumerate(places):
            self.instruction("tilezero", register)
            with when(adds):
                self.instruction("tileloadd64", register, at=place, stride=sums.stride)
        with loop(0, words, LANES) as word:
            for register, (half, panel) in enumerate(cells):
                if not panel:
                    self.instruction("tileloadd64", INPUTS + half, at=x.row(half * LANES) + word, stride=x.stride)
                grid = weights[panel]
                if not half:
                    self.instruction("tileloadd64", WEIGHTS + panel, at=grid.row(word), stride=grid.stride)
                self.instruction(dot, register, INPUTS + half, WEIGHTS + panel)
                upcoming = (grid.upcoming or grid.row(AHEAD)) + word * grid.stride
                for row in range(half * 8, half * 8 + 8):
                    (upcoming + grid.stride * row).prefetch()
        for register, place in enumerate(places):
            self.instruction("tilestored64", register, at=place, stride=sums.stride)
