"""Convert a model in place."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import backends, formats
from lowbit.hf import calibrate, offload, residency, targets
from lowbit.hf.imported import keep, methods
from lowbit.hf.model import Conversion, adopt, conversion_of
from lowbit.hf.options import KV_CACHE_BITS, Options
from lowbit.hf.packed import packed, views
from lowbit.hf.placement import Placement, automatic, connect, device_of
from lowbit.hf.stored import Stored
from lowbit.hf.subclasses import fast_stacks


def convert(
    model: nn.Module,
    options: Options,
    dtype: torch.dtype | None = None,
    placement: Placement | None = None,
    is_fresh: bool = False,
) -> nn.Module:
    """Convert `model`, casting what stays in float to `dtype`, and move it to `placement` if there is one.

    Unless it `is_fresh` from its checkpoint, it is a caller's own, and all weights are checked before any changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. To load by name, use from_pretrained."
        )
    if next(views(model), None) is not None:
        earlier, cache_bits = conversion_of(model), getattr(_text_config(model), KV_CACHE_BITS, 16)
        if earlier is not None and (earlier.low_bit, cache_bits) == (options.low_bit, options.kv_cache_bits):
            return model
        raise ValueError("This model is already in low-bit weights. Load the float model again to change its format.")
    if settings := methods.settings_of(getattr(model, "config", None)):
        raise ValueError(
            f"This model is already quantized with {settings['quant_method']}. Load it with lowbit.transformers."
        )
    with torch.inference_mode(False), torch.no_grad():
        devices = offload.take_back(model)
        if devices is not None and placement is None:
            placement = automatic(model, options.bits, None, devices)
        jobs = _plan(model, options, dtype, placement, is_fresh)
        settle_floats(model, {id(target.parameter) for job in jobs for target in job.targets}, dtype, placement)
        finish(model, options, _run(model, jobs, options))
    return model


def _run(model: nn.Module, jobs: list[calibrate.Job], options: Options) -> str | None:
    """Weights that another tool has quantized keep their codes, unless a narrower or a float format is asked for."""
    bits, asked = keep.fewest_bits(model), options.format
    keeps = bits is not None and (asked is None or (asked.is_integer and asked.bits >= bits))
    rounded_twice = []
    # Packing takes several bytes a weight for a moment, so the tables go first, while the rest takes none.
    for index, job in enumerate(sorted(jobs, key=lambda job: not job.targets[0].is_table)):
        imported = [target for target in job.targets if keep.matrices_of(target.weight)]
        if imported and keeps:
            note = f"kept in the checkpoint's codes, which {asked.name} would only round again" if asked else ""
            keep.keep(imported, job.backend.device, job.dtype, note)
            if index % calibrate.JOBS_PER_TRIM == 0:
                residency.trim_heap()
            job.targets = [target for target in job.targets if target not in imported]
        elif imported and job.format.is_integer:
            rounded_twice.append(job)
    problem = calibrate.run(model, [job for job in jobs if job.targets])
    for weight in (weight for job in rounded_twice for weight in job.results):
        weight.note = "rounded twice, as the checkpoint was quantized already; its float original would lose less"
    return problem


def finish(model: nn.Module, options: Options, problem: str | None = None) -> None:
    """The last steps, for a model whose weights have been converted or restored."""
    if options.cpu_embedding:
        _keep_embedding_on_cpu(model)
    config = _text_config(model)
    if config is not None:
        vars(config).pop(KV_CACHE_BITS, None)
        if options.kv_cache_bits != 16:
            setattr(config, KV_CACHE_BITS, options.kv_cache_bits)
    adopt(model, Conversion(options.low_bit, options.fast_path, problem))
    if options.kv_cache_bits != 16 and not fast_stacks(model):
        warnings.warn("kv_cache_bits has no effect, as this model runs without the fast path.", stacklevel=2)


def _text_config(model: nn.Module) -> Any:
    config = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None  # type: ignore[union-attr]


def copy_for_converting(model: Any) -> Any:
    """A deep copy, but for the weights that `convert` will only read."""
    shared = [target.parameter for stack in targets.choose(model, ()) for target in stack]
    with torch.inference_mode(False):
        return copy.deepcopy(model, {id(parameter): parameter for parameter in shared})


def _plan(
    model: nn.Module, options: Options, dtype: torch.dtype | None, placement: Placement | None, is_fresh: bool
) -> list[calibrate.Job]:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} has no data: it is on the meta device. Load the model's weights first.")

    def home(target: targets.Target) -> torch.device:
        return device_of(placement, target.places[0].path) if placement else target.weight.device

    def format(target: targets.Target) -> formats.Format:
        usual = target.format(options.format)
        return formats.resolve("sym_int8") if options.mixed_precision and target.is_table and usual.bits < 8 else usual

    stacks = [
        [target for target in stack if all(options.selects(place.path) for place in target.places)]
        for stack in targets.choose(model, options.skipped)
    ]
    jobs = [
        calibrate.Job(stack, format(stack[0]), backends.for_device(home(stack[0])), dtype)
        for stack in filter(None, stacks)
    ]
    converted = {id(target.parameter) for job in jobs for target in job.targets}
    for name, parameter in model.named_parameters():
        if id(parameter) not in converted:
            calibrate.check_finite(name, parameter)
    for job in () if is_fresh else jobs:
        for target in job.targets:
            calibrate.checked_power(target, job.format, job.backend)
            residency.release_pages(target.parameter)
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
                    must_copy = device is not None or isinstance(parameter, Stored) or parameter.is_inference()
                    copies[id(parameter)] = nn.Parameter(_values(parameter).to(device, cast, copy=must_copy), False)
                module._parameters[name] = copies[id(parameter)]
        for name, buffer in module._buffers.items():
            if buffer is not None:
                cast = dtype if buffer.is_floating_point() and "inv_freq" not in name else None
                module._buffers[name] = _values(buffer).to(device, cast, copy=True)
    del originals
    for module in model.modules() if dtype is not None else ():
        if hasattr(getattr(module, "config", None), "dtype"):
            module.config.dtype = dtype  # type: ignore
    connect(model.eval(), placement or {})


def _values(tensor: Tensor) -> Tensor:
    return tensor.read().contiguous() if isinstance(tensor, Stored) else tensor.data


def _keep_embedding_on_cpu(model: nn.Module) -> None:
    """A table that is tied to the head goes where the model goes, since the head reads all of it for every token."""
    multiplied = {packed(module) for module in model.modules() if not isinstance(module, nn.Embedding)}
    for module in model.modules():
        table = packed(module)
        if table is not None and table not in multiplied:
            table.stays_on_cpu = True
            table.storage.move(torch.device("cpu"))
