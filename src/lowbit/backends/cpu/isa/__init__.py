"""Instruction sets. Each is one file that supplies dot products and tile shapes."""

import os
from functools import cache

import llvmlite.binding as llvm

from lowbit.backends.cpu.isa.amx import Amx
from lowbit.backends.cpu.isa.avx2 import Avx2
from lowbit.backends.cpu.isa.avx512_bf16 import Avx512Bf16
from lowbit.backends.cpu.isa.avx512_vnni import Avx512Vnni
from lowbit.backends.cpu.isa.avx_vnni import AvxVnni
from lowbit.backends.cpu.isa.generic import Isa
from lowbit.backends.cpu.isa.neon import Neon
from lowbit.backends.cpu.isa.neon_i8mm import NeonI8mm

__all__ = ["ISAS", "Isa", "choose", "supported"]

# The fastest first
ISAS = {isa.name: isa for isa in (Amx(), Avx512Bf16(), Avx512Vnni(), AvxVnni(), Avx2(), NeonI8mm(), Neon(), Isa())}


@cache
def supported() -> tuple[str, ...]:
    try:
        host = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on some systems
        host = {}
    return tuple(name for name, isa in ISAS.items() if isa.is_usable(host))


def choose() -> Isa:
    """The fastest that this CPU has, or the one that LOWBIT_ISA names."""
    name = os.environ.get("LOWBIT_ISA") or supported()[0]
    if name not in supported():
        problem = "this CPU lacks it, or its system denies it" if name in ISAS else "lowbit has no kernels of that name"
        raise ValueError(f"LOWBIT_ISA is {name!r}, but {problem}. Unset it, or use one of: {', '.join(supported())}.")
    return ISAS[name]
