"""Bind matrices and buffers to the kernels that both tiers use."""

from dataclasses import dataclass

from torch import Tensor

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.kernel import Call
from lowbit.backends.cpu.kernels import inputs, matmul, weights
from lowbit.backends.operations import Linear, Norm
from lowbit.formats import Matrix, padded


@dataclass(frozen=True, eq=False)
class Rows:
    """Padded float32 rows, and the address of the number of them that are in use."""

    data: Tensor
    count: int

    @property
    def stride(self) -> int:
        return self.data.stride(0)

    @property
    def width(self) -> int:
        return self.data.shape[1]


def prepared_shape(matrix: Matrix, tokens: int) -> tuple[int, int]:
    """Of the bytes that hold a matmul's input."""
    return tokens + matmul.MAX_TILE_ROWS, inputs.PreparedRow.stride(matrix.format, padded(matrix.columns))


def prepare(
    isa: Isa, x: Rows, norm: Norm | None, channel_scales: Tensor | None, out: Tensor | int, stride: int
) -> Call:
    return inputs.prepare(
        isa,
        norm and ("layer" if norm.centred else "rms"),
        channel_scales is not None,
        scratch=4 * x.width,
        count=x.count,
        x=x.data,
        x_stride=x.stride,
        out=out,
        out_stride=stride,
        width=norm.width if norm else x.width,
        eps=norm.eps if norm else 0,
        weight=norm and norm.weight,
        bias=norm and norm.bias,
        channel_scales=channel_scales,
    )


def linear(
    isa: Isa, x: Rows, linear: Linear, norm: Norm | None, prepared: Tensor, out: Rows, accumulate: bool
) -> list[Call]:
    matrix, stride = linear.matrix, prepared.stride(0)
    assert x.width == padded(matrix.columns) and out.width == linear.width
    product = matmul.matmul(
        isa,
        matmul.Variant(matrix.format, linear.activation, linear.gated),
        scratch=matmul.scratch_bytes(matrix.format, x.width),
        count=x.count,
        x=prepared,
        x_stride=stride,
        codes=matrix.codes,
        group_scales=matrix.group_scales,
        row_scales=matrix.row_scales,
        bias=linear.bias,
        rows=matrix.rows,
        columns=x.width,
        out=out.data,
        out_stride=out.stride,
        accumulate=int(accumulate),
    )
    return [prepare(isa, x, norm, matrix.channel_scales, prepared, stride), product]


def lookup(isa: Isa, table: Matrix, ids: Tensor | int, out: Rows) -> Call:
    assert not table.format.has_group_scales
    return weights.lookup(
        isa,
        table.format,
        count=out.count,
        ids=ids,
        codes=table.codes,
        row_scales=table.row_scales,
        channel_scales=table.channel_scales,
        rows=table.parts[0],
        columns=out.width,
        out=out.data,
        out_stride=out.stride,
    )
