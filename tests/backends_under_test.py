"""The backends that this machine can run, as pytest parameters."""

from functools import cache

import torch

from lowbit.backends.cpu import CpuBackend, isa
from lowbit.backends.reference import ReferenceBackend

NAMES = list(isa.supported())


@cache
def backend_named(name):
    return CpuBackend(isa.ISAS[name])


def reference_for(backend):
    return ReferenceBackend(backend.device)
