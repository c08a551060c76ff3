"""Load a checkpoint straight into low-bit weights: a float one, one of ours, or another tool's."""

import copy
import json
import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights
from transformers.utils import find_adapter_config_file

from lowbit.hf import placement
from lowbit.hf.checkpoint import manifest as manifests
from lowbit.hf.checkpoint.manifest import Manifest
from lowbit.hf.checkpoint.restore import restore
from lowbit.hf.convert import convert, finish, settle_floats
from lowbit.hf.generation import attach_draft
from lowbit.hf.imported import gguf_config, gguf_file, gguf_weights, keep, methods
from lowbit.hf.imported.gguf_file import GgufFile
from lowbit.hf.options import AUTO, DEFAULT_FORMAT, Options, parse_dtype
from lowbit.hf.origin import Origin
from lowbit.hf.placement import Placement


class Loader:
    """One call of `from_pretrained`. `kwargs` are those of transformers' method, and `model_hub`."""

    def __init__(self, auto_class: Any, name: str | os.PathLike, args: tuple, kwargs: dict[str, Any]) -> None:
        self.auto_class, self.args, kwargs = auto_class, args, dict(kwargs)
        self.places, self.max_memory = placement.stated(kwargs.pop("device_map", None)), kwargs.pop("max_memory", None)
        self.dtype = parse_dtype(next(filter(None, [kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None)]), None))
        if kwargs.pop("quantization_config", None) is not None:
            raise ValueError("lowbit does the quantizing: pass load_in_low_bit in place of quantization_config.")
        if kwargs.pop("state_dict", None) is not None:
            raise ValueError("Load a state_dict into a float model, and then call lowbit.optimize_model.")
        if not kwargs.pop("weights_only", True):
            raise ValueError("lowbit never unpickles code. Load it with transformers, then call lowbit.optimize_model.")
        kwargs.pop("low_cpu_mem_usage", None)  # it always is
        self.wants_info = kwargs.pop("output_loading_info", False)
        self.generation_config = kwargs.pop("generation_config", None)
        self._open(name, kwargs)
        self.quantization = methods.settings_of(self.config)
        self.is_ours = self.quantization == {"quant_method": manifests.QUANT_METHOD}
        self.is_low_bit = self.gguf.is_quantized if self.gguf else self.quantization is not None
        if self.quantization and not self.is_ours:
            methods.check_readable(self.quantization)
        methods.forget_settings(self.config)

    def _open(self, name: str | os.PathLike, kwargs: dict[str, Any]) -> None:
        """Read the config. Only for GGUF, which holds it, does that need the large download."""
        name, file = gguf_file.named(name, kwargs.pop("gguf_file", None))
        origin, given = Origin.take(name, kwargs), kwargs.pop("config", None)
        self.origin, self.adapter = (origin, None) if file else _base_and_adapter(origin)
        if file and (stated := gguf_file.remote_architecture(origin, file)):
            gguf_config.architecture(stated)
        self.gguf = GgufFile.open(origin, file) if file else None
        if isinstance(given, transformers.PreTrainedConfig):
            self.config, self.kwargs = copy.deepcopy(given), kwargs
        elif self.gguf and given is None:
            self.config, self.kwargs = gguf_config.read_config(self.gguf, kwargs)
        else:
            self.config, self.kwargs = replace(self.origin, name=os.fspath(given or self.origin.name)).config(kwargs)
        # Keywords such as `use_cache` set the generation config as well.
        generation = transformers.GenerationConfig()
        self.overrides = {key: value for key, value in kwargs.items() if hasattr(generation, key)}

    def load(self, options: Options, speculative: bool = False) -> Any:
        if options.low_bit == AUTO:
            options = replace(options, low_bit=None if self.is_low_bit else DEFAULT_FORMAT)
        drafting = replace(options, low_bit=DEFAULT_FORMAT, skipped=())
        if speculative and (self.is_low_bit or (options.bits or 16) <= 4):
            raise ValueError(
                "With speculative=True a sym_int4 copy drafts for a finer model. "
                'Give a float checkpoint, and a format of more than 4 bits, such as load_in_low_bit="bf16".'
            )
        if not self.gguf:
            self.origin.complete()
        with torch.inference_mode(False):
            model, info = self._reopen(options) if self.is_ours else self._convert(options)
            if speculative:
                attach_draft(model, self._convert(drafting)[0])
        if self.adapter:
            self.adapter.complete()
            model.load_adapter(self.adapter.name, adapter_kwargs=self.adapter.hub.copy())
        return (model, info) if self.wants_info else model

    def _convert(self, options: Options) -> tuple[Any, dict]:
        kwargs, origin = {"dtype": "auto", "output_loading_info": True, **self.kwargs}, self.origin
        if self._is_remote() and not self.is_low_bit:  # its class may read its own files
            kwargs |= {"config": self.config, "trust_remote_code": origin.trust_remote_code, **origin.hub}
            model, info = self.auto_class.from_pretrained(origin.name, *self.args, **kwargs)
        else:
            shell = self._shell(self.auto_class)
            if self.gguf:
                state = gguf_weights.state_dict(self.gguf, self._shell(transformers.AutoModelForCausalLM))
            else:
                state = methods.state_dict(self.quantization, origin.tensors(self.config, kwargs), shell)
            model, info = shell.from_pretrained(None, *self.args, config=shell.config, state_dict=state, **kwargs)
        missing = sorted(key for key in info["missing_keys"] if key.startswith(f"{model.base_model_prefix}."))
        if missing and self.is_low_bit:  # for a float checkpoint transformers only warns, as it may be trained on
            raise ValueError(f"{origin.name} has no tensor for {missing[0]}. It is incomplete: download it again.")
        self._add_settings(model)
        return convert(model, options, *self._settle(model, options.bits or keep.fewest_bits(model)), True), info

    def _reopen(self, options: Options) -> tuple[Any, dict]:
        manifest = Manifest.read(self.origin.locate(manifests.NAME))
        if options.format not in (None, Options(manifest.low_bit).format) or options.skipped or options.mixed_precision:
            saved = f"is saved as {manifest.low_bit}" if manifest.low_bit else "is saved in its source's own formats"
            raise ValueError(f"{self.origin.name} {saved}. To convert it otherwise, load the float model.")
        model = self.skeleton()
        dtype, places = self._settle(model, manifest.bits)
        _fill(model, manifest, self.origin, options, dtype or model.dtype, places)
        return model, {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}

    def skeleton(self, model_class: Any = None) -> Any:
        """The model without weights, whose memory is never touched. Unlike on the meta device, its buffers are real."""
        from_config = partial(self.auto_class.from_config, trust_remote_code=self.origin.trust_remote_code)
        with no_init_weights():
            model = (model_class._from_config if model_class else from_config)(
                copy.deepcopy(self.config), **self.kwargs
            )
        model.tie_weights()
        self._add_settings(model)
        return model

    def _shell(self, auto_class: Any) -> Any:
        """An instance of the class that the Auto class picks, on the meta device."""
        with torch.device("meta"), no_init_weights():
            return auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=self.origin.trust_remote_code)

    def _is_remote(self) -> bool:
        """Whether transformers would run the checkpoint's own code."""
        if self.auto_class.__name__ not in (getattr(self.config, "auto_map", None) or ()):
            return False
        kind = type(self.config)
        is_chosen = bool(self.origin.trust_remote_code) and not kind.__module__.startswith("lowbit.")
        return is_chosen or kind not in self.auto_class._model_mapping or kind.__module__.startswith("transformers_")

    def _add_settings(self, model: Any) -> None:
        """What transformers sets when it opens the files itself."""
        origin = self.origin
        model.name_or_path = model.config.name_or_path = str(self.gguf.path) if self.gguf else origin.name
        if self.gguf and self.generation_config is None:  # the one made from the config stands
            return
        if model.can_generate() and hasattr(model, "adjust_generation_fn"):
            given = origin.hub | {"trust_remote_code": origin.trust_remote_code} | self.overrides
            model.adjust_generation_fn(self.generation_config, True, None, origin.name, **given)

    def _settle(self, model: nn.Module, bits: int | None) -> tuple[torch.dtype | None, Placement]:
        places = self.places or placement.automatic(model, bits, self.max_memory)
        if self.dtype is None and all(device.type == "cpu" for device in places.values()):
            return torch.float32, places  # 16-bit activations are slower than these on most CPUs
        return self.dtype if isinstance(self.dtype, torch.dtype) else None, places


