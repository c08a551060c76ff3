"""What a converted model gains: its routes, saving, moving and resizing."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from lowbit.hf import families, generate, shortcuts, tables, towers
from lowbit.hf.checkpoint.save import save
from lowbit.hf.families import Unsupported
from lowbit.hf.fast_path import FastPath
from lowbit.hf.generation import LowBitGeneration
from lowbit.hf.packed import packed_bytes, views
from lowbit.hf.subclasses import FastStack, FastTowerLayer, Subclassed, fast_stacks, mix_in


@dataclass(frozen=True)
class Conversion:
    low_bit: str | None
    fast_path: bool
    calibration_problem: str | None = None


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


def adopt(model: nn.Module, conversion: Conversion) -> None:
    """Give a model whose weights have been converted its routes."""
    for stack, _ in list(families.decoder_stacks(model)) if conversion.fast_path else ():
        stack.lowbit_fast_path = FastPath(model if families.headed_stack(model) is stack else None)
        mix_in(stack, FastStack)
    for layer in list(towers.layers(model)) if conversion.fast_path else ():
        layer.lowbit_fast_path = towers.TowerPath()
        mix_in(layer, FastTowerLayer)
    shortcuts.add_to(model)
    for base, mixin in (
        (nn.Module, LowBitModule),
        (PreTrainedModel, LowBitPreTrainedModel),
        (GenerationMixin, LowBitGeneration),
    ):
        if isinstance(model, base):
            mix_in(model, mixin)
    model.lowbit_conversion = conversion  # type: ignore[assignment]
    warm_up(model)


def conversion_of(model: nn.Module) -> Conversion | None:
    return next((module.lowbit_conversion for module in model.modules() if isinstance(module, LowBitModule)), None)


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
