"""Route a converted model's calls.

Our instance, and its decoder stack, each become an instance of a subclass of their own class, under the same name.
Transformers' classes are never changed, and no reference cycle keeps a deleted model's weights alive.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from lowbit.hf import families, forward, generate, speculation, tables, towers
from lowbit.hf.checkpoint.save import save
from lowbit.hf.families import Unsupported
from lowbit.hf.fast_path import FastPath
from lowbit.hf.limits import check_prompt
from lowbit.hf.packed import packed_bytes, views


@dataclass(frozen=True)
class Conversion:
    low_bit: str | None
    fast_path: bool
    calibration_problem: str | None = None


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


def _mix_in(module: Any, mixin: type) -> None:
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


class LowBitModule(Subclassed):
    """Any converted module."""

    lowbit_conversion: Conversion

    def save_low_bit(self: Any, folder: str | os.PathLike) -> None:
        """Write a self-contained folder that `load_low_bit` and `from_pretrained` open on any device."""
        save(self, folder, self.lowbit_conversion.low_bit)

    def _apply(self: Any, fn: Callable, recurse: bool = True) -> Any:
        for stack in fast_stacks(self):
            stack.lowbit_fast_path.forget()
        home = next((view.device for *_, view in views(self)), None)
        with torch.inference_mode(False):
            try:
                super()._apply(fn, recurse)  # type: ignore[misc]
                warm_up(self)
            except torch.OutOfMemoryError as error:
                for stack in fast_stacks(self):
                    stack.lowbit_fast_path.forget()
                super()._apply(lambda x: x.to(home), recurse)  # type: ignore[misc]
                size = f"{packed_bytes(self) / 2**30:.1f} GiB"
                raise torch.OutOfMemoryError(
                    f"The device has no room for the model's {size}. It is still on {home}."
                ) from error
        if draft := getattr(self, "lowbit_draft", None):
            draft._apply(fn, recurse)
        return self


class LowBitPreTrainedModel(Subclassed):
    def _lowbit_weights(self: Any) -> Iterator[torch.Tensor]:
        """A model whose norms have no weights has no parameters left."""
        return chain(self.parameters(), (view for *_, view in views(self)))

    @property
    def device(self) -> torch.device:
        return next(self._lowbit_weights()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(weight.dtype for weight in self._lowbit_weights() if weight.is_floating_point())

    def save_pretrained(self: Any, save_directory: str | os.PathLike, **options: Any) -> None:
        if ignored := [
            name for name, value in options.items() if value and name not in ("safe_serialization", "is_main_process")
        ]:
            raise TypeError(f"A low-bit model is saved in lowbit's own layout, which takes no {ignored[0]}.")
        if options.get("is_main_process", True):
            self.save_low_bit(save_directory)

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        return super().get_memory_footprint(return_buffers) + packed_bytes(self)  # type: ignore[misc]

    def get_expanded_tied_weights_keys(self: Any, *args: Any, **kwargs: Any) -> dict[str, str]:
        """Converted weights are tied already, and `tie_weights` could not find them among the parameters."""
        converted = {f"{path}.{name}" for path, _, name, _ in views(self)}
        return {target: source for target, source in self.all_tied_weights_keys.items() if source not in converted}

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        with tables.in_float(self):
            super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]
        return self.get_input_embeddings()


class LowBitGeneration(Subclassed):
    lowbit_draft: Any = None

    def _prepare_generation_config(self: Any, *args: Any, lookahead: int | None = None, **kwargs: Any) -> Any:
        config, arguments = super()._prepare_generation_config(*args, **kwargs)  # type: ignore[misc]
        if lookahead is not None:
            config.lookahead = lookahead
        if speculation.lookahead_of(config) and config.num_beams > 1:
            raise ValueError("Beam search takes no drafts. Leave out lookahead or num_beams.")
        return config, arguments

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False  # the kernels are opaque to torch.compile, so it would only cost time

    def _prepare_cache_for_generation(
        self: Any, config: Any, arguments: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """A static cache is a means to speed, and the paged one is faster. Only a caller who gets it back can tell."""
        kind, name = config.cache_implementation, forward.CACHE_NAME
        is_ours_to_choose = kind in (None, "dynamic") or (kind == "static" and not config.return_dict_in_generate)
        is_fast = isinstance(self.base_model, FastStack) or speculation.own_stack(self) is not None
        if is_ours_to_choose and config.use_cache and arguments.get(name) is None and is_fast:
            arguments[name] = DynamicCache()
            return None
        return super()._prepare_cache_for_generation(config, arguments, *args, **kwargs)  # type: ignore[misc]

    def _validate_generated_length(self: Any, config: Any, input_ids_length: int, *args: Any) -> None:
        if input_ids_length and not self.config.is_encoder_decoder:
            check_prompt(self.config.get_text_config(), [input_ids_length])
        super()._validate_generated_length(config, input_ids_length, *args)  # type: ignore[misc]

    def _prepare_model_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_model_inputs(*args, **kwargs)  # type: ignore[misc]
        if prepared[0].numel() == 0:
            check_prompt(self.config, prepared[0].shape)
        return prepared

    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        call = (input_ids, logits_processor, stopping_criteria, generation_config)
        lookahead = speculation.lookahead_of(generation_config)
        wants_drafts = lookahead or (lookahead is None and self.lowbit_draft is not None)
        if wants_drafts and len(input_ids) > 1:
            for stack in fast_stacks(self):
                stack.lowbit_fast_path.note(Unsupported("generate made no drafts, as the batch has several rows"))
        if not synced_gpus and (loop := self._own_loop(call, self.lowbit_draft, streamer, model_kwargs)):
            return loop()
        options = {"synced_gpus": synced_gpus, "streamer": streamer, **model_kwargs}
        if wants_drafts and len(input_ids) == 1 and generation_config.use_cache:
            if self.lowbit_draft is None:
                generation_config.prompt_lookup_num_tokens = lookahead
            options |= {"inputs_tensor": input_ids, "assistant_model": self.lowbit_draft}
            return super()._assisted_decoding(*call, **options)  # type: ignore[misc]
        return super()._sample(*call, **options)  # type: ignore[misc]

    def _assisted_decoding(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        inputs_tensor: Any = None,  # transformers looks for this name
        assistant_model: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        call = (input_ids, logits_processor, stopping_criteria, generation_config)
        is_plain = len(input_ids) == 1 and not synced_gpus
        if is_plain and (loop := self._own_loop(call, assistant_model, streamer, model_kwargs)):
            return loop()
        return super()._assisted_decoding(  # type: ignore[misc]
            *call, synced_gpus, streamer, inputs_tensor, assistant_model, **model_kwargs
        )

    def _own_loop(self: Any, call: tuple, assistant: Any, streamer: Any, arguments: dict[str, Any]) -> Callable | None:
        """Our loop, ready to run, unless the call needs transformers'."""
        if (stack := speculation.own_stack(self)) is None:
            return None
        fast_path, (input_ids, processors, criteria, config) = stack.lowbit_fast_path, call
        arguments = {name: value for name, value in arguments.items() if name != "tokenizer"}  # the criteria have it
        try:
            engine = fast_path.engine(stack)
            generate.check_call(self, stack, engine, config.max_length - input_ids.shape[1], config, arguments)
            drafter = speculation.drafter_for(engine, input_ids, config, assistant)
        except Unsupported as reason:
            fast_path.note(Unsupported(f"generate ran transformers' loop, as {reason}"))
            return None
        return lambda: generate.generate(
            self, engine, drafter, input_ids, processors, criteria, config, streamer, arguments
        )


