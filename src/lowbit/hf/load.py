"""Load a float checkpoint straight into low-bit weights."""

import os
import types
from typing import Any

import torch
import transformers

from lowbit import formats
from lowbit.hf import placement
from lowbit.hf.convert import Options, convert, parse_dtype, refuse_quantized

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load(auto_class: Any, name: str | os.PathLike, options: Options, *args: Any, **kwargs: Any) -> Any:
    """`kwargs` are those of transformers' `from_pretrained`."""
    places, max_memory = placement.stated(kwargs.pop("device_map", None)), kwargs.pop("max_memory", None)
    dtype = parse_dtype(kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None))
    kwargs.pop("torch_dtype", None)
    if kwargs.get("quantization_config") is not None:
        raise ValueError("lowbit does the quantizing: pass load_in_low_bit in place of quantization_config.")
    refuse_quantized(kwargs.get("config") or _stated_config(name, kwargs))
    # In their own type and on the CPU, the weights are only mapped from the file, and cost no memory until read.
    with torch.inference_mode(False):
        loaded = auto_class.from_pretrained(name, *args, dtype="auto", **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
    places = places or placement.automatic(
        model, formats.resolve(options.low_bit).bits if options.low_bit else None, max_memory
    )
    if dtype is None and all(device.type == "cpu" for device in places.values()):
        dtype = torch.float32  # 16-bit activations are slower than these on most CPUs
    convert(model, options, dtype if isinstance(dtype, torch.dtype) else None, places)
    return loaded


def _stated_config(name: str | os.PathLike, kwargs: dict[str, Any]) -> Any:
    """The checkpoint's config as plain data, before any large download."""
    hub = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
    try:
        return types.SimpleNamespace(**transformers.PreTrainedConfig.get_config_dict(name, **hub)[0])
    except OSError as error:
        raise OSError(
            f"Cannot load the model {str(name)!r}. Give a folder that holds config.json, or a name on huggingface.co; "
            f"a private or gated one needs `hf auth login`. The cause: {error}"
        ) from error
