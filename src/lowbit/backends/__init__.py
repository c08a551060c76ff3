"""One backend per kind of device, each with the same few operations."""

import importlib.util
from functools import cache

import torch

from lowbit.backends.base import Backend
from lowbit.backends.cpu import CpuBackend, isa
from lowbit.backends.reference import ReferenceBackend

__all__ = ["Backend", "for_device", "present_device"]

_cpu = cache(CpuBackend)


def for_device(device: torch.device) -> Backend:
    if device.type == "cpu":
        return _cpu(isa.choose())
    return _accelerated(device)


@cache
def _accelerated(device: torch.device) -> Backend:
    if device.type not in ("cuda", "xpu"):
        return ReferenceBackend(device, f"lowbit has no kernels for {device.type}")
    if importlib.util.find_spec("triton") is None:
        return ReferenceBackend(device, "Triton is not installed")
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return ReferenceBackend(device, "Triton needs compute capability 8.0")
    from lowbit.backends.gpu import GpuBackend

    return GpuBackend(device)


def present_devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    return ["cpu", *(f"{accelerator.type}:{index}" for index in range(count) if accelerator)]


def present_device(name: str | int | torch.device) -> torch.device:
    """The device of that name, with its index filled in."""
    present = present_devices()
    text = present[-1].split(":")[0] + f":{name}" if isinstance(name, int) else str(name)
    if text in ("cpu", "cpu:0") and not isinstance(name, int):
        return torch.device("cpu")
    if f"{text}:0" in present:
        return torch.device(text, torch.accelerator.current_device_index())
    if text not in present:
        raise ValueError(f"There is no device {name!r} here. Those present are: {', '.join(present)}.")
    return torch.device(text)
