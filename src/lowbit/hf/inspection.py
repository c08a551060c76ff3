"""What a converted model holds and how it runs."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from lowbit.hf import families, targets, towers
from lowbit.hf.model import Conversion, conversion_of, obstacle
from lowbit.hf.packed import PackedWeight, packed_bytes, uninstall, views
from lowbit.hf.subclasses import fast_stacks, restore_class


@dataclass(frozen=True)
class Report:
    fast_path: bool
    reason: str  # why not, or empty
    backend: str
    weight_bytes: int
    layers: dict[str, str]  # a converted layer's format, or the torch type of one left in float
    notes: tuple[str, ...]

    def __str__(self) -> str:
        counts = Counter(self.layers.values())
        rows = [
            ("backend", self.backend),
            ("fast path", "yes" if self.fast_path else f"no: {self.reason}"),
            ("weights", f"{self.weight_bytes / 1e6:,.1f} MB"),
            ("layers", ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{name:<10} {text}" for name, text in rows)


def report(model: nn.Module) -> Report:
    """Say which formats, backend and tier a model uses, and what fell back to a slower way."""
    conversion = conversion_of(model)
    weights = {
        targets.Place(path, owner, name, view.flipped).label: view.source
        for path, owner, name, view in views(model)
        if isinstance(view.source, PackedWeight)
    }
    floats = {place.label: getattr(place.owner, place.name) for place in targets.candidates(model)}
    reason = _reason(model, conversion)
    return Report(
        fast_path=not reason,
        reason=reason,
        backend=", ".join(sorted({weight.storage.backend.name for weight in weights.values()})) or "torch",
        weight_bytes=packed_bytes(model) + sum(parameter.nbytes for parameter in model.parameters()),
        layers={name: weight.format.name for name, weight in weights.items()}
        | {name: str(weight.dtype).removeprefix("torch.") for name, weight in floats.items()},
        notes=tuple(_notes(model, conversion, weights)),
    )


def _reason(model: nn.Module, conversion: Conversion | None) -> str:
    if fast_stacks(model):
        return obstacle(model) or ""
    if conversion is None:
        return "the model has not been converted; call lowbit.optimize_model"
    if not conversion.fast_path:
        return "it was turned off"
    return f"{type(model).__name__} holds none of the {len(families.FAMILIES)} kinds of decoder that it covers"


def _notes(model: nn.Module, conversion: Conversion | None, weights: dict[str, PackedWeight]) -> list[str]:
    def some(names: list[str]) -> str:
        return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    notes = []
    if names := [name for name, weight in weights.items() if not weight.calibrated]:
        problem = conversion and conversion.calibration_problem
        cause = (
            f"the pass over random tokens stopped ({problem})" if problem else "the made-up inputs do not reach them"
        )
        notes.append(f"{some(names)}: rounded without input statistics, as {cause}")
    if names := [name for name, weight in weights.items() if weight.was_read_whole]:
        notes.append(f"{some(names)}: dequantized for an operation that has no kernel")
    for note in dict.fromkeys(weight.note for weight in weights.values() if weight.note):
        notes.append(f"{some([name for name, weight in weights.items() if weight.note == note])}: {note}")
    for stack in fast_stacks(model):
        notes += [f"fell back {count} x: {reason}" for reason, count in stack.lowbit_fast_path.fallbacks.items()]
    return notes + towers.notes(model)


def dequantize(model: nn.Module) -> nn.Module:
    """A new stock float32 model that holds the weights that lowbit computes with."""
    found = [view for *_, view in views(model)]
    # Standing in for themselves, the packed weights are not copied.
    memo = {id(kept): kept for view in found for kept in (view, view.source)}
    with torch.inference_mode(False):
        twin = copy.deepcopy(model, memo)
        parameters: dict[int, nn.Parameter] = {}
        for _, owner, name, view in list(views(twin)):
            weight = view.source
            assert isinstance(weight, PackedWeight)
            if id(weight) not in parameters:
                values = weight.dequantize().to(weight.device)
                parameters[id(weight)] = nn.Parameter(values.mT.contiguous() if view.flipped else values)
            uninstall(owner, name, parameters[id(weight)])
        for module in twin.modules():
            restore_class(module)
            if hasattr(getattr(module, "config", None), "dtype"):
                module.config.dtype = torch.float32  # type: ignore[union-attr]
        return twin.float().requires_grad_()


class TokenCost(NamedTuple):
    """Of the converted weights alone, without attention."""

    prefill_operations: float
    decode_bytes: float


def token_cost(model: nn.Module) -> TokenCost:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    operations = size = 0.0
    for _, owner, _, view in views(model):
        if isinstance(view.source, PackedWeight) and not isinstance(owner, nn.Embedding):
            weight = view.source
            used = getattr(getattr(owner, "config", None), "num_experts_per_tok", len(view)) if view.ndim == 3 else 1
            size += used * weight.storage.parts[weight.part_indices[0]].nbytes
            operations += 0 if owner is head else 2 * used * weight.shape[-2] * weight.shape[-1]
    return TokenCost(operations, size)
