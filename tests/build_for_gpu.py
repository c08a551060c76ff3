"""Compile a small decoder's kernels for the given compute capability, shape and format, and print their names."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from test_engine import SHAPES, engine_for
from triton.backends.compiler import GPUTarget

from lowbit.backends.gpu import GpuBackend, program
from lowbit.backends.gpu.target import Target
from lowbit.engine import Engine

capability = int(sys.argv[1])
driver = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    get_current_target=lambda: GPUTarget("cuda", capability, 32),
)
triton.runtime.driver.set_active(driver)
program.SIZES = (1, 16, 128)
backend = GpuBackend(torch.device("cpu"), Target.nvidia("absent", capability // 10, processors=2))
whole = engine_for(backend, **SHAPES[sys.argv[2]], name=sys.argv[3]).decoder
decoder = replace(whole, layers=whole.layers[:1])
for kernel in Engine(decoder, backend)._logits.compile(decoder.logits_step):
    print(kernel.name)
