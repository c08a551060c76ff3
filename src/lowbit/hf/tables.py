"""Let transformers resize a converted embedding and head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowbit import formats
from lowbit.formats import Matrix
from lowbit.formats.transform import random_signs
from lowbit.hf.packed import PackedWeight, Storage, install, packed, uninstall, views


@contextmanager
def in_float(model: Any) -> Iterator[None]:
    """Within this, the tables are float parameters. Rows that are left as they were get their old codes back.

    A table in another tool's format is rounded anew, to 8 bits.
    """
    before = [packed(table) if table is not None else None for table in _tables(model)]
    floats = {weight: nn.Parameter(weight.dequantize(), False) for weight in before if weight is not None}
    for _, owner, name, view in list(views(model)):
        if isinstance(view.source, PackedWeight) and view.source in floats:
            uninstall(owner, name, floats[view.source])
    try:
        yield
    finally:
        for old, table in zip(before, _tables(model)):
            parameter = table._parameters.get("weight") if old is not None else None
            if old is None or parameter is None:
                continue
            with torch.inference_mode(False):
                new = PackedWeight(_resized(old.storage, parameter.data), 0, old.dtype, old.calibrated)
            new.stays_on_cpu, new.output_device = old.stays_on_cpu, old.output_device
            for owner in [module for module in model.modules() if module._parameters.get("weight") is parameter]:
                install(owner, "weight", new, flipped=False)


def _resized(old: Storage, weight: Tensor) -> Storage:
    backend, format = old.backend, old.matrix.format
    if format.is_imported:
        signs = random_signs(weight.shape[1], backend.device)
        return Storage(backend.quantize([weight], formats.for_tables(format), signs), backend)
    before, after = (
        backend.unpack(old.matrix),
        backend.unpack(backend.quantize([weight], format, old.matrix.channel_scales)),
    )
    kept = min(len(weight), *before.parts)
    for name, tensor in after.tensors(Matrix.ROW_FIELDS).items():
        tensor[:kept] = getattr(before, name)[:kept]
    return Storage.of(after, backend.device)


def _tables(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]
