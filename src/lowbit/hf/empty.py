"""Build a model without its weights, for `load_low_bit` to fill."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowbit.hf.load import Loader


@contextmanager
def low_memory_init() -> Iterator[None]:
    """Within this, new modules get their parameters on the meta device, and real buffers.

    Transformers' own `from_pretrained`, which otherwise refuses our folders, then gives such a model for them. This is
    the one change that lowbit makes to a class of transformers, and it ends with the block.
    """
    stock = vars(transformers.PreTrainedModel)["from_pretrained"]
    with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        transformers.PreTrainedModel.from_pretrained = classmethod(_from_pretrained)
        try:
            yield
        finally:
            transformers.PreTrainedModel.from_pretrained = stock


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    """One that is there already is being tied, and has to stay the same object."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _from_pretrained(cls: type, pretrained_model_name_or_path: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
    kwargs = {
        key: value for key, value in kwargs.items() if key not in ("_from_auto", "adapter_kwargs", "name_or_path")
    }
    loader = Loader(transformers.AutoModel, pretrained_model_name_or_path, args, kwargs)
    if not loader.is_ours:
        raise ValueError(f"{pretrained_model_name_or_path} was not saved by lowbit. Load it outside low_memory_init.")
    model = loader.skeleton(cls)
    if isinstance(loader.dtype, torch.dtype):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(loader.dtype)
    return model
