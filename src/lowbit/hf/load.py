"""Load a float checkpoint straight into low-bit weights."""

import os
import types
from typing import Any

import torch
import transformers
from torch import nn

from lowbit import backends
from lowbit.hf.convert import Options, convert, parse_dtype, refuse_quantized

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load(auto_class: Any, name: str | os.PathLike, options: Options, *args: Any, **kwargs: Any) -> Any:
    """`kwargs` are those of transformers' `from_pretrained`."""
    device = _one_device(kwargs.get("device_map"))
    dtype = parse_dtype(kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None))
    kwargs.pop("torch_dtype", None)
    if kwargs.get("quantization_config") is not None:
        raise ValueError("lowbit does the quantizing: pass load_in_low_bit in place of quantization_config.")
    refuse_quantized(kwargs.get("config") or _stated_config(name, kwargs))
    if device is None:  # transformers spreads the float model, and it is converted where it lies
        loaded = auto_class.from_pretrained(name, *args, dtype=dtype or "auto", **kwargs)
        convert(_model_in(loaded), options)
        return loaded

    # In their own type and on the CPU, the weights are only mapped from the file, and cost no memory until read.
    kwargs.pop("device_map", None)
    with torch.inference_mode(False):
        loaded = auto_class.from_pretrained(name, *args, dtype="auto", **kwargs)
    model = _model_in(loaded)
    if dtype is None and device.type == "cpu":
        dtype = torch.float32  # 16-bit activations are slower than these on most CPUs
    convert(model, options, dtype if isinstance(dtype, torch.dtype) else None, device)
    return loaded


def _model_in(loaded: Any) -> nn.Module:
    return loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info


def _stated_config(name: str | os.PathLike, kwargs: dict[str, Any]) -> Any:
    """The checkpoint's config as plain data, before any large download."""
    hub = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
    try:
        return types.SimpleNamespace(**transformers.PreTrainedConfig.get_config_dict(name, **hub)[0])
    except OSError as error:
        raise OSError(
            f"Cannot load the model {str(name)!r}. Give a folder that holds config.json, or a name on huggingface.co such "
            f"as HuggingFaceTB/SmolLM2-135M-Instruct; a private or gated one needs `hf auth login`. The cause: {error}"
        ) from error


def _one_device(device_map: Any) -> torch.device | None:
    """The device that takes the whole model, or None if the map spreads it."""
    if isinstance(device_map, dict):
        places = set(device_map.values())
        return backends.present_device(*places) if len(places) == 1 else None
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        present = backends.present_devices()
        return backends.present_device(present[-1]) if len(present) <= 2 else None
    return backends.present_device("cpu" if device_map is None else device_map)