def _base_and_adapter(origin: Origin) -> tuple[Origin, Origin | None]:
    """A PEFT adapter's folder names its base model, unless it holds that as well."""
    try:
        path = find_adapter_config_file(origin.name, **origin.hub)
    except OSError:  # reading the config will say why
        path = None
    if path is None:
        return origin, None
    if os.path.exists(os.path.join(origin.name, transformers.CONFIG_NAME)):
        return origin, origin
    with open(path, "rb") as file:
        base = json.load(file)["base_model_name_or_path"]
    return Origin(base, origin.hub | {"revision": None, "subfolder": ""}, origin.trust_remote_code), origin


def is_low_bit(name: str | os.PathLike, **kwargs: Any) -> bool:
    return Loader(transformers.AutoModel, name, (), kwargs).is_low_bit


def load_tokenizer(name: str | os.PathLike, **kwargs: Any) -> Any:
    """Of a model's name or folder, or of a GGUF file."""
    if gguf_file.named(name, None)[1]:
        return gguf_file.tokenizer(name)
    return transformers.AutoTokenizer.from_pretrained(name, **kwargs)


def load_into(model: nn.Module, folder: str | os.PathLike) -> None:
    """Fill a float model of the right shape, on the CPU."""
    origin = Origin(os.fspath(folder))
    with torch.inference_mode(False):
        dtype = next((x.dtype for x in model.parameters() if x.is_floating_point()), torch.float32)
        manifest = Manifest.read(origin.locate(manifests.NAME))
        _fill(model, manifest, origin, Options(None), dtype, {"": torch.device("cpu")})


def _fill(
    model: nn.Module, manifest: Manifest, origin: Origin, options: Options, dtype: torch.dtype, places: Placement
) -> None:
    restore(model, manifest, origin.locate, places, dtype)
    settle_floats(model, set(), dtype, places)
    finish(model, replace(options, low_bit=manifest.low_bit))
