"""Read single modules."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lowbit import formats
from lowbit.backends.operations import Activation, Linear, Mixture, Norm, Rotary
from lowbit.backends.reference import ACTIVATIONS
from lowbit.hf.packed import PackedWeight, packed

STATIC_ROTARY = ("default", "linear", "llama3", "yarn")


class Unsupported(Exception):
    """Says why the general tier has to run instead."""


def _weight(module: nn.Module, name: str = "weight") -> PackedWeight:
    weight = packed(module, name)
    if weight is None or not type(module).__module__.startswith(("torch.nn.", "transformers.")):
        raise Unsupported(f"a {type(module).__name__} in the decoder is unconverted, or wrapped by an adapter")
    return weight


def read_linear(*modules: Any) -> Linear:
    """The modules, which must be exactly the parts of one matrix, as one linear layer."""
    weights = list(map(_weight, modules))
    storage = weights[0].storage
    if [(w.storage, *w.part_indices) for w in weights] != [(storage, part) for part in range(len(storage.parts))]:
        raise Unsupported("layers that read the same input were converted apart")
    matrix = storage.matrix
    if all(module.bias is None for module in modules):
        return Linear(matrix)
    zeros = (torch.zeros(rows, device=matrix.device) for rows in matrix.parts)
    biases = [floats(zero if module.bias is None else module.bias) for module, zero in zip(modules, zeros)]
    return Linear(matrix, biases[0] if len(biases) == 1 else torch.cat(biases))


def read_linears(*modules: Any) -> tuple[Linear, ...]:
    """As few as their matrices allow."""
    return tuple(read_linear(*run) for _, run in groupby(modules, lambda module: _weight(module).storage))


def floats(tensor: Tensor) -> Tensor:
    return formats.pad_columns(tensor.detach().float()).contiguous()


def read_norm(module: Any) -> Norm:
    if getattr(module, "weight", None) is None or not type(module).__name__.endswith(("RMSNorm", "LayerNorm")):
        raise Unsupported(f"the norm {type(module).__name__} has no kernel")
    width, weight = len(module.weight), module.weight
    if isinstance(module, nn.LayerNorm):
        bias = floats(torch.zeros_like(weight) if module.bias is None else module.bias)
        return Norm(width, module.eps, floats(weight), bias, centred=True)
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(width, eps, floats(weight.float() + 1 if type(module).__name__.startswith("Gemma") else weight))


def read_activation(module: nn.Module) -> Activation:
    """Known by what it computes."""
    x = torch.tensor([-30.0, -4, -2.5, -1, -0.3, 0.5, 2, 3, 30], dtype=torch.float32, device="cpu")
    for name, function in ACTIVATIONS.items():
        if not list(module.parameters()) and torch.allclose(module.forward(x.clone()), function(x), rtol=0, atol=2e-5):
            return name
    raise Unsupported(f"the activation {type(module).__name__} has no kernel")


def read_rotary(module: Any, layer_type: str | None = None) -> Rotary:
    """Some modules hold one for each type of layer."""
    kind, prefix = (module.rope_type[layer_type], f"{layer_type}_") if layer_type else (module.rope_type, "")
    frequencies = getattr(module, f"{prefix}inv_freq" if kind in STATIC_ROTARY else f"{prefix}original_inv_freq")
    rotary = Rotary(frequencies.float().contiguous(), float(getattr(module, f"{prefix}attention_scaling")))
    sections = getattr(module, "mrope_section", None)
    if kind == "longrope" and not layer_type and not sections:
        switch = module.config.rope_parameters["original_max_position_embeddings"]
        later = ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=switch + 1)[0]
        return replace(rotary, switch=switch, long_frequencies=later.to(frequencies.device, torch.float32))
    if kind not in STATIC_ROTARY:
        raise Unsupported(f"the rotary type {kind!r} changes with the length")
    if sections:
        axes = [index % 3 for index, size in enumerate(sections) for _ in range(size)]
        return replace(rotary, axes=torch.tensor(axes, dtype=torch.int32, device=frequencies.device))
    return rotary


def read_mixture(block: Any) -> Mixture:
    """From transformers' common form: a softmax router beside stacked experts."""
    router, experts = block.gate if hasattr(block, "gate") else block.router, block.experts
    up, down = (_weight(experts, name).storage for name in ("gate_up_proj", "down_proj"))
    if down.matrix.columns % formats.PAD:
        raise Unsupported(f"the experts' width of {down.matrix.columns} is not a multiple of {formats.PAD}")
    gates = [module.weight for module in (router, getattr(block, "shared_expert_gate", None)) if module is not None]
    if any(type(weight) is not nn.Parameter for weight in gates):
        raise Unsupported("a router is converted, or wrapped by an adapter")
    # Float16 holds a bfloat16 router exactly, and no kernel rounds its inputs coarsely.
    format = formats.resolve("fp32" if up.matrix.format.bits == 32 else "fp16")
    return Mixture(
        Linear(up.backend.quantize([torch.cat(gates)], format, None)),
        router.top_k,
        getattr(router, "norm_topk_prob", True),
        Linear(up.matrix, None, read_activation(experts.act_fn), gated=True),
        Linear(down.matrix),
    )
