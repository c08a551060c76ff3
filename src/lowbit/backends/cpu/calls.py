"""Bind matrices and buffers to the kernels that both tiers use."""

from dataclasses import dataclass
from types import SimpleNamespace

from torch import Tensor

from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.kernel import Call
from lowbit.backends.cpu.kernels import inputs, matmul, strip
from lowbit.backends.cpu.kernels.lookup import lookup as lookup_rows
from lowbit.backends.cpu.kernels.products import code_offset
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

    def columns(self, start: int, width: int) -> "Rows":
        return Rows(self.data[:, start : start + width], self.count)


def prepared_shape(isa: Isa, matrix: Matrix, tokens: int) -> tuple[int, int]:
    """Of the bytes that hold a matmul's input."""
    kind = inputs.input_kind(isa, matrix.format)
    return tokens + strip.MAX_TILE_ROWS, inputs.PreparedRow.stride(kind, matrix.width)


def prepare(isa: Isa, x: Rows, norm: Norm | None, matrix: Matrix | None, out: Tensor | int, stride: int) -> Call:
    """As the input of `matrix`, or else as float32."""
    assert matrix is None or x.width == matrix.width
    return inputs.prepare(
        isa,
        norm and ("layer" if norm.centred else "rms"),
        inputs.input_kind(isa, matrix.format) if matrix else "float32",
        scratch=4 * x.width,
        count=x.count,
        x=x.data,
        x_stride=x.stride,
        out=out,
        out_stride=stride,
        width=norm.width if norm else x.width,
        eps=norm and norm.eps,
        weight=norm and norm.weight,
        bias=norm and norm.bias,
        channel_scales=matrix and matrix.channel_scales,
        order=matrix and matrix.order,
        code_offset=matrix and code_offset(isa, matrix.format),
    )


def multiply(
    isa: Isa, prepared: Tensor, linear: Linear, out: Rows, accumulate: bool = False, runs: Tensor | None = None
) -> Call:
    """With `runs`, the matrix's parts are experts."""
    matrix = linear.matrix
    return matmul.matmul(
        isa,
        strip.Variant(
            matrix.format, linear.activation, linear.gated, linear.scale != 1 or bool(linear.cap), runs is not None
        ),
        scratch=matmul.scratch_bytes(isa, matrix.format, matrix.width),
        count=out.count,
        x=prepared,
        x_stride=prepared.stride(0),
        matrix=matrix if runs is None else matrix.part(0),
        out=SimpleNamespace(
            data=out.data,
            stride=out.stride,
            width=out.width,
            accumulates=accumulate,
            bias=linear.bias,
            scale=linear.scale,
            cap=linear.cap,
        ),
        runs=runs,
    )


def linear(
    isa: Isa, x: Rows, linear: Linear, norm: Norm | None, prepared: Tensor, out: Rows, accumulate: bool
) -> list[Call]:
    assert out.width == linear.width or (padded(out.width) == linear.width and not accumulate)
    return [
        prepare(isa, x, norm, linear.matrix, prepared, prepared.stride(0)),
        multiply(isa, prepared, linear, out, accumulate),
    ]


def lookup(isa: Isa, table: Matrix, ids: Tensor | int, out: Rows) -> Call:
    assert out.width == table.width and not table.format.reorders
    return lookup_rows(
        isa,
        table.format,
        count=out.count,
        ids=ids,
        table=table,
        channel_scales=table.channel_scales,
        last_row=table.parts[0] - 1,
        out=out.data,
        out_stride=out.stride,
    )
