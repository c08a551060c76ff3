"""Fill a model from a checkpoint. The model's own shapes decide every size that a kernel will rely on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lowbit import backends, formats
from lowbit.hf import residency, targets
from lowbit.hf.calibrate import check_finite
from lowbit.hf.checkpoint.manifest import Manifest, MatrixEntry
from lowbit.hf.packed import SUFFIX, PackedWeight, Storage, float_tensors, install, set_member
from lowbit.hf.placement import Placement, device_of


def restore(
    model: nn.Module, manifest: Manifest, locate: Callable[[str], Path], placement: Placement, dtype: torch.dtype
) -> None:
    """`locate` gives a shard's path. The model changes only once everything has been read and checked."""
    places = {place.tensor_name: place for place in targets.candidates(model)}
    wanted = float_tensors(model)
    found: dict[str, Tensor] = {}
    weights: dict[str, PackedWeight] = {}
    for shard in manifest.shards:
        path = locate(shard.name)
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged ({error}). Copy or convert it again.") from error
        try:
            for entry in shard.matrices:
                weights |= _read_matrix(entry, tensors, places, placement, dtype)
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(_mismatch(model, manifest, f"nothing matches {error}")) from error
        found |= {name: tensor.clone() for name, tensor in tensors.items()}

    tied = {id(wanted[name]): tensor for name, tensor in found.items() if name in wanted}
    floats = {name: found.get(name, tied.get(id(old))) for name, old in wanted.items() if name not in weights}
    for name in [*floats, *found]:
        tensor = floats.get(name)
        if tensor is None or tensor.shape != wanted[name].shape:
            raise ValueError(_mismatch(model, manifest, f"{name} is in only one of them, or differs in shape"))
        if isinstance(wanted[name], nn.Parameter):
            check_finite(name, tensor)

    for name, weight in weights.items():
        install(places[name].owner, places[name].name, weight, places[name].flipped)
    made: dict[int, Any] = {}
    for name, tensor in floats.items():
        assert tensor is not None
        value = nn.Parameter(tensor, False) if isinstance(wanted[name], nn.Parameter) else tensor
        set_member(model, name, made.setdefault(id(tensor), value))


def _read_matrix(
    entry: MatrixEntry,
    tensors: dict[str, Tensor],
    places: dict[str, targets.Place],
    placement: Placement,
    dtype: torch.dtype,
) -> dict[str, PackedWeight]:
    """Takes its tensors out of `tensors`."""
    firsts, shapes = [names[0] for names in entry.weights], [places[names[0]].shape for names in entry.weights]
    is_stack, columns = len(shapes[0]) == 3, shapes[0][-1]
    agree = all(
        places[name].shape == (*shape[:-1], columns) for names, shape in zip(entry.weights, shapes) for name in names
    )
    if not agree or columns > formats.MAX_COLUMNS or (len(shapes) > 1 and max(map(len, shapes)) > 2):
        raise KeyError(firsts[0])
    backend = backends.for_device(device_of(placement, places[firsts[0]].path))
    parts = [shapes[0][1]] * shapes[0][0] if is_stack else [shape[0] for shape in shapes]
    storage = Storage(backend.allocate(formats.named(entry.format), parts, columns), backend)
    weights: dict[str, PackedWeight] = {}
    for part, names in enumerate(entry.weights):
        weight = PackedWeight(storage, None if is_stack else part, dtype, bool(entry.calibrated))
        weight.note, fields = str(entry.notes[part]), {}
        for field, (shape, kind) in weight.expected_tensors().items():
            name = f"{names[0]}{SUFFIX}.{field}"
            fields[field] = tensor = tensors.pop(name)
            if (tuple(tensor.shape), tensor.dtype) != (shape, kind):
                raise ValueError(
                    f"{name} is {tensor.dtype} {tuple(tensor.shape)}, but the model's config needs {kind} {shape}."
                )
            if tensor.is_floating_point():
                check_finite(name, tensor)
        weight.fill(fields)
        residency.release_pages(fields["codes"])
        weights |= dict.fromkeys(names, weight)
    return weights


def _mismatch(model: nn.Module, manifest: Manifest, detail: str) -> str:
    return (
        f"The checkpoint, saved from a {manifest.model_class}, does not fit this {type(model).__name__}: {detail}. "
        "Load it with the class and the config that it was saved with."
    )
