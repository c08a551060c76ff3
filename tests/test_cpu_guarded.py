"""Random shapes, with every buffer against a page that may not be touched. A stray access ends the test's process."""

import ctypes
import math
import mmap
import os
import random
import signal
import subprocess
import sys

import pytest
import torch
from backends_under_test import backend_named, reference_for
from matrices import quantized
from test_engine import AMX, SHAPES, WIDTH, engine_for, pieces
from test_matmul_kernels import tolerance
from tiny import error

from lowbit import formats
from lowbit.backends.cpu import CpuBackend, calls, isa, team
from lowbit.backends.cpu.memory import Arena
from lowbit.backends.operations import Linear

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")


def guarded(shape, dtype, at_end=True):
    count, page = math.prod(shape), mmap.PAGESIZE
    size = formats.padded(count * dtype.itemsize, page)
    region = mmap.mmap(-1, size + 2 * page)
    start = torch.frombuffer(region, dtype=torch.uint8).data_ptr()
    for guard in (start, start + page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    offset = page + at_end * (size - count * dtype.itemsize)
    return torch.frombuffer(region, dtype=dtype, count=count, offset=offset).view(shape)


@pytest.fixture(params=[True, False], ids=["end", "start"])
def backend(request, monkeypatch):
    monkeypatch.setattr(Arena, "zeros", lambda _, shape, dtype: guarded(shape, dtype, request.param))
    monkeypatch.setattr(team, "_scratch", torch.empty(0))
    return CpuBackend(isa.choose())


@pytest.mark.parametrize("name", ["sym_int4", "nf3", "asym_int5", "sym_int8", "bf16", "int4_g64_f32_offset_reordered"])
def test_matmuls_stay_within_their_buffers(backend, name):
    chance, format = random.Random(name), formats.named(name)
    for _ in range(20):
        rows, columns, tokens = (
            chance.randint(1, 200),
            chance.randint(1, 700),
            chance.choice([1, 2, 3, 8, 9, 13, 33, 259]),
        )
        matrix, count = quantized(backend, format, torch.randn(rows, columns)), ctypes.c_int64(tokens)
        x, out = (
            calls.Rows(Arena().zeros((tokens, width), torch.float32), ctypes.addressof(count))
            for width in (matrix.width, rows)
        )
        x.data[:, :columns].normal_()
        prepared = Arena().zeros(calls.prepared_shape(backend.isa, matrix, tokens), torch.uint8)
        team._scratch = torch.empty(0)
        team.Plan(calls.linear(backend.isa, x, Linear(matrix), None, prepared, out, False)).run()
        expected = reference_for(backend).linear(x.data, Linear(backend.unpack(matrix)), rows)
        assert error(out.data, expected) < 3 * tolerance(backend, format)


@pytest.mark.parametrize("shape", ["odd", "experts", "8-bit cache"])
def test_full_steps_stay_within_their_buffers(backend, shape):
    engine, x = engine_for(backend, **SHAPES[shape]), torch.randn(640, WIDTH)
    assert torch.equal(pieces(engine, x, [512, 127, 1]), pieces(engine, x, [3, 512, 125]))


@pytest.mark.parametrize("name", AMX)
def test_attention_on_a_matrix_unit_stays_within_its_buffers(backend, name):
    engine, x = engine_for(CpuBackend(backend_named(name).isa), **SHAPES["odd"], name="bf16"), torch.randn(515, WIDTH)
    assert torch.equal(pieces(engine, x, [512, 2, 1]), pieces(engine, x, [3, 512]))


def test_the_guard_is_real():
    code = "from test_cpu_guarded import *; ctypes.string_at(guarded((5,), torch.uint8).data_ptr(), 6)"
    assert subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__)).returncode == -signal.SIGSEGV
