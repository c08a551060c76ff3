"""Random matrices in any format, our own or imported."""

import pytest
import torch

from lowbit import formats
from lowbit.formats import transform

IMPORTED = ["int4_g32_f16", "int4_g64_f32_offset_reordered", "int8_g32_f16", "int6_g32_f16_offset", "int3_g64_f16"]
OWN = [name for name in formats.FORMATS if name != "fp8_e4m3"]  # which is fp8


def each(names):
    return pytest.mark.parametrize("format", [formats.named(name) for name in names], ids=names)


def codes_like(format, weight):
    """Plain rounding, as other tools do it."""
    order = torch.randperm(weight.shape[1]) if format.reorders else None
    groups = formats.pad_columns(weight if order is None else weight[:, order]).unflatten(1, (-1, format.group_size))
    offsets = groups.mean(-1).to(format.scale_dtype).float() * format.has_offsets
    scales = ((groups - offsets[..., None]).abs().amax(-1) / (format.offset - 1)).to(format.scale_dtype).float()
    codes = ((groups - offsets[..., None]) / scales[..., None]).nan_to_num(0, 0, 0).round() + format.offset
    columns = weight.shape[1]
    count = -(-columns // format.group_size)
    codes = codes.flatten(1)[:, :columns].clamp(0, format.span).to(torch.uint8)
    return formats.Codes(codes, format.bits, format.group_size, scales[:, :count], offsets[:, :count], order)


def quantized(backend, format, *weights):
    if format.is_imported:
        parts = []
        for weight in weights:
            with torch.random.fork_rng(devices=[]):  # for the same order in each
                parts.append(codes_like(format, weight.float().cpu()))
        return backend.pack(formats.hold(parts))
    columns = weights[0].shape[1]
    scales = transform.balanced_scales(torch.rand(columns) + 0.1, torch.ones(columns))
    return backend.quantize(weights, format, scales.to(backend.device))
