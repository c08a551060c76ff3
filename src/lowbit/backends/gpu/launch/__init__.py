"""Launch the kernels on tensors."""

from lowbit.backends.gpu.launch.heads import SPLIT_TOKENS, BatchTensors, angles, attention, run_tokens
from lowbit.backends.gpu.launch.products import MANY_TOKENS, linear, list_choices, mixture, new_arrivals
from lowbit.backends.gpu.launch.rows import lookup, normalise

__all__ = [
    "MANY_TOKENS",
    "SPLIT_TOKENS",
    "BatchTensors",
    "angles",
    "attention",
    "linear",
    "list_choices",
    "lookup",
    "mixture",
    "new_arrivals",
    "normalise",
    "run_tokens",
]
