"""Norms and lookups."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lowbit.backends.gpu.coding import coding_of, packed
from lowbit.backends.gpu.kernels import inputs
from lowbit.backends.gpu.target import Target
from lowbit.backends.operations import Norm
from lowbit.formats import Matrix


def normalise(
    target: Target,
    x: Tensor,
    norm: Norm | None,
    out: Tensor,
    scales: Tensor | None = None,
    matrix: Matrix | None = None,
    add: bool = False,
) -> None:
    size = next_power_of_2(out.shape[1])
    target.launcher(inputs.prepare, len(x))(
        x,
        norm and norm.weight,
        norm and norm.bias,
        matrix and matrix.channel_scales,
        matrix and matrix.order,
        out,
        scales,
        norm.eps if norm else 0.0,
        WIDTH=norm.width if norm else x.shape[1],
        COLUMNS=out.shape[1],
        SIZE=size,
        HALVED=matrix is not None and matrix.format.bits < 8,
        STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        ADDS=add,
        num_warps=min(32 if target.ptx else 16, max(1, size // 256)),
    )


def lookup(target: Target, table: Matrix, ids: Tensor) -> Tensor:
    out, size = ids.new_empty((len(ids), table.width), dtype=torch.float32), 512
    target.launcher(inputs.lookup, len(ids), cdiv(table.width, size))(
        ids, packed(table, by_words=False), table.channel_scales, out, table.parts[0] - 1,
        COLUMNS=table.width, CODING=coding_of(table.format), SIZE=size,
    )  # fmt: skip
    return out
