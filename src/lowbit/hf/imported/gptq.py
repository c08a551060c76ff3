"""GPTQ and AWQ, which keep a layer as `qweight`, `qzeros` and `scales`, each with a column per output."""

from typing import Any

import torch
from torch import Tensor

from lowbit.formats import Codes
from lowbit.hf.imported.pieces import Quantized, affine, misfit, unpack
from lowbit.hf.mapped import Found

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies


def unreadable(settings: dict[str, Any]) -> str | None:
    if settings["quant_method"] == "gptq":
        layout = "marlin" if settings.get("is_marlin_format") else _layout(settings)
        return None if layout in ("gptq", "gptq_v2") else f"the {layout} layout"
    layout, backend = str(settings.get("version") or settings.get("format") or "gemm").lower(), settings.get("backend")
    if layout != "gemm" or backend == "llm-awq":
        return f"the {backend if layout == 'gemm' else layout} layout"
    return None if settings.get("bits", 4) == 4 else f"{settings['bits']} bits"


def _layout(settings: dict[str, Any]) -> str:
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def read(settings: dict[str, Any], found: Found) -> dict[str, Quantized]:
    """Takes the tensors of quantized layers out of `found`."""
    is_awq = settings["quant_method"] == "awq"
    if is_awq and (scaled := next((name for name in found if name.endswith(("act.scales", "gelu_impl.scales"))), None)):
        raise ValueError(
            f"This AWQ model scales its activations ({scaled}), which lowbit cannot. Use its float original."
        )
    pieces = {}
    for layer in [name.removesuffix(".qweight") for name in found if name.endswith(".qweight")]:
        tensors = [found.pop(f"{layer}.{name}", None) for name in ("qweight", "qzeros", "scales", "g_idx")]
        if any(x is None or len(x.shape) != 2 or 0 in x.shape for x in tensors[:3]):
            raise misfit(layer, "AWQ" if is_awq else "GPTQ")
        pieces[f"{layer}.weight"] = _awq(layer, *tensors[:3]) if is_awq else _gptq(layer, settings, *tensors)
    return pieces


def _gptq(layer: str, settings: dict[str, Any], words: Any, zeros: Any, scales: Any, stated_groups: Any) -> Quantized:
    """Words run down the inputs. Layers may differ in their bits, so the shapes say how many."""
    count, rows = scales.shape
    bits = zeros.shape[1] * zeros.dtype.itemsize * 8 // rows
    if not 2 <= bits <= 8 or words.shape[1] != rows or zeros.shape[0] != count:
        raise misfit(layer, "GPTQ")
    columns = words.shape[0] * words.dtype.itemsize * 8 // bits
    size = settings.get("group_size") or -1
    size = size if size > 0 and -(-columns // size) == count else -(-columns // count)
    groups = torch.arange(columns) // size if stated_groups is None else stated_groups[...].long().clone()
    if groups.shape != (columns,) or groups.min() < 0 or groups.max() >= count:
        raise misfit(layer, "GPTQ")
    missing = int(_layout(settings) == "gptq")  # its first version stores each zero less one

    def decode(some: slice) -> Codes | Tensor:
        points = unpack(zeros[...], bits)[:, :rows][:, some].T + missing & (1 << bits) - 1
        return affine(unpack(words[:, some].T, bits)[:, :columns], bits, scales[:, some].T, points, groups)

    return Quantized(f"{bits}-bit GPTQ", bits, (rows, columns), decode)


def _awq(layer: str, words: Any, zeros: Any, scales: Any) -> Quantized:
    """Words run along the outputs."""
    (count, rows), columns = scales.shape, words.shape[0]
    fits = words.shape[1] * 8 == rows and tuple(zeros.shape) == (count, rows // 8) and columns % count == 0
    if not fits or {words.dtype, zeros.dtype} != {torch.int32}:
        raise misfit(layer, "AWQ")

    def outputs(packed: Any, some: slice) -> Tensor:
        start, stop, _ = some.indices(rows)
        nibbles = unpack(packed[:, start // 8 : -(-stop // 8)].T[..., None], 4)  # [words, inputs, 8]
        return nibbles.mT[:, AWQ_NIBBLES].flatten(0, 1)[start % 8 :][: stop - start]

    def decode(some: slice) -> Codes | Tensor:
        groups = torch.arange(columns) // (columns // count)
        return affine(outputs(words, some), 4, scales[:, some].T, outputs(zeros, some), groups)

    return Quantized("AWQ", 4, (rows, columns), decode)
