"""The module that holds a converted weight."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lowbit import backends, formats
from lowbit.backends import Backend
from lowbit.formats import Matrix
from lowbit.hf.view import Source, WeightView, multiply_in_turn

SUFFIX = "_packed"  # of the child module that stands beside a converted parameter's view
EXPERTS = "lowbit"  # our name among transformers' implementations of experts


class Storage:
    """A matrix in its backend's layout. The weights that are stacked in it share this object."""

    def __init__(self, matrix: Matrix, backend: Backend) -> None:
        self.matrix, self.backend = matrix, backend
        self.parts = [matrix.part(index) for index in range(len(matrix.parts))]
        self.products = [backend.product(part) for part in self.parts]
        self.expert_product = backend.expert_product(matrix)

    @staticmethod
    def of(portable: Matrix, device: torch.device) -> "Storage":
        backend = backends.for_device(device)
        with torch.inference_mode(False):
            return Storage(backend.pack(portable), backend)

    def move(self, device: torch.device) -> None:
        if device != self.matrix.device:
            vars(self).update(vars(Storage.of(self.backend.unpack(self.matrix), device)))

    def __reduce__(self) -> tuple:
        return Storage.of, (self.backend.unpack(self.matrix), self.matrix.device)


class PackedWeight(nn.Module):
    """One part of a `Storage`, or all of them as a stack of experts.

    Casts change only the `dtype` that it presents. Moves repack it, and `state_dict` holds the portable layout.
    """

    def __init__(self, storage: Storage, part: int | None, dtype: torch.dtype, calibrated: bool = True) -> None:
        super().__init__()
        self.storage, self.dtype, self.calibrated = storage, dtype, calibrated
        sizes = storage.matrix.parts
        self.part_indices = range(len(sizes)) if part is None else range(part, part + 1)
        self.shape: tuple[int, ...] = (
            *([len(sizes)] if part is None else []),
            sizes[part or 0],
            storage.matrix.columns,
        )
        self.stays_on_cpu = False
        self.output_device = storage.matrix.device
        self.was_read_whole = False
        self.note = ""  # for the report

    @property
    def device(self) -> torch.device:
        return self.output_device

    @property
    def format(self) -> formats.Format:
        return self.storage.matrix.format

    def extra_repr(self) -> str:
        return self.format.name

    def multiply(self, x: Tensor, expert: int, bias: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            y = _Differentiable.apply(x, self, expert)
            return y if bias is None else y.add_(bias)
        if not x.numel():
            return x.new_empty((*x.shape[:-1], self.shape[-2]))
        return self.storage.products[self.part_indices[expert]](x, bias)

    def multiply_chosen(self, x: Tensor, experts: Tensor) -> Tensor:
        if self.storage.expert_product and x.numel() and not (torch.is_grad_enabled() and x.requires_grad):
            return self.storage.expert_product(x, experts)
        return multiply_in_turn(self, x, experts)

    def lookup(self, ids: Tensor) -> Tensor:
        if self.format.reorders:  # which no table does
            return self.read(None)[ids]
        table = self.storage.parts[self.part_indices[0]]
        return self.storage.backend.lookup(table, ids.to(table.device)).to(self.device, self.dtype).contiguous()

    def read(self, expert: int | None) -> Tensor:
        self.was_read_whole = True
        return self.dequantize(expert).to(self.device, self.dtype)

    def dequantize(self, expert: int | None = None) -> Tensor:
        if expert is None and len(self.shape) == 3:
            return torch.stack([self.dequantize(index) for index in self.part_indices])
        return formats.dequantize(self._portable(self.part_indices[expert or 0]))

    def _portable(self, part: int) -> Matrix:
        return self.storage.backend.unpack(self.storage.parts[part])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if wanted.is_meta:
            raise RuntimeError("Moving a low-bit model to the meta device would lose its weights. Delete it instead.")
        if not self.stays_on_cpu:
            self.storage.move(wanted.device)
        self.dtype, self.output_device = wanted.dtype, wanted.device
        return self

    def portable_tensors(self) -> dict[str, Tensor]:
        """The fields of the portable layout without padding rows. Experts' rows follow each other."""
        parts = [self._portable(index) for index in self.part_indices]
        return {
            name: torch.cat([getattr(part, name)[: self.shape[-2]] for part in parts])
            if name in Matrix.ROW_FIELDS
            else tensor.clone()
            for name, tensor in parts[0].tensors().items()
        }

    def expected_tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shapes and types of `portable_tensors`."""
        rows = len(self.part_indices) * self.shape[-2]
        return {
            name: ((rows, *tensor.shape[1:]) if name in Matrix.ROW_FIELDS else tuple(tensor.shape), tensor.dtype)
            for name, tensor in self.storage.matrix.tensors().items()
        }

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """The inverse of `portable_tensors`, in place, so that recorded steps stay valid."""
        rows = self.shape[-2]
        for place, index in enumerate(self.part_indices):
            target = self.storage.parts[index]
            fields: dict = {
                name: _pad_rows(tensor[place * rows : (place + 1) * rows]) if name in Matrix.ROW_FIELDS else tensor
                for name, tensor in tensors.items()
            }
            portable = replace(target, **fields)
            formats.check(portable)
            self.storage.backend.pack_into(portable, target)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.portable_tensors().items()})

    def _load_from_state_dict(  # type: ignore[override]
        self, state: dict, prefix: str, metadata: dict, strict: bool, missing: list, unexpected: list, errors: list
    ) -> None:
        expected = self.expected_tensors()
        given = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        missing.extend(prefix + name for name in expected if name not in given)
        unexpected.extend(prefix + name for name in given if name not in expected)
        found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in given.items()}
        if found == expected:
            self.fill(given)
        elif found:
            errors.append(f"{prefix[:-1]} is {self.format.name} and needs {expected}, but was given {found}")


def _pad_rows(tensor: Tensor) -> Tensor:
    missing = -len(tensor) % formats.PAD
    return torch.cat([tensor, tensor.new_zeros((missing, *tensor.shape[1:]))]) if missing else tensor


class _Differentiable(torch.autograd.Function):
    """Gradients reach the input, as through the dequantized weight. The weight itself is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: PackedWeight, expert: int) -> Tensor:
        ctx.weight, ctx.expert = weight, expert
        return weight.multiply(x, expert).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient @ ctx.weight.dequantize(ctx.expert).to(gradient), None, None


