"""Give single modules our behaviour, and route the stacks' and towers' calls.

Each becomes an instance of a subclass of its own class, under the same name. Transformers' classes are never changed,
and no reference cycle keeps a deleted model's weights alive.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from lowbit.hf import forward, towers
from lowbit.hf.families import Unsupported
from lowbit.hf.fast_path import FastPath


class Subclassed:
    """The base of the mixins below. `stock_class` is what the instance was before."""

    stock_class: type
    mixins: tuple[type, ...]

    def __reduce_ex__(self, protocol: object) -> tuple:
        return _blank, (self.stock_class, self.mixins), self.__getstate__()


@functools.cache
def _subclass(stock: type, mixins: tuple[type, ...]) -> type:
    namespace = {
        "stock_class": stock,
        "mixins": mixins,
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
    }
    if FastStack in mixins:  # transformers inspects its signature
        namespace["forward"] = functools.wraps(stock.forward)(lambda self, *a, **k: self.routed_forward(a, k))  # type: ignore[attr-defined]
        namespace["positional_names"] = tuple(inspect.signature(stock.forward).parameters)[1:]  # type: ignore[attr-defined]
    return type(stock.__name__, (*mixins, stock), namespace)


def _blank(stock: type, mixins: tuple[type, ...]) -> object:
    return object.__new__(_subclass(stock, mixins))


def mix_in(module: Any, mixin: type) -> None:
    stock: Any = getattr(module, "stock_class", type(module))
    module.__class__ = _subclass(stock, (*getattr(module, "mixins", ()), mixin))


def restore_class(module: nn.Module) -> None:
    if isinstance(module, Subclassed):
        module.__class__ = module.stock_class
        for name in ("lowbit_fast_path", "lowbit_conversion", "lowbit_draft"):
            vars(module).pop(name, None)


class FastStack(Subclassed):
    """A decoder stack, such as `LlamaModel`, whose `forward` runs on the engine."""

    lowbit_fast_path: FastPath
    positional_names: tuple[str, ...]

    def stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop(forward.PREFILL, None)
        return self.stock_class.forward(self, *args, **kwargs)  # type: ignore[attr-defined]

    @torch.compiler.disable
    def routed_forward(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            engine = kwargs.get(forward.PREFILL) or self.lowbit_fast_path.engine(self)
            return forward.forward(self, engine, dict(zip(self.positional_names, args), **kwargs))
        except Unsupported as reason:
            self.lowbit_fast_path.note(reason)
        return self.stock_forward(*args, **kwargs)


class FastTowerLayer(Subclassed):
    """A layer of a vision tower."""

    lowbit_fast_path: towers.TowerPath

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.lowbit_fast_path.forward(self, super().forward, *args, **kwargs)  # type: ignore[misc]


def fast_stacks(model: nn.Module) -> list[FastStack]:
    return [module for module in model.modules() if isinstance(module, FastStack)]
