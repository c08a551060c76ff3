"""The input transform of the integer formats: a signed scale per channel, then a Hadamard step per 64 channels.

Inputs are multiplied by the channel scales and weights divided by them. The Hadamard step is orthogonal and both get
it, so their product is unchanged while outliers are spread out.
"""

from functools import cache

import torch
from torch import Tensor

from lowbit.formats.matrix import PAD, padded

DAMPING = 1e-3


@cache
def hadamard_matrix(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(matrix) < PAD:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
        return matrix / PAD**0.5


def hadamard(x: Tensor) -> Tensor:
    """Its own inverse."""
    with torch.autocast(x.device.type, enabled=False):
        return (x.unflatten(-1, (-1, PAD)) @ hadamard_matrix(x.device)).flatten(-2)


def random_signs(columns: int, device: torch.device) -> Tensor:
    """The channel scales of a layer whose input statistics are unknown."""
    bits = torch.randint(2, (padded(columns),), generator=torch.Generator().manual_seed(1), device="cpu")
    return (bits * 2 - 1).to(device, torch.float32)


def balanced_scales(input_power: Tensor, weight_power: Tensor) -> Tensor:
    """Channel scales that share each channel's size evenly between input and weight, given their mean squares."""
    scales = random_signs(len(input_power), input_power.device)
    ratio = (_damped(weight_power) / _damped(input_power)) ** 0.25
    ratio = ratio / ratio.mean()
    # All-zero or overflowing statistics say nothing about the channels.
    scales[: len(ratio)] *= torch.where(ratio.isfinite().all(), ratio, 1.0)
    return scales


def _damped(power: Tensor) -> Tensor:
    return power / power.mean() + DAMPING
