"""Convert or fill a model that is already built."""

import os
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from lowbit.hf.convert import convert
from lowbit.hf.empty import low_memory_init
from lowbit.hf.load import load_into
from lowbit.hf.options import Options, parse_dtype

__all__ = ["load_low_bit", "low_memory_init", "optimize_model"]

Model = TypeVar("Model", bound=nn.Module)


def optimize_model(
    model: Model,
    low_bit: str | None = "sym_int4",
    optimize_llm: bool = True,
    modules_to_not_convert: Sequence[str] | None = None,
    cpu_embedding: bool = False,
    torch_dtype: torch.dtype | str = "auto",
    kv_cache_bits: int = 16,
) -> Model:
    """Convert any module in place, put it in eval mode, and return it.

    Args:
        low_bit: A format's name. None keeps the weights' values and type, and gives the fast path alone.
        optimize_llm: False leaves out the fast path.
        modules_to_not_convert: Modules whose dotted names contain one of these stay in float.
        cpu_embedding: Keep the embedding table in host memory when the model goes to a GPU.
        torch_dtype: The type of activations and of what stays in float. "auto" keeps the model's own.
        kv_cache_bits: 8 halves the cache of keys and values.
    """
    options = Options(low_bit, optimize_llm, modules_to_not_convert or (), cpu_embedding, kv_cache_bits)
    dtype = parse_dtype(torch_dtype)
    convert(model, options, dtype if isinstance(dtype, torch.dtype) else None)
    return model


def load_low_bit(model: Model, folder: str | os.PathLike) -> Model:
    """Fill a float or `low_memory_init` model in place from the folder that it was saved to, and return it."""
    load_into(model, folder)
    return model
