"""Take a model back from accelerate, whose hooks fetch offloaded weights and carry inputs between devices."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import backends
from lowbit.hf.mapped import Found, Mapped, for_loading, tensors_in
from lowbit.hf.packed import set_member


def take_back(model: nn.Module) -> list[torch.device] | None:
    """Remove the hooks, and let offloaded weights be read from where they lie.

    Gives the accelerators that the model ran on, or None if it had no hooks.
    """
    hooked = [module for module in model.modules() if "_hf_hook" in vars(module)]
    if not hooked:
        return None
    from accelerate.hooks import remove_hook_from_module

    hooks = [(m, hook) for m in hooked for hook in getattr(m._hf_hook, "hooks", [m._hf_hook])]
    absent = {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.is_meta}
    for module in hooked:
        remove_hook_from_module(module)
        if vars(module).get("forward") == type(module).forward.__get__(module):
            del module.forward
    vars(model).pop("hf_device_map", None)

    contents = cache(tensors_in)
    for module, hook in hooks:
        for name, old in [*module.named_parameters(), *module.named_buffers()] if getattr(hook, "offload", 0) else ():
            if old.is_meta and (hook.place_submodules or "." not in name):
                value = _fetch(hook.weights_map, name, contents).to(old.dtype)
                set_member(module, name, nn.Parameter(value, False) if isinstance(old, nn.Parameter) else value)
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if absent & {target, source}:
            set_member(model, target, model.get_parameter(source))
    named = {getattr(hook, "execution_device", None) for _, hook in hooks} - {None}
    used = set(map(backends.present_device, named))  # type: ignore[arg-type]
    return sorted((device for device in used if device.type != "cpu"), key=str)


def _fetch(weights: Any, name: str, contents: Callable[[Path], Found]) -> Tensor:
    """`weights[name]` would read it, and all offloaded weights together do not fit in memory."""
    loader, key = getattr(weights, "dataset", None), getattr(weights, "prefix", "") + name
    entry = getattr(loader, "index", {}).get(key)
    if entry is None:
        return weights[name]
    if "safetensors_file" in entry:
        return for_loading(contents(Path(entry["safetensors_file"]))[entry.get("weight_name", key)])
    path = Path(loader.save_folder, f"{key}.dat")  # type: ignore[union-attr]
    return for_loading(Mapped.contiguous(path, 0, tuple(entry["shape"]), getattr(torch, entry["dtype"])))