def dotted(path: str, name: str) -> str:
    """The full name of a module's member. The root's path is empty."""
    return f"{path}.{name}".lstrip(".")


def set_member(root: nn.Module, name: str, value: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(root.get_submodule(owner), leaf, value)


def install(owner: nn.Module, name: str, source: Source, flipped: bool) -> None:
    """Put a view of `source` in place of the parameter `name`."""
    owner._parameters.pop(name, None)
    vars(owner)[name] = WeightView(source, flipped)
    if len(source.shape) == 3 and hasattr(owner, "config"):
        owner.config._experts_implementation = EXPERTS  # type: ignore[union-attr]
    if isinstance(source, PackedWeight):
        owner.add_module(name + SUFFIX, source)


def uninstall(owner: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner._modules.pop(name + SUFFIX, None)
    vars(owner).pop(name, None)
    if parameter.ndim == 3 and hasattr(owner, "config"):
        owner.config._experts_implementation = "eager"  # type: ignore[union-attr]
    owner._parameters[name] = parameter
    for other in [key for key in owner._parameters if key != name]:  # the weight comes first, as it did
        owner._parameters[other] = owner._parameters.pop(other)


def views(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, WeightView]]:
    """Each converted weight: its module's path, that module, its parameter's name, and the view."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in list(vars(module).items()):
            if isinstance(value, WeightView):
                yield path, module, name, value


def packed(module: nn.Module, name: str = "weight") -> PackedWeight | None:
    source = getattr(vars(module).get(name), "source", None)
    return source if isinstance(source, PackedWeight) else None


def _run_experts(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Transformers' batched form indexes the stacks by each choice. That copies float weights, but not packed ones."""
    if packed(experts, "gate_up_proj" if experts.has_gate else "up_proj") and packed(experts, "down_proj"):
        return ALL_EXPERTS_FUNCTIONS["batched_mm"](experts, *args, **kwargs)
    return type(experts).forward.__wrapped__(experts, *args, **kwargs)


ALL_EXPERTS_FUNCTIONS.register(EXPERTS, _run_experts)


def packed_bytes(model: nn.Module) -> int:
    storages = {module.storage for module in model.modules() if isinstance(module, PackedWeight)}
    return sum(storage.matrix.nbytes for storage in storages)


def float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What `state_dict` holds besides the converted weights."""
    return {
        dotted(path, name): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
