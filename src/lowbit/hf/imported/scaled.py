"""compressed-tensors, and transformers' `fp8`: a layer is packed, int8 or fp8 codes, under a grid of scales."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lowbit.formats import Codes
from lowbit.hf.imported.pieces import Quantized, affine, misfit, unpack
from lowbit.hf.mapped import Found

LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
SCALES = (".weight_scale", ".weight_scale_inv")
# The kernels round inputs by their own rule, and the cache is our own.
UNUSED = tuple(f".{of}_{what}" for of in ("input", "output", "activation", *"qkv") for what in ("scale", "zero_point"))


def unreadable(settings: dict[str, Any]) -> str | None:
    if settings["quant_method"] == "fp8":
        return None
    if settings.get("transform_config"):
        return "transforms of its activations"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the {sparsity} layout"
    groups = (settings.get("config_groups") or {}).values()
    layouts = [group.get("format") or settings.get("format") for group in groups] or [settings.get("format")]
    return next((f"the {layout} layout" for layout in layouts if layout not in LAYOUTS), None)


def read(settings: dict[str, Any], found: Found) -> dict[str, Quantized]:
    """Takes the tensors of quantized layers out of `found`."""
    schemes = [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    blocks = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    sizes = [*(size for block in blocks for size in block or ()), *(scheme.get("group_size") for scheme in schemes)]
    widths = sorted({scheme["num_bits"] for scheme in schemes}) or [8]
    for name in [name for name in found if name.endswith(UNUSED)]:
        del found[name]
    pieces = {}
    for name in [name for name in found if name.endswith(SCALES)]:
        layer = name.rpartition(".")[0]
        parts = {x: found.pop(f"{layer}.weight{x}", None) for x in ("", "_packed", "_shape", "_zero_point", "_g_idx")}
        try:
            pieces[f"{layer}.weight"] = _layer(found.pop(name), parts, widths, sizes)
        except (AttributeError, TypeError, ValueError, StopIteration) as error:
            raise misfit(layer, settings["quant_method"]) from error
    return pieces


def _layer(scales: Any, parts: dict[str, Any], widths: list[int], sizes: list[int | None]) -> Quantized:
    packed, plain, zeros = parts["_packed"], parts[""], parts["_zero_point"]
    rows, columns = plain.shape if packed is None else parts["_shape"][...].tolist()
    is_float = packed is None and plain.dtype.is_floating_point
    if packed is None:
        bits = 8 if is_float else widths[-1]
    else:
        bits = next(bits for bits in widths if tuple(packed.shape) == (rows, -(-columns * bits // 32)))
    grid = (*scales.shape, 1, 1)[:2]
    bands, groups = (torch.arange(n) // _span(n, count, sizes) for n, count in zip((rows, columns), grid))
    if parts["_g_idx"] is not None and (parts["_g_idx"][...] >= 0).all():  # unused ones hold -1
        groups = parts["_g_idx"][...].long().clone()
    if groups.shape != (columns,) or groups.max() != grid[1] - 1 or bands.max() != grid[0] - 1:
        raise ValueError
    is_packed_zero = zeros is not None and zeros.dtype == torch.int32
    if zeros is not None and zeros[...].numel() != (-(-rows * bits // 32) if is_packed_zero else grid[0]) * grid[1]:
        raise ValueError

    def shifted(signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << (bits - 1))

    def decode(some: slice) -> Codes | Tensor:
        steps, points = scales[...].reshape(grid)[bands[some]].float(), None
        if is_float:
            return plain[some].float() * steps[:, groups]
        if zeros is not None:
            points = (unpack(zeros[...].T, bits).T if is_packed_zero else shifted(zeros[...].reshape(grid)))[
                bands[some]
            ]
        codes = shifted(plain[some]) if packed is None else unpack(packed[some], bits)[:, :columns]
        return affine(codes, bits, steps, points, groups)

    return Quantized("fp8" if is_float else f"int{bits}", bits, (rows, columns), decode)


def _span(length: int, count: int, stated: Iterable[int | None]) -> int:
    """How many rows or columns share one of `count` scales. The last may serve fewer."""
    return next((size for size in stated if size and size > 0 and -(-length // size) == count), -(-length // count))
