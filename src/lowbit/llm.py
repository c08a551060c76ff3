"""IPEX's call for language models."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from lowbit import backends, formats
from lowbit.hf.convert import convert, copy_for_converting
from lowbit.hf.options import Options, parse_dtype
from lowbit.quantization import WeightOnlyConfig

Model = TypeVar("Model", bound=nn.Module)


def optimize(
    model: Model,
    optimizer: None = None,
    dtype: torch.dtype = torch.float,
    inplace: bool = False,
    device: str | torch.device | None = None,
    quantization_config: WeightOnlyConfig | None = None,
    qconfig_summary_file: None = None,
    low_precision_checkpoint: None = None,
    sample_inputs: object = None,
    deployment_mode: bool = True,
    cache_weight_for_large_batch: bool = False,
) -> Model:
    """Give a model the fast path, and quantize it only if there is a `quantization_config`.

    Args:
        dtype: The type of activations, and of weights that are not quantized. With float32, they keep their type.
        inplace: False leaves the caller's model as it is, and returns another.
        device: Where the result goes. By default it stays where the model is.
        deployment_mode: Either way the step is recorded, and the model stays open to `torch.compile`.
    """
    if optimizer is not None:
        raise ValueError("lowbit is for inference, and takes no optimizer.")
    if qconfig_summary_file is not None or low_precision_checkpoint is not None:
        raise ValueError(
            "lowbit reads neither qconfig_summary_file nor low_precision_checkpoint. Pass only a quantization_config, "
            "or open a GPTQ or AWQ folder with lowbit.transformers' from_pretrained."
        )
    if not isinstance(quantization_config, WeightOnlyConfig | None):
        raise TypeError("Make the quantization_config with lowbit.quantization.get_weight_only_quant_qconfig_mapping.")
    if sample_inputs is not None or cache_weight_for_large_batch:
        warnings.warn("sample_inputs and cache_weight_for_large_batch have no effect in lowbit.", stacklevel=2)
    parsed = parse_dtype(dtype)
    cast = parsed if isinstance(parsed, torch.dtype) else None
    unquantized = None if cast is None or cast == torch.float32 else formats.for_dtype(cast).name
    options = Options(quantization_config.low_bit if quantization_config else unquantized)
    placement = None if device is None else {"": backends.present_device(device)}
    converted = model if inplace or not isinstance(model, nn.Module) else copy_for_converting(model)
    convert(converted, options, cast, placement)
    return converted


def _run_as_traced(graph: torch.fx.GraphModule, example_inputs: list) -> Callable:
    """The decoder is one opaque call already. What is traced around it is too little to be worth a C++ compiler."""
    return graph.forward


if "ipex" not in torch.compiler.list_backends(exclude_tags=()):
    torch._dynamo.register_backend(_run_as_traced, name="ipex")
