"""optimum-quanto's calls."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from torch import nn

from lowbit.hf.convert import convert
from lowbit.hf.model import conversion_of
from lowbit.hf.options import Options


@dataclass(frozen=True)
class qtype:
    name: str
    low_bit: str


qint2 = qtype("qint2", "sym_int2")
qint4 = qtype("qint4", "sym_int4")
qint8 = qtype("qint8", "sym_int8")
qfloat8 = qfloat8_e4m3fn = qtype("qfloat8", "fp8_e4m3")
qfloat8_e5m2 = qtype("qfloat8_e5m2", "fp8_e5m2")
qtypes = {name: value for name, value in list(globals().items()) if isinstance(value, qtype)}


def quantize(
    model: nn.Module,
    weights: qtype | str | None = qint4,
    activations: qtype | str | None = None,
    optimizer: None = None,
    include: Sequence[str] | str | None = None,
    exclude: Sequence[str] | str | None = None,
) -> None:
    """Convert a model in place. `include` and `exclude` are shell wildcards for the dotted names of modules."""
    if weights is not None and weights not in (*qtypes, *qtypes.values()):
        raise ValueError(f"Unknown weight type {weights!r}. Use one of: {', '.join(qtypes)}.")
    if activations is not None or optimizer is not None:
        warnings.warn(
            "activations and optimizer have no effect: lowbit searches for each weight's scales itself, "
            "and rounds inputs to int8 as they come.",
            stacklevel=2,
        )

    def selects(path: str) -> bool:
        return (include is None or _matches(path, include)) and not _matches(path, exclude or ())

    if include is not None and not any(_matches(path, include) for path, _ in model.named_modules()):
        raise ValueError(f"No module's name matches include={include!r}.")
    chosen = qtypes[weights] if isinstance(weights, str) else weights
    convert(model, Options(chosen.low_bit if chosen else None, selects=selects))


def freeze(model: nn.Module) -> None:
    """`quantize` has let go of the float weights already, so this only checks that it was called."""
    if conversion_of(model) is None:
        warnings.warn("There is nothing to freeze: call quantize first.", stacklevel=2)


def _matches(path: str, patterns: Sequence[str] | str) -> bool:
    return any(fnmatch(path, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns))
