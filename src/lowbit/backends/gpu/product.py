"""The general tier's matmul. A small model waits for Python, so a call must cost no more of it than torch's own does."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional
from triton.runtime import driver

from lowbit.backends.base import Product
from lowbit.backends.gpu import launch
from lowbit.backends.gpu.launch.products import MANY_TOKENS
from lowbit.backends.gpu.replay import Replay
from lowbit.backends.gpu.target import Launch
from lowbit.formats import Matrix

if TYPE_CHECKING:
    from lowbit.backends.gpu import GpuBackend

REPLAYS = 256  # kept for each shape of layer


class GpuProduct(Product):
    """Layers of the same shape and format share their replays, so only the first of them meets a new input size."""

    backend: "GpuBackend"

    def __init__(self, backend: "GpuBackend", matrix: Matrix) -> None:
        super().__init__(backend, matrix)
        self._replays = backend.replays.setdefault((matrix.format, matrix.parts, matrix.columns), {})
        self._addresses = [tensor.data_ptr() for tensor in matrix.tensors().values()]
        self._index, kind = matrix.device.index, matrix.format.dtype
        self._floats = None if kind is None else matrix.codes.view(kind)[: self.rows, : matrix.columns]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        if self._index is None:  # in the interpreter
            return self._launch(x, bias)
        if driver.active.get_current_device() != self._index:
            with self.backend.selected():
                return self(x, bias)
        stream = driver.active.get_current_stream(self._index)
        x_at, bias_at = x.data_ptr(), 0 if bias is None else bias.data_ptr()
        bias_kind = None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.get_device())
        key = (x.shape, x.dtype, x.get_device(), x_at % 16, bias_kind, bias_at % 16, stream)
        known = self._replays.get(key)
        if known is None:
            return self._launch(x, bias, stream, key)
        replay, shape, arrivals_at = known
        out = x.new_empty(shape)
        replay(x_at, out.data_ptr(), bias_at, arrivals_at, *self._addresses)
        return out

    def _launch(self, x: Tensor, bias: Tensor | None, stream: int = 0, key: tuple | None = None) -> Tensor:
        backend, matrix = self.backend, self.linear.matrix
        fits = bias is None or (bias.shape, bias.stride(), bias.device) == ((self.rows,), (1,), x.device)
        if not fits or x.device != backend.device:
            return super().__call__(x, bias)
        if self._floats is not None and x.dtype == self._floats.dtype and x.numel() >= MANY_TOKENS * matrix.columns:
            return functional.linear(x, self._floats, None if bias is None else bias.to(x.dtype))
        out, arrivals = x.new_empty((*x.shape[:-1], self.rows)), backend.arrivals(stream)
        log: list[Launch] = []
        target = replace(backend.target, log=log if key else None)
        rows = x.view(-1, matrix.columns), out.view(-1, self.rows)
        launch.linear(target, rows[0], self.linear, None, rows[1], arrivals=arrivals, bias=bias)
        if key:
            if len(self._replays) >= REPLAYS:
                self._replays.clear()
            replay = Replay(log, [x, out, bias, arrivals, *matrix.tensors().values()], stream)
            self._replays[key] = replay, tuple(out.shape), arrivals.data_ptr()
        return out
