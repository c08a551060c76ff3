"""`lowbit doctor`."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from lowbit import __version__, backends, formats
from lowbit.backends.cpu import isa
from lowbit.backends.cpu.jit.compiler import cache_folder
from lowbit.backends.cpu.pools import openmp
from lowbit.backends.operations import Linear
from lowbit.backends.reference import ReferenceBackend
from lowbit.formats import transform


def doctor(_: Namespace) -> int:
    """Exits with 1 if something that a present device needs is broken."""
    checks: list[tuple[str, Callable[[], str]]] = [
        ("versions", _versions),
        ("instruction sets", lambda: f"{', '.join(isa.supported())}; using {isa.choose().name}"),
        ("threads", _threads),
        ("devices", lambda: ", ".join(backends.present_devices())),
        *([("Triton", _triton)] if torch.cuda.is_available() or torch.xpu.is_available() else []),
        *((f"kernels on {name}", partial(_kernels, torch.device(name))) for name in backends.present_devices()),
        ("kernel cache", _cache),
    ]
    failures = 0
    for name, check in checks:
        try:
            print(f"ok    {name:<18} {check()}")
        except Exception as error:
            failures += 1
            print(f"FAIL  {name:<18} {error}")
    return int(failures > 0)


def _versions() -> str:
    packages = (f"{name} {version(name)}" for name in ("torch", "transformers", "llvmlite"))
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join([f"lowbit {__version__}", *packages, python])


def _threads() -> str:
    pool = "torch's OpenMP runtime" if openmp() else "Python threads, as torch's OpenMP runtime was not found"
    return f"{torch.get_num_threads()}, from {pool}"


def _cache() -> str:
    folder = cache_folder()
    return (
        str(folder) if os.access(folder, os.W_OK) else f"cannot write {folder}, so each load compiles; set LOWBIT_CACHE"
    )


def _triton() -> str:
    """It builds a small launcher for each kernel."""
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("not installed, so the GPU runs plain torch: pip install triton")
    compiler = next(filter(None, map(shutil.which, filter(None, (os.environ.get("CC"), "gcc", "clang")))), None)
    if compiler is None:
        raise RuntimeError("it needs a C compiler: install gcc, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError("it needs Python's headers: install python3-dev or python3-devel")
    return f"{importlib.import_module('triton').__version__}, with {compiler} and Python.h"


def _kernels(device: torch.device) -> str:
    backend, reference = backends.for_device(device), ReferenceBackend(device)
    weight, x = torch.randn(128, 256, device=device), torch.randn(3, 256, device=device)
    matrix = backend.quantize([weight], formats.resolve("sym_int4"), transform.random_signs(256, device))
    result, expected = backend.linear(x, Linear(matrix)), reference.linear(x, Linear(backend.unpack(matrix)))
    if not (result - expected).norm() < 0.01 * expected.norm():
        raise RuntimeError("a 4-bit matmul differs from the torch reference; please report this")
    return f"{backend.name}: a 4-bit matmul matches the reference"
