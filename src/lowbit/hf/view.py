"""What a converted module finds in place of its weight.

The stock modules keep their own `forward`. Their `weight` is a view that runs matmuls and lookups on the packed data,
so subclasses of `nn.Linear`, `Conv1D`s, scaled embeddings and stacked experts all work without being known here.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only


class Source(Protocol):
    """A weight of shape [rows, columns], or a stack of them, that is not held as a plain tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def device(self) -> torch.device: ...

    def multiply(self, x: Tensor, expert: int, bias: Tensor | None = None) -> Tensor:
        """[..., columns] to [..., rows], in the type of `x`."""

    def multiply_chosen(self, x: Tensor, experts: Tensor) -> Tensor:
        """Each row of `x` by its own expert."""

    def lookup(self, ids: Tensor) -> Tensor: ...

    def read(self, expert: int | None) -> Tensor:
        """The values, for an operation that has no kernel."""


def multiply_in_turn(source: Source, x: Tensor, experts: Tensor) -> Tensor:
    """`multiply_chosen`, an expert at a time."""
    ranked, order = experts.sort()
    used, counts = ranked.unique_consecutive(return_counts=True)
    inputs, out = x[order].split(counts.tolist()), x.new_empty((len(x), source.shape[1]))
    results = [source.multiply(rows, expert) for expert, rows in zip(used.tolist(), inputs)]
    return out.index_copy_(0, order, torch.cat(results)) if results else out


