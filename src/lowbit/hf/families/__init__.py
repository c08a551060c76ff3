"""Read the decoder stacks that the fast path covers into a `Decoder`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lowbit.hf.families.catalog import FAMILIES, HEADED
from lowbit.hf.families.family import Family
from lowbit.hf.families.parts import Unsupported, read_activation, read_linear, read_norm

__all__ = [
    "FAMILIES",
    "Family",
    "Unsupported",
    "decoder_stacks",
    "family_of",
    "headed_stack",
    "read_activation",
    "read_linear",
    "read_norm",
    "shared_inputs",
]


def _is_known(cls: type) -> bool:
    """Remote code may borrow a name."""
    return cls.__module__.startswith(("transformers.models.", "lowbit.models."))


def family_of(module: nn.Module) -> Family | None:
    """The family of a bare decoder stack, such as `LlamaModel`."""
    return FAMILIES.get(type(module).__name__) if _is_known(type(module)) else None


def decoder_stacks(model: nn.Module) -> Iterator[tuple[Any, Family]]:
    return ((module, family) for module in model.modules() if (family := family_of(module)))


def headed_stack(model: Any) -> Any:
    """The stack whose output the model is known to hand straight to its head, or None."""
    name = type(model).__name__
    if not _is_known(type(model)) or not (name.endswith(("ForCausalLM", "LMHeadModel")) or name in HEADED):
        return None
    base = model.base_model
    stack = next(filter(family_of, [base, *base.children()]), None)
    is_own = any(cls.__module__ == type(stack).__module__ for cls in type(model).__mro__)
    return stack if is_own or name in HEADED else None


def shared_inputs(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The linear layers that read the same input."""
    for stack, family in decoder_stacks(model):
        for layer in getattr(stack, family.layers):
            yield from family.shared_inputs(layer)
