"""Keep an engine in step with a decoder stack's modules, and say when it cannot stand in for them."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, repeat
from operator import attrgetter, contains
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from lowbit.engine import Engine
from lowbit.hf import families, probe
from lowbit.hf.families import Unsupported
from lowbit.hf.packed import PackedWeight, packed


class Watch:
    """Notices changes to some modules. It holds their dictionaries, not the modules, and so forms no cycle."""

    def __init__(self, root: nn.Module, others: list[nn.Module]) -> None:
        inner = [*list(root.modules())[1:], *others]
        modules = [root, *inner]
        self._children = [module._modules for module in modules if module._modules]
        # The stock forward rewrites LongRoPE's buffer, which the step does not read.
        steady = [module for module in modules if getattr(module, "rope_type", None) != "longrope"]
        self._tensors = [held for module in steady for held in (module._parameters, module._buffers) if held]
        self._storages = [module.storage for module in inner if isinstance(module, PackedWeight)]
        called = [module for module in inner if not isinstance(module, PackedWeight)]
        self._attributes = [vars(module) for module in called]
        self._hooks = [hooks for module in called for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._hooks += [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        self._state = self._observe()
        self.devices = {x.device for x in self.tensors()} | {m.device for m in inner if isinstance(m, PackedWeight)}

    def tensors(self) -> list[Tensor]:
        return [x for x in chain.from_iterable(map(dict.values, self._tensors)) if x is not None]  # type: ignore

    def _observe(self) -> tuple[list, ...]:
        return (
            list(chain.from_iterable(map(dict.values, self._children))),  # type: ignore[arg-type]
            list(map(attrgetter("matrix"), self._storages)),
            [(x.data_ptr(), x.dtype, x.is_inference() or x._version) for x in self.tensors()],
        )

    def has_changed(self) -> bool:
        return self._observe() != self._state

    def check_undisturbed(self) -> None:
        """Raise if the modules themselves have to run."""
        for hooks in filter(None, self._hooks):
            # Transformers leaves its own hooks in place after use, and they then do nothing.
            if any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks.values()):
                raise Unsupported("a module has a forward hook")
        if any(map(contains, self._attributes, repeat("forward"))):
            raise Unsupported("a module's forward has been replaced")
        if torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), self.tensors())):
            raise Unsupported("a parameter needs gradients")


class FastPath:
    def __init__(self, owner: Any = None) -> None:
        self._owner = owner and weakref.ref(owner)  # the model that has the head, if the engine may include it
        self._lock = threading.RLock()
        self._watch: Watch | None = None
        self._head: nn.Module | None = None
        self._engine: Engine | str = ""
        self.fallbacks: dict[str, int] = {}  # calls that went to the general tier, by reason

    def __reduce__(self) -> tuple:
        return FastPath, (self._owner and self._owner(),)

    def forget(self) -> None:
        """Let go of the recorded steps, and of the weights and buffers that they hold."""
        with self._lock:
            self._watch, self._engine = None, ""

    def engine(self, stack: Any) -> Engine:
        """The engine for the stack as it now is, recorded again if need be."""
        with self._lock:
            if stack.training:
                raise Unsupported("the model is in training mode")
            owner = self._owner and self._owner()
            head = owner.get_output_embeddings() if owner else None
            if self._watch is None or head is not self._head or self._watch.has_changed():
                self.forget()
                watch = Watch(stack, [] if head is None else list(head.modules()))
                if len(watch.devices) > 1:
                    raise Unsupported("the model is spread over several devices")
                watch.check_undisturbed()  # or the probe would run the caller's hooks
                try:
                    with torch.inference_mode(False), torch.no_grad():
                        self._engine = _record(stack, head, stack.stock_forward)
                except Unsupported as reason:
                    self._engine = str(reason)
                self._watch, self._head = watch, head
            if isinstance(self._engine, str):
                raise Unsupported(self._engine)
            self._watch.check_undisturbed()
            return self._engine

    def note(self, reason: Unsupported) -> None:
        self.fallbacks[str(reason)] = self.fallbacks.get(str(reason), 0) + 1


def _record(stack: Any, head: nn.Module | None, stock_forward: Callable) -> Engine:
    family = families.family_of(stack)
    assert family is not None
    if not getattr(stack.config, "is_causal", True):
        raise Unsupported("attention is not causal")
    layers = getattr(stack, family.layers)
    if not layers:
        raise Unsupported("the model has no layers")
    try:
        decoder = family.read(stack)
    except (AttributeError, ValueError) as error:
        raise Unsupported(f"a module of the decoder has been replaced ({error})") from error
    weights = [module for module in layers.modules() if isinstance(module, PackedWeight)]
    backend = weights[0].storage.backend
    if any(weight.storage.backend is not backend for weight in weights):
        raise Unsupported("its layers were converted for different instruction sets")

    embedding = stack.get_input_embeddings()
    is_plain = type(embedding) is nn.Embedding or type(embedding).__name__.endswith("TextScaledWordEmbedding")
    table = packed(embedding) if is_plain else None
    output = packed(head) if head is not None and getattr(head, "stock_class", type(head)) is nn.Linear else None
    if output and output.storage.backend is backend:
        is_inside = table is not None and table.storage.backend is backend and output.shape[0] <= table.shape[0]
        decoder = replace(
            decoder,
            head=family.adjust_head(families.read_linear(head), stack.config),
            embedding=table.storage.matrix if table and is_inside else None,
            embedding_scale=float(getattr(embedding, "embed_scale", 1)),
        )
    engine = Engine(decoder, backend)
    engine.warm_up()  # first, since it compiles the probe's kernels too, and on several cores
    with torch.autocast(backend.device.type, enabled=False):
        probe.check(decoder, backend, stack, layers, stock_forward)
    return engine
