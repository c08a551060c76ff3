"""A weight that stays in its file until it is used.

Transformers loads these as it would any tensors: it renames, casts, stacks and ties them. None of that reads them, and
what a later operation reads lasts only as long as its result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")


class Piece(Protocol):
    """Some rows of a matrix."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice) -> Tensor: ...


@dataclass(frozen=True)
class Contents:
    matrices: tuple[tuple[Piece, ...], ...]  # each as its pieces, one below the other
    dtype: torch.dtype
    is_stack: bool = False
    flipped: bool = False  # the tensor is the transpose of the matrices


class Stored(Tensor):
    contents: Contents

    @staticmethod
    def __new__(cls, contents: Contents) -> "Stored":
        pieces = contents.matrices[0]
        sides = sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]
        shape = (*[len(contents.matrices)] * contents.is_stack, *(sides[::-1] if contents.flipped else sides))
        # It has no memory. Zero strides make `contiguous`, which comes before any kernel, read it.
        stored = Tensor._make_wrapper_subclass(cls, shape, [0] * len(shape), dtype=contents.dtype, device=CPU)
        stored.contents = contents
        return stored

    @staticmethod
    def of(piece: Piece, dtype: torch.dtype) -> "Stored":
        return Stored(Contents(((piece,),), dtype))

    def _with(self, **changes: Any) -> "Stored":
        return Stored(replace(self.contents, **changes))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stored({tuple(self.shape)}, {self.dtype})"

    def read(self, rows: slice = slice(None)) -> Tensor:
        """The values, from some rows of each matrix. They may keep the file open."""
        matrices = [_read_rows(pieces, rows).to(self.dtype) for pieces in self.contents.matrices]
        values = torch.stack(matrices) if self.contents.is_stack else matrices[0]
        return values.mT if self.contents.flipped else values

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = SHORTCUTS[func](*args, **kwargs) if func in SHORTCUTS else None
        if result is not None:
            return result
        args, kwargs = tree_map_only(Stored, Stored.read, (args, kwargs))
        return func(*args, **kwargs)


def _read_rows(pieces: Sequence[Piece], rows: slice) -> Tensor:
    start, stop, _ = rows.indices(sum(piece.shape[0] for piece in pieces))
    found = []
    for piece in pieces:
        if start < piece.shape[0] and stop > 0:
            found.append(piece[max(start, 0) : min(stop, piece.shape[0])])
        start, stop = start - piece.shape[0], stop - piece.shape[0]
    return found[0] if len(found) == 1 else torch.cat(found or [pieces[0][:0]])


# Each of these gives None for a call that it does not cover.


def _cast(weight: Stored, dtype: torch.dtype | None = None, device: Any = None, **_: object) -> Tensor | None:
    stays = device is None or device == CPU
    return weight._with(dtype=dtype) if stays and dtype is not None and dtype.is_floating_point else None


def _select(weight: Stored, dim: int, index: int) -> Tensor | None:
    if not weight.contents.is_stack or dim != 0:
        return None
    return weight._with(matrices=(weight.contents.matrices[index],), is_stack=False)


def _unbind(weight: Stored, dim: int = 0) -> list | None:
    return (
        [_select(weight, 0, index) for index in range(len(weight))] if weight.contents.is_stack and dim == 0 else None
    )


def _slice(
    weight: Stored, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor | None:
    is_rows = dim == 0 and step == 1 and not (weight.contents.is_stack or weight.contents.flipped)
    return weight.read(slice(start, end)) if is_rows else None


def _transpose(weight: Stored, first: int, second: int) -> Tensor | None:
    is_flip = {first % weight.ndim, second % weight.ndim} == {weight.ndim - 2, weight.ndim - 1}
    return weight._with(flipped=not weight.contents.flipped) if is_flip else None


def _clone(weight: Stored, **_: object) -> Tensor:
    """Each reading is a copy of its own. Transposed experts can wait, as kernels take them one at a time."""
    return weight._with() if weight.contents.is_stack and weight.contents.flipped else weight.read().contiguous()


def _are_alike(tensors: Sequence[Tensor], sizes: Callable[[torch.Size], object]) -> bool:
    is_plain = all(isinstance(x, Stored) and not x.contents.flipped for x in tensors)
    return is_plain and len({(x.dtype, sizes(x.shape)) for x in tensors}) == 1


def _stack(tensors: Sequence[Stored], dim: int = 0) -> Tensor | None:
    if dim != 0 or tensors[0].ndim != 2 or not _are_alike(tensors, tuple):
        return None
    return tensors[0]._with(matrices=tuple(x.contents.matrices[0] for x in tensors), is_stack=True)


def _cat(tensors: Sequence[Stored], dim: int = 0) -> Tensor | None:
    if dim not in (-2, tensors[0].ndim - 2) or not _are_alike(tensors, lambda shape: (shape[:-2], shape[-1])):
        return None
    return tensors[0]._with(matrices=tuple(sum(parts, ()) for parts in zip(*(x.contents.matrices for x in tensors))))


aten = torch.ops.aten
SHORTCUTS: dict[object, Callable[..., Any]] = {
    aten.alias.default: Stored._with,
    aten.detach.default: Stored._with,
    aten._to_copy.default: _cast,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.slice.Tensor: _slice,
    aten.transpose.int: _transpose,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.clone.default: _clone,
}
