"""Shorter ways through the general tier's commonest modules. On a GPU, that tier's time is Python's."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.nn import functional

from lowbit.hf import view
from lowbit.hf.packed import packed
from lowbit.hf.subclasses import Subclassed, mix_in


class DirectLinear(Subclassed):
    """Skips torch's dispatch to the weight's view, which costs half as much as launching the matmul."""

    def forward(self: Any, input: Tensor) -> Tensor:
        result = None
        if not torch.compiler.is_compiling() and get_eval_frame_callback() is None:  # the view hides from dynamo
            result = view.product(input, self.weight, self.bias, flipped=False)
        return super().forward(input) if result is None else result  # type: ignore[misc]


class FusedNorm(Subclassed):
    """An RMSNorm that is written out in several of torch's operations, as one."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        weight = self.weight
        is_plain = not kwargs and args[0].dtype == weight.dtype and args[0].shape[-1:] == weight.shape
        if not is_plain or torch.is_autocast_enabled(weight.device.type):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return functional.rms_norm(args[0], weight.shape, weight, _epsilon(self))


class WidePatches(Subclassed):
    """A convolution that cuts an image into patches. On most CPUs, torch's float16 one takes 25 times as long."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stock = super()._conv_forward  # type: ignore[misc]
        if not (input.is_cpu and input.dtype == weight.dtype == torch.float16):
            return stock(input, weight, bias)
        return stock(input.float(), weight.float(), None if bias is None else bias.float()).half()


def add_to(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and packed(module):
            mix_in(module, DirectLinear)
        elif type(module) in (nn.Conv2d, nn.Conv3d) and module.stride == module.kernel_size:
            mix_in(module, WidePatches)
        elif _is_rms_norm(module):
            mix_in(module, FusedNorm)


def _epsilon(module: Any) -> Any:
    return vars(module).get("variance_epsilon") or vars(module).get("eps")


def _is_rms_norm(module: Any) -> bool:
    """Known by what it computes, on rows that are off centre, uneven, and as small as its epsilon."""
    is_candidate = (
        type(module).__module__.startswith("transformers.models.")
        and isinstance(_epsilon(module), float)
        and [(name, x.ndim) for name, x in module.named_parameters()] == [("weight", 1)]
        and len(inspect.signature(type(module).forward).parameters) == 2
        and not (module._buffers or module._modules or isinstance(module, Subclassed) or "forward" in vars(module))
    )
    if not is_candidate:
        return False
    ramp = torch.linspace(-1, 3, len(module.weight), dtype=torch.float32, device="cpu")
    x, twin = torch.stack([ramp, ramp.exp() * _epsilon(module) ** 0.5])[None], copy.copy(module)
    twin._parameters = module._parameters | {"weight": ramp.cos()}
    try:
        result = twin.forward(x)
    except (RuntimeError, ValueError, IndexError):  # such as one over an image's channels
        return False
    expected = functional.rms_norm(x, ramp.shape, twin.weight, _epsilon(module))
    return isinstance(result, Tensor) and result.shape == x.shape and torch.allclose(result.float(), expected, 0, 1e-4)
