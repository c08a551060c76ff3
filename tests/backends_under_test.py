"""The backends that this machine can run. Without a card, the GPU's kernels run in Triton's interpreter."""

import importlib.util
from functools import cache

import torch
from emulated_amx import EmulatedAmx

from lowbit.backends.cpu import CpuBackend, isa
from lowbit.backends.reference import ReferenceBackend

HAS_CARD = torch.cuda.is_available()
GPU_NAMES = (["gpu"] * HAS_CARD + ["gpu_portable"]) if importlib.util.find_spec("triton") else []
EMULATED = ["emulated_amx"] if isa.supported()[0] == "avx512_bf16" else []
NAMES = [*isa.supported(), *EMULATED, *GPU_NAMES]


@cache
def backend_named(name):
    if name in isa.ISAS:
        return CpuBackend(isa.ISAS[name])
    if name in EMULATED:
        return CpuBackend(EmulatedAmx())
    from lowbit.backends.gpu import GpuBackend
    from lowbit.backends.gpu.target import Target

    portable = Target("portable form", processors=4, is_interpreted=not HAS_CARD)
    return GpuBackend(torch.device("cuda:0" if HAS_CARD else "cpu"), portable if name == "gpu_portable" else None)


def reference_for(backend):
    return ReferenceBackend(backend.device)
