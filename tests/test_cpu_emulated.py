"""Kernels for other CPUs, under qemu-user. An instruction that the emulated CPU lacks ends the program."""

import subprocess

import pytest
import torch
from backends_under_test import reference_for
from emulation import ARM, X86, Emulator
from matrices import quantized
from test_engine import SHAPES, WIDTH, engine_for, pieces
from test_matmul_kernels import check_matmul
from tiny import error

from lowbit import formats

CPUS = {
    "neon": (ARM, "neoverse-n1"),
    "neon_i8mm": (ARM, "max"),
    "avx2": (X86, "Haswell"),
    "generic": (X86, "Conroe"),
}


@pytest.fixture
def emulated(tmp_path, monkeypatch):
    def start(name, machine, cpu):
        if not machine.is_installed():
            pytest.skip("needs the packages that .ci/run installs")
        emulator = Emulator(machine, cpu, name, tmp_path)
        emulator.take_over(monkeypatch)
        return emulator.backend

    return start


@pytest.mark.parametrize("name", CPUS)
def test_matmuls(emulated, name):
    backend = emulated(name, *CPUS[name])
    others = {"neon": ("nf3", "fp6", "fp16", "int4_g32_f16"), "avx2": ("nf4", "bf16", "fp16", "int4_g32_f16")}
    for format in ("sym_int4", "sym_int8", *others.get(name, ())):
        check_matmul(backend, formats.named(format), 130, 70, [1, 7, 21])


def test_a_matrix_unit_takes_long_rows_in_passes(emulated):
    check_matmul(emulated("neon_i8mm", *CPUS["neon_i8mm"]), formats.resolve("sym_int4"), 4304, 260, [67])


@pytest.mark.parametrize("name", ["neon", "avx2", "generic"])
def test_a_whole_step(emulated, name):
    backend, x = emulated(name, *CPUS[name]), torch.randn(70, WIDTH)
    results = (pieces(engine_for(b, **SHAPES["experts"]), x, [60, 9, 1]) for b in (backend, reference_for(backend)))
    assert error(*results) < 4e-3


def test_a_newer_instruction_would_be_noticed(emulated):
    with pytest.raises(subprocess.CalledProcessError, match="SIGILL"):
        quantized(emulated("avx2", X86, "Conroe"), formats.resolve("sym_int8"), torch.randn(16, 64))
