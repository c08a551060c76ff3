"""Choose a reader by a config's `quantization_config`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lowbit.hf.imported import gptq, scaled
from lowbit.hf.mapped import Found, for_loading
from lowbit.hf.stored import Stored

READERS = {"gptq": gptq, "awq": gptq, "compressed-tensors": scaled, "fp8": scaled}
INSTEAD = "Use its float original, or a GGUF, GPTQ, AWQ or compressed-tensors version."


def settings_of(config: Any) -> dict[str, Any] | None:
    if hasattr(config, "bigdl_transformers_low_bit"):
        raise ValueError(f"This is one of ipex-llm's pickled low-bit folders, which lowbit cannot read. {INSTEAD}")
    settings = next(filter(None, (getattr(x, "quantization_config", None) for x in _configs(config))), None)
    if settings is None:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else "an unnamed method")
    return settings | {"quant_method": str(getattr(method, "value", method)).lower()}


def forget_settings(config: Any) -> None:
    for part in _configs(config):
        vars(part).pop("quantization_config", None)


def _configs(config: Any) -> list[Any]:
    return [part for part in (config, getattr(config, "text_config", None)) if part is not None]


def check_readable(settings: dict[str, Any]) -> None:
    method = settings["quant_method"]
    detail = READERS[method].unreadable(settings) if method in READERS else ""
    if detail is not None:
        kind = f"{method} and has {detail}" if detail else method
        raise ValueError(f"This model is quantized with {kind}, which lowbit cannot read. {INSTEAD}")


def state_dict(settings: dict[str, Any] | None, found: Found, model: nn.Module) -> dict[str, Tensor]:
    pieces = READERS[settings["quant_method"]].read(settings, found) if settings else {}
    if settings and not pieces:
        raise ValueError(f"The config names {settings['quant_method']}, but no weight is stored in that form.")
    state = {name: for_loading(tensor) for name, tensor in found.items()}
    for name, tensor in state.items() if settings else ():
        if name.endswith(".weight") and tensor.itemsize == 1:  # transformers would cast the bare codes
            raise ValueError(f"{name} holds codes without scales. The checkpoint is damaged: download it again.")
    # The tools transpose a Conv1D first. A checkpoint's names may lack the base model's prefix, or add it.
    flipped = [f"{path}.weight" for path, module in model.named_modules() if isinstance(module, Conv1D)]
    for name, piece in pieces.items():
        stored = Stored.of(piece, torch.float32)
        state[name] = stored.mT if any(name.endswith(other) or other.endswith(name) for other in flipped) else stored
    return state
