"""Load a float checkpoint straight into low-bit weights, or open one of ours."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights
from transformers.utils import cached_file

from lowbit import formats
from lowbit.hf import placement
from lowbit.hf.checkpoint import manifest as manifests
from lowbit.hf.checkpoint.manifest import Manifest
from lowbit.hf.checkpoint.restore import restore
from lowbit.hf.convert import Options, convert, keep_embedding_on_cpu, parse_dtype, refuse_quantized, settle_floats
from lowbit.hf.model import Conversion, adopt
from lowbit.hf.placement import Placement

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load(auto_class: Any, name: str | os.PathLike, options: Options, *args: Any, **kwargs: Any) -> Any:
    """`kwargs` are those of transformers' `from_pretrained`."""
    stated, max_memory = placement.stated(kwargs.pop("device_map", None)), kwargs.pop("max_memory", None)
    asked = parse_dtype(next(filter(None, [kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None)]), None))
    if kwargs.get("quantization_config") is not None:
        raise ValueError("lowbit does the quantizing: pass load_in_low_bit in place of quantization_config.")
    if kwargs.get("state_dict") is not None:  # loading gives up the memory of the weights that it reads
        raise ValueError("Load a state_dict into a float model, and then call lowbit.optimize_model.")

    def settle(model: nn.Module, low_bit: str | None) -> tuple[torch.dtype | None, Placement]:
        places = stated or placement.automatic(model, formats.resolve(low_bit).bits if low_bit else None, max_memory)
        if asked is None and all(device.type == "cpu" for device in places.values()):
            return torch.float32, places  # 16-bit activations are slower than these on most CPUs
        return asked if isinstance(asked, torch.dtype) else None, places

    settings = kwargs.get("config") or _stated_config(name, kwargs)
    with torch.inference_mode(False):
        if _is_ours(settings):
            manifest, locate = _open(name, kwargs)
            if options.low_bit not in (None, manifest.low_bit) or options.skipped:
                raise ValueError(
                    f"{name} is saved as {manifest.low_bit}. To convert it otherwise, load the float model."
                )
            model = _skeleton(auto_class, name, kwargs)
            dtype, places = settle(model, manifest.low_bit)
            return _fill(model, manifest, locate, options, dtype or model.dtype, places)
        refuse_quantized(settings)
        # In their own type and on the CPU, the weights are only mapped from the file, and cost no memory until read.
        loaded = auto_class.from_pretrained(name, *args, dtype="auto", **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
    convert(model, options, *settle(model, options.low_bit))
    return loaded


def load_into(model: nn.Module, folder: str | os.PathLike) -> None:
    """Fill a float model of the right shape, on the CPU."""
    with torch.inference_mode(False):
        dtype = next((x.dtype for x in model.parameters() if x.is_floating_point()), torch.float32)
        _fill(model, *_open(folder, {}), Options(None), dtype, {"": torch.device("cpu")})


def is_low_bit(name: str | os.PathLike, **kwargs: Any) -> bool:
    """Whether it is one of our checkpoints, rather than a float one. Any other kind is refused."""
    settings = _stated_config(name, kwargs)
    if not _is_ours(settings):
        refuse_quantized(settings)
    return _is_ours(settings)


def _is_ours(config: Any) -> bool:
    return getattr(config, "quantization_config", None) == {"quant_method": manifests.QUANT_METHOD}


def _hub(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}


def _stated_config(name: str | os.PathLike, kwargs: dict[str, Any]) -> Any:
    """The checkpoint's config as plain data, before any large download."""
    try:
        return SimpleNamespace(**transformers.PreTrainedConfig.get_config_dict(name, **_hub(kwargs))[0])
    except OSError as error:
        raise OSError(
            f"Cannot load the model {str(name)!r}. Give a folder that holds config.json, or a name on huggingface.co; "
            f"a private or gated one needs `hf auth login`. The cause: {error}"
        ) from error


def _open(name: str | os.PathLike, kwargs: dict[str, Any]) -> tuple[Manifest, Callable[[str], Path]]:
    hub = _hub(kwargs)

    def locate(file: str) -> Path:
        return Path(cached_file(name, file, **hub))

    return Manifest.read(locate(manifests.NAME)), locate


def _skeleton(auto_class: Any, name: str | os.PathLike, kwargs: dict[str, Any]) -> Any:
    """The model without its weights, whose memory is never touched. Unlike on the meta device, its buffers are real."""
    hub, trust = _hub(kwargs), {"trust_remote_code": kwargs.get("trust_remote_code")}
    rest = {key: value for key, value in kwargs.items() if key not in (*hub, *trust, "config", "low_cpu_mem_usage")}
    config = kwargs.get("config")
    if config is None:
        config, rest = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **hub, **trust, **rest)
    config, rest = copy.deepcopy(config), {key: value for key, value in rest.items() if key != "name_or_path"}
    del config.quantization_config
    with no_init_weights():
        model = auto_class.from_config(config, **trust, **rest)
    model.tie_weights()
    if model.can_generate():
        with suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    return model


def _fill(
    model: nn.Module,
    manifest: Manifest,
    locate: Callable[[str], Path],
    options: Options,
    dtype: torch.dtype,
    places: Placement,
) -> nn.Module:
    restore(model, manifest, locate, places, dtype)
    settle_floats(model.eval(), set(), dtype, places)
    placement.connect(model, places)
    if options.cpu_embedding:
        keep_embedding_on_cpu(model)
    adopt(model, Conversion(manifest.low_bit, options.fast_path))
    return model