READ_ONLY = "A low-bit weight cannot be changed in place. Change the float model, or lowbit.dequantize(model), instead."
METADATA = {"__get__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "is_floating_point", "is_complex"}


@lru_cache
def _blank(*shape: int) -> Tensor:
    """Code that gets past `__torch_function__` reads NaN, rather than plausible numbers."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan, dtype=torch.float32, device="cpu").expand(shape)


class WeightView(Tensor):
    source: Source
    flipped: bool  # its last two dimensions are [columns, rows]
    is_stack: bool
    expert: int | Tensor | None  # one of a stack, or a new stack by index

    @staticmethod
    def __new__(cls, source: Source, flipped: bool = False, expert: int | Tensor | None = None) -> "WeightView":
        *stack, rows, columns = source.shape
        if expert is not None:
            stack = [len(expert)] if isinstance(expert, Tensor) else []
        blank = _blank(*stack, *((columns, rows) if flipped else (rows, columns)))
        view = Tensor._make_subclass(cls, blank)
        view.source, view.flipped, view.is_stack, view.expert = source, flipped, bool(stack), expert
        return view

    def __reduce_ex__(self, protocol: object) -> tuple:
        return WeightView, (self.source, self.flipped, self.expert)

    __deepcopy__ = None  # type: ignore[assignment]  # so that copying goes through `__reduce_ex__`

    dtype = property(lambda self: self.source.dtype)  # type: ignore[assignment]
    device = property(lambda self: self.source.device)  # type: ignore[assignment]
    is_cuda = property(lambda self: self.source.device.type == "cuda")  # type: ignore[assignment]
    is_cpu = property(lambda self: self.source.device.type == "cpu")  # type: ignore[assignment]
    mT = T = property(lambda self: WeightView(self.source, not self.flipped, self.expert))  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        raise RuntimeError(READ_ONLY)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({tuple(self.shape)}, {self.source})"

    def materialize(self) -> Tensor:
        expert = self.expert
        values = self.source.read(None)[expert] if isinstance(expert, Tensor) else self.source.read(expert)
        return values.mT if self.flipped else values

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in METADATA:
                return func(*args, **kwargs)
            result = KERNELS[name](*args, **kwargs) if name in KERNELS else None
            if result is not None:
                return result
            writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
            target = args[0] if args else kwargs.get("tensor")
            if (writes and isinstance(target, WeightView)) or isinstance(kwargs.get("out"), WeightView):
                raise RuntimeError(READ_ONLY)
            args, kwargs = tree_map_only(WeightView, WeightView.materialize, (args, kwargs))
            return func(*args, **kwargs)


torch._dynamo.config.nontraceable_tensor_subclasses.add(WeightView)  # torch.compile breaks its graph at each use

# Each of these gives None for a call that it does not cover.


def product(x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor | None:
    if not isinstance(weight, WeightView) or isinstance(x, WeightView) or weight.flipped != flipped or weight.is_stack:
        return None
    columns = weight.source.shape[-1]
    if not x.ndim or x.shape[-1] != columns or not x.is_floating_point():
        raise ValueError(f"This layer takes {columns} floats a token, but got {x.dtype} of shape {tuple(x.shape)}.")
    return weight.source.multiply(x, weight.expert or 0, bias)  # type: ignore[arg-type]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return product(input, weight, bias, flipped=False)


def _matmul(input: Tensor, other: Tensor, **options: object) -> Tensor | None:
    if options:
        return None
    if isinstance(input, WeightView) and input.ndim == 2 and other.ndim > 1:
        transposed = product(other.mT, input, None, flipped=False)
        return None if transposed is None else transposed.mT.contiguous()
    return product(input, other, None, flipped=True)


def _bmm(input: Tensor, mat2: Tensor, **options: object) -> Tensor | None:
    if options or input.ndim != 3 or mat2.ndim != 3 or (len(input), input.shape[2]) != mat2.shape[:2]:
        return None
    for weight, x, axis in ((input, mat2, 2), (mat2, input, 1)):
        if isinstance(weight, WeightView) and isinstance(weight.expert, Tensor):
            if weight.flipped != (axis == 1) or x.shape[axis] != 1 or isinstance(x, WeightView):
                return None
            return weight.source.multiply_chosen(x.squeeze(axis), weight.expert).unsqueeze(axis)
    if not isinstance(mat2, WeightView) or not mat2.flipped:
        return None
    return torch.stack([product(x, _index(mat2, expert), None, flipped=True) for expert, x in enumerate(input)])  # type: ignore


def _addmm(bias: Tensor, mat1: Tensor, mat2: Tensor, **options: object) -> Tensor | None:
    return None if options else product(mat1, mat2, bias, flipped=True)


def _embedding(input: Tensor, weight: Tensor, *_: object, max_norm: float | None = None, **__: object) -> Tensor | None:
    if not isinstance(weight, WeightView) or weight.flipped or max_norm is not None:
        return None
    check_ids(input, len(weight))
    return weight.source.lookup(input.flatten()).view(*input.shape, weight.shape[1])


def _index(weight: Tensor, index: object) -> Tensor | None:
    if not isinstance(weight, WeightView) or weight.ndim != 3 or weight.expert is not None:
        return None
    dimensions = index.ndim if isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64) else None
    if type(index) is int or dimensions == 0:
        return WeightView(weight.source, weight.flipped, range(len(weight))[index])  # type: ignore[call-overload]
    return WeightView(weight.source, weight.flipped, index) if dimensions == 1 else None  # type: ignore[arg-type]


def _transpose(weight: Tensor, dim0: int = 0, dim1: int = 1) -> Tensor | None:
    return weight.mT if {dim0 % weight.ndim, dim1 % weight.ndim} == {weight.ndim - 2, weight.ndim - 1} else None


def _to(weight: Tensor, *wanted: object, **options: object) -> Tensor | None:
    is_there = all(isinstance(x, torch.dtype | torch.device) and x in (weight.dtype, weight.device) for x in wanted)
    return weight if is_there and isinstance(weight, WeightView) and not options else None


KERNELS: dict[str, Callable[..., Tensor | None]] = {
    functional.linear.__name__: _linear,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "addmm": _addmm,
    "bmm": _bmm,
    "embedding": _embedding,
    "__getitem__": _index,
    "t": _transpose,
    "transpose": _transpose,
    "to": _to,
    "float": lambda weight, **options: _to(weight, torch.float32, **options),
    "detach": lambda weight: weight,
}


def check_ids(ids: Tensor, vocabulary: int) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"Token ids must be int64 or int32, not {ids.dtype}.")
    if ids.numel():
        values = (ids.flatten() if ids.numel() <= 256 else torch.stack(ids.aminmax())).tolist()
        lowest, highest = min(values), max(values)
        if lowest < 0 or highest >= vocabulary:
            raise IndexError(
                f"Token id {lowest if lowest < 0 else highest} is outside the model's vocabulary of {vocabulary}. "
                "Use the model's own tokenizer, or call model.resize_token_embeddings after adding tokens."
            )