def adopt(model: nn.Module, conversion: Conversion) -> None:
    """Give a model whose weights have been converted its routes."""
    for stack, _ in list(families.decoder_stacks(model)) if conversion.fast_path else ():
        stack.lowbit_fast_path = FastPath(model if families.headed_stack(model) is stack else None)
        _mix_in(stack, FastStack)
    for layer in list(towers.layers(model)) if conversion.fast_path else ():
        layer.lowbit_fast_path = towers.TowerPath()
        _mix_in(layer, FastTowerLayer)
    for base, mixin in (
        (nn.Module, LowBitModule),
        (PreTrainedModel, LowBitPreTrainedModel),
        (GenerationMixin, LowBitGeneration),
    ):
        if isinstance(model, base):
            _mix_in(model, mixin)
    model.lowbit_conversion = conversion  # type: ignore[assignment]
    warm_up(model)


def attach_draft(model: nn.Module, draft: nn.Module) -> None:
    """Let a cheaper model with the same vocabulary draft for `generate`. It moves with the model, but is not saved."""
    if not isinstance(model, LowBitGeneration):
        raise ValueError(f"A draft model speeds up generate, which this {type(model).__name__} does not have.")
    vars(model)["lowbit_draft"] = draft  # not as a child module


def conversion_of(model: nn.Module) -> Conversion | None:
    return next((module.lowbit_conversion for module in model.modules() if isinstance(module, LowBitModule)), None)


def fast_stacks(model: nn.Module) -> list[FastStack]:
    return [module for module in model.modules() if isinstance(module, FastStack)]


def warm_up(model: Any) -> None:
    """Do now what the first call would have to."""
    if fast_stacks(model) and obstacle(model) is None and isinstance(model, GenerationMixin):
        generate.rehearse(model)
        for stack in fast_stacks(model):
            stack.lowbit_fast_path.fallbacks.clear()


def obstacle(model: nn.Module) -> str | None:
    """Why the decoder stacks cannot use the fast path, if so. Records their steps if need be."""
    try:
        with torch.no_grad():
            for stack in fast_stacks(model):
                stack.lowbit_fast_path.engine(stack)
    except Unsupported as reason:
        return str(reason)
    return None
