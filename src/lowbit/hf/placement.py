"""Which device each module of a model goes to."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowbit import backends
from lowbit.hf.packed import dotted

AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
USABLE = 0.85  # of a device's free memory; the rest is for the cache and activations

Placement = dict[str, torch.device]  # by module path; the longest that matches wins


def stated(device_map: Any) -> Placement | None:
    """A caller's `device_map`, checked. None if it is left to us."""
    if isinstance(device_map, dict):
        return {path: backends.present_device(device) for path, device in device_map.items()}
    return (
        None if device_map in AUTOMATIC else {"": backends.present_device("cpu" if device_map is None else device_map)}
    )


def automatic(
    model: nn.Module, bits: int | None, max_memory: dict | None, among: list[torch.device] | None = None
) -> Placement:
    """Fill the accelerators in turn, and then the CPU. One device that holds it all keeps the fast path."""
    devices = list(map(torch.device, backends.present_devices()[1:] if among is None else among))
    # Float weights that are on a device already make way as they are converted.
    room = [
        _room(device, max_memory) + sum(x.nbytes for x in model.parameters() if x.device == device)
        for device in devices
    ]
    placement = {}
    for path, tensors in _pieces(model, "", set(getattr(model, "_no_split_modules", None) or ())):
        # An eighth more than the codes covers the scales, and the head's and embedding's extra bits.
        size = sum(x.nbytes if bits is None or x.ndim < 2 else x.numel() * bits * 9 // 64 for x in tensors)
        while devices and size > room[0]:
            del devices[0], room[0]
        if devices:
            room[0] -= size
        placement[path] = devices[0] if devices else torch.device("cpu")
    return placement


def _room(device: torch.device, max_memory: dict | None) -> float:
    if max_memory is not None:
        from accelerate.utils import convert_file_size_to_int  # as for any `max_memory` in transformers

        return convert_file_size_to_int(max_memory.get(device.index, 0))
    measure = getattr(torch.get_device_module(device), "mem_get_info", None)
    return USABLE * measure(device)[0] if measure else torch.inf


def _pieces(module: nn.Module, path: str, whole: set[str]) -> list[tuple[str, list[nn.Parameter]]]:
    """The largest modules that may not be split, in order."""
    if type(module).__name__ in whole or module._parameters or not module._modules:
        return [(path, list(module.parameters()))]
    return [piece for name, child in module.named_children() for piece in _pieces(child, dotted(path, name), whole)]


def device_of(placement: Placement, path: str) -> torch.device:
    while path and path not in placement:
        path = path.rpartition(".")[0]
    return placement.get(path) or next(iter(placement.values()))


def connect(model: nn.Module, placement: Placement) -> None:
    """Have inputs follow the modules of a model that is spread over several devices."""
    if len(set(placement.values())) > 1:
        for path, module in model.named_modules():
            if not module._modules or not any(other.startswith(dotted(path, "")) for other in placement):
                module.register_forward_pre_hook(partial(_bring, device_of(placement, path)), with_kwargs=True)


def _bring(device: torch.device, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    return tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
