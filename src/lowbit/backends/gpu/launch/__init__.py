"""Launch the kernels on tensors."""

from lowbit.backends.gpu.launch.heads import RUN_ROWS, SPLIT_TOKENS, BatchTensors, angles, attention, run_tokens
from lowbit.backends.gpu.launch.products import linear, mixture, new_arrivals
from lowbit.backends.gpu.launch.rows import lookup, normalise

__all__ = [
    "RUN_ROWS",
    "SPLIT_TOKENS",
    "BatchTensors",
    "angles",
    "attention",
    "linear",
    "lookup",
    "mixture",
    "new_arrivals",
    "normalise",
    "run_tokens",
]
