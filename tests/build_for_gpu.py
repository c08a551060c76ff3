"""Compile a small decoder's kernels for the given compute capability, and print their names."""

import sys
from types import SimpleNamespace

import torch
import triton
from test_engine import SHAPES, engine_for
from triton.backends.compiler import GPUTarget

from lowbit.backends.gpu import GpuBackend
from lowbit.backends.gpu.target import Target

capability = int(sys.argv[1])
driver = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    get_current_target=lambda: GPUTarget("cuda", capability, 32),
)
triton.runtime.driver.set_active(driver)
triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: print(fn.name.rpartition(".")[2])
backend = GpuBackend(torch.device("cpu"), Target.nvidia("absent", capability // 10, processors=2))
engine_for(backend, **SHAPES["odd"], name="sym_int4")._logits.compile()
