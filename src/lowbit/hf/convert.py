"""Convert a model in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from lowbit import backends, formats
from lowbit.hf import calibrate, targets
from lowbit.hf.model import Conversion, adopt, conversion_of
from lowbit.hf.packed import packed, views
from lowbit.hf.placement import Placement, connect, device_of


@dataclass(frozen=True)
class Options:
    low_bit: str | None = "sym_int4"  # None keeps each weight's own type
    fast_path: bool = True
    skipped: Sequence[str] = ()
    cpu_embedding: bool = False

    def __post_init__(self) -> None:
        if self.low_bit is not None:
            formats.resolve(self.low_bit)
        if isinstance(self.skipped, str) or not all(isinstance(name, str) for name in self.skipped):
            raise TypeError('modules_to_not_convert must be a list of module names, such as ["lm_head"].')


def convert(
    model: nn.Module, options: Options, dtype: torch.dtype | None = None, placement: Placement | None = None
) -> nn.Module:
    """Convert `model`, casting what stays in float to `dtype`.

    With a `placement`, the model is fresh from its checkpoint and nobody else holds its weights: it goes there,
    and their memory is given up as they are read.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. To load by name, use from_pretrained."
        )
    if next(views(model), None) is not None:
        earlier = conversion_of(model)
        if earlier is not None and earlier.low_bit == options.low_bit:
            return model
        raise ValueError("This model is already in low-bit weights. Load the float model again to change its format.")
    refuse_quantized(getattr(model, "config", None))
    is_disposable = placement is not None
    with torch.inference_mode(False), torch.no_grad():
        jobs = _plan(model, options, dtype, placement)
        settle_floats(model, {id(target.parameter) for job in jobs for target in job.targets}, dtype, placement)
        connect(model, placement or {})
        problem = calibrate.run(model.eval(), jobs, is_disposable)
        if options.cpu_embedding:
            keep_embedding_on_cpu(model)
        adopt(model, Conversion(options.low_bit, options.fast_path, problem))
    return model


def parse_dtype(given: torch.dtype | str | None) -> torch.dtype | str | None:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype not in (None, "auto", torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f'dtype must be float32, bfloat16, float16 or "auto", not {given!r}.')
    return dtype


def refuse_quantized(config: object) -> None:
    if hasattr(config, "bigdl_transformers_low_bit"):
        raise ValueError(
            "This is one of ipex-llm's pickled low-bit folders, which lowbit cannot read. Use its float original."
        )
    settings = getattr(config, "quantization_config", None)
    if settings is not None:
        method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
        raise ValueError(
            f"This model is already quantized with {method}, which lowbit cannot read. Use its float original."
        )


def _plan(
    model: nn.Module, options: Options, dtype: torch.dtype | None, placement: Placement | None
) -> list[calibrate.Job]:
    """The jobs. On a caller's own model, everything that could fail is checked before anything changes."""
    body = None if options.low_bit is None else formats.resolve(options.low_bit)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(
                f"{name} has no data: it is on the meta device or offloaded. Use lowbit's from_pretrained."
            )

    def home(target: targets.Target) -> torch.device:
        return device_of(placement, target.places[0].path) if placement else target.weight.device

    jobs = [
        calibrate.Job(stack, stack[0].format(body), backends.for_device(home(stack[0])), dtype)
        for stack in targets.choose(model, options.skipped)
    ]
    converted = {id(target.parameter) for job in jobs for target in job.targets}
    for name, parameter in model.named_parameters():
        if id(parameter) not in converted:
            calibrate.check_finite(name, parameter)
    for job in jobs if placement is None else ():
        for target in job.targets:
            calibrate.checked_power(target, job.format, job.backend)
    return jobs


def settle_floats(
    model: nn.Module, converted: set[int], dtype: torch.dtype | None, placement: Placement | None
) -> None:
    """Freeze, cast and move what stays in float. Copying frees it from a mapped file, and from inference mode."""
    copies: dict[int, nn.Parameter] = {}
    originals = list(model.parameters())  # alive, so that their ids stay unique
    for path, module in model.named_modules():
        device = device_of(placement, path) if placement else None
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in converted:
                if id(parameter) not in copies:
                    cast = dtype if parameter.is_floating_point() else None
                    must_copy = device is not None or parameter.is_inference()
                    copies[id(parameter)] = nn.Parameter(parameter.data.to(device, cast, copy=must_copy), False)
                module._parameters[name] = copies[id(parameter)]
        for name, buffer in module._buffers.items():
            if buffer is not None:
                cast = dtype if buffer.is_floating_point() and "inv_freq" not in name else None
                module._buffers[name] = buffer.to(device, cast, copy=True)
    del originals
    for module in model.modules() if dtype is not None else ():
        if hasattr(getattr(module, "config", None), "dtype"):
            module.config.dtype = dtype  # type: ignore


def keep_embedding_on_cpu(model: nn.Module) -> None:
    """A table that is tied to the head goes where the model goes, since the head reads all of it for every token."""
    multiplied = {packed(module) for module in model.modules() if not isinstance(module, nn.Embedding)}
    for module in model.modules():
        table = packed(module)
        if table is not None and table not in multiplied:
            table.stays_on_cpu = True
            table.storage.move(torch.device("cpu"))
