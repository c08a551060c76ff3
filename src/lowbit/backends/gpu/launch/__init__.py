"""Launch the kernels on tensors."""

from lowbit.backends.gpu.launch.heads import RUN_ROWS, SPLIT_TOKENS, BatchTensors, angles, attention, run_tokens
from lowbit.backends.gpu.launch.products import is_more_than_launches, linear, mixture, new_arrivals
from lowbit.backends.gpu.launch.rows import lookup, normalise

__all__ = [
    "RUN_ROWS",
    "SPLIT_TOKENS",
    "BatchTensors",
    "angles",
    "attention",
    "is_more_than_launches",
    "linear",
    "lookup",
    "mixture",
    "new_arrivals",
    "normalise",
    "run_tokens",
]
