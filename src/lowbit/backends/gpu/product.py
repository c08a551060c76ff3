"""The general tier's calls. A small model waits for Python, so each has to cost as little of it as torch's own."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional
from triton.runtime import driver

from lowbit.backends.base import Product
from lowbit.backends.gpu import launch
from lowbit.backends.gpu.replay import Lane, Replay
from lowbit.backends.gpu.target import Launch, Target
from lowbit.backends.operations import Linear
from lowbit.formats import Matrix

if TYPE_CHECKING:
    from lowbit.backends.gpu import GpuBackend

REPLAYS = 256  # kept for each shape of layer


class Replayed(ABC):
    """Matrices of one shape and format share their replays, so only the first of them meets a new size of input."""

    def __init__(self, backend: "GpuBackend", matrix: Matrix) -> None:
        self._backend, self._matrix, self._index = backend, matrix, backend.device.index
        self._replays = backend.replays.setdefault((type(self), matrix.format, matrix.parts, matrix.columns), {})
        self._addresses = [tensor.data_ptr() for tensor in matrix.tensors().values()]

    def __call__(self, x: Tensor, extra: Tensor | None) -> Tensor:
        x = x.contiguous()
        if self._index is None:  # in the interpreter
            return self._first_call(x, extra, 0, None)
        if self._backend.has_others and driver.active.get_current_device() != self._index:
            with self._backend.selected():
                return Replayed.__call__(self, x, extra)
        stream = driver.active.get_current_stream(self._index)
        x_at, extra_at = x.data_ptr(), 0 if extra is None else extra.data_ptr()
        extra_kind = None if extra is None else (extra.shape, extra.stride(), extra.dtype, extra.get_device())
        key = (x.shape, x.dtype, x.get_device(), x_at % 16, extra_kind, extra_at % 16, stream)
        known = self._replays.get(key)
        if known is None:
            return self._first_call(x, extra, stream, key)
        replay, shape, dtype = known
        out = x.new_empty(shape, dtype=dtype)
        replay(x_at, out.data_ptr(), extra_at, *self._addresses)
        return out

    def _first_call(self, x: Tensor, extra: Tensor | None, stream: int, key: tuple | None) -> Tensor:
        backend = self._backend
        lane = backend.lanes.get(stream) or Lane(backend.device, stream)
        log: list[Launch] = []
        # What a caller's CUDA graph captures has not run, so a new lane's counters are not yet zero.
        if key and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            lane, target = backend.lanes.setdefault(stream, lane), replace(backend.target, log=log)
        else:
            target = backend.target
        out = self._launch(target, x, extra, lane)
        given = [x, out, extra, *self._matrix.tensors().values()]
        if log and (extra is None or extra.data_ptr() != x.data_ptr()):  # a replay knows tensors by their addresses
            if len(self._replays) >= REPLAYS:
                self._replays.clear()
            self._replays[key] = Replay(log, given, lane), tuple(out.shape), out.dtype
        return out

    @abstractmethod
    def _launch(self, target: Target, x: Tensor, extra: Tensor | None, lane: Lane) -> Tensor:
        """A new contiguous result, from launches on `target` alone."""


class GpuProduct(Replayed, Product):
    def __init__(self, backend: "GpuBackend", matrix: Matrix) -> None:
        Replayed.__init__(self, backend, matrix)
        Product.__init__(self, backend, matrix)
        kind = matrix.format.dtype
        self._floats = None if kind is None else matrix.codes.view(kind)[: self.rows, : matrix.columns]

    def _first_call(self, x: Tensor, bias: Tensor | None, stream: int, key: tuple | None) -> Tensor:
        fits = bias is None or (bias.shape, bias.stride(), bias.device) == ((self.rows,), (1,), x.device)
        if not fits or x.device != self.backend.device:
            return Product.__call__(self, x, bias)
        if self._floats is not None and x.dtype == self._floats.dtype and x.numel() >= launch.MANY_TOKENS * x.shape[-1]:
            return functional.linear(x, self._floats, None if bias is None else bias.to(x.dtype))
        return super()._first_call(x, bias, stream, key)

    def _launch(self, target: Target, x: Tensor, bias: Tensor | None, lane: Lane) -> Tensor:
        out = x.new_empty((*x.shape[:-1], self.rows))
        launch.linear(
            target, x.view(-1, x.shape[-1]), self.linear, None, out.view(-1, self.rows),
            arrivals=lane.arrivals, bias=bias, counters=lane.counters,
        )  # fmt: skip
        return out


class ExpertProduct(Replayed):
    def __call__(self, x: Tensor, chosen: Tensor | None) -> Tensor:
        assert chosen is not None
        device, experts = self._backend.device, len(self._matrix.parts)
        return super().__call__(x.to(device), chosen.to(device) % experts).to(x.device)  # kernels check no bounds

    def _launch(self, target: Target, x: Tensor, chosen: Tensor | None, lane: Lane) -> Tensor:
        assert chosen is not None
        out = x.new_empty((len(x), self._matrix.parts[0]))
        choices = launch.list_choices(target, chosen, len(x), [self._matrix])
        launch.linear(target, x, Linear(self._matrix), None, out, choices=choices)
        return out


class Lookup(Replayed):
    def _launch(self, target: Target, ids: Tensor, _: Tensor | None, lane: Lane) -> Tensor:
        return launch.lookup(target, self._matrix, ids)
