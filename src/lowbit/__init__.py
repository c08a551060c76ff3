"""Hugging Face models in low-bit weights, on kernels generated from Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from lowbit import bench, images, llm, models, optimize, quantization, quanto, transformers, utils
    from lowbit.hf.inspection import dequantize, report
    from lowbit.optimize import optimize_model

__version__ = "0.1.0"
__all__ = [
    "bench",
    "dequantize",
    "images",
    "llm",
    "models",
    "optimize",
    "optimize_model",
    "quantization",
    "quanto",
    "report",
    "transformers",
    "utils",
]

_HOMES = {"dequantize": "hf.inspection", "optimize_model": "optimize", "report": "hf.inspection"}

# Our model classes join the Auto classes as soon as transformers is there: now, or when it is imported.
register_post_import_hook(lambda _: import_module("lowbit.models"), "transformers")


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds, and `lowbit --help` does not need it."""
    if name in _HOMES:
        return getattr(import_module(f"lowbit.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"lowbit.{name}")
    raise AttributeError(f"module 'lowbit' has no attribute {name!r}")
