"""The GPU backend: Triton kernels on the portable layout, but for 8-bit codes, which it keeps as signed values."""

import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
import triton
from torch import Tensor

from lowbit.backends.base import CHUNK, Backend, Limits, Product, Program, Step
from lowbit.backends.gpu import kernels, launch
from lowbit.backends.gpu.product import ExpertProduct, GpuProduct, Lookup
from lowbit.backends.gpu.program import GpuProgram
from lowbit.backends.gpu.replay import Lane
from lowbit.backends.gpu.target import Target
from lowbit.backends.operations import CacheShape, Linear
from lowbit.formats import Format, Matrix


class GpuBackend(Backend):
    is_asynchronous = True
    search_chunk = 2 * CHUNK  # with fewer, quantizing waits for Python

    def __init__(self, device: torch.device, target: Target | None = None) -> None:
        super().__init__(device)
        self.target = target or Target.of(device)
        self.name = f"gpu ({self.target.name})"
        _hash_kernels()
        self.has_others = torch.accelerator.device_count() > 1  # devices, one of which may be the current one
        self.replays: dict[tuple, dict] = {}  # by the shape and format of a layer
        self.lanes: dict[int, Lane] = {}  # by stream

    def selected(self) -> AbstractContextManager:
        """Triton launches on the current device."""
        return nullcontext() if self.target.is_interpreted else torch.accelerator.device_index(self.device.index)

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def quantize(self, weights: Sequence[Tensor], format: Format, channel_scales: Tensor | None) -> Matrix:
        return _flip_signs(super().quantize(weights, format, channel_scales))

    def pack_into(self, matrix: Matrix, target: Matrix) -> None:
        super().pack_into(matrix, target)
        _flip_signs(target)

    def unpack(self, matrix: Matrix) -> Matrix:
        return _flip_signs(matrix.map(Tensor.clone, ["codes"])) if matrix.format.bits == 8 else matrix

    def linear(self, x: Tensor, linear: Linear, width: int | None = None) -> Tensor:
        out = x.new_empty((len(x), width or linear.width))
        with self.selected():
            launch.linear(self.target, x.contiguous(), linear, None, out)
        return out

    def product(self, matrix: Matrix) -> Product:
        return GpuProduct(self, matrix)

    def expert_product(self, matrix: Matrix) -> Callable[[Tensor, Tensor], Tensor] | None:
        return ExpertProduct(self, matrix)

    def lookup(self, table: Matrix, ids: Tensor) -> Tensor:
        rows = Lookup(self, table)(ids.long(), None)
        return rows if table.columns == table.width else rows[:, : table.columns]

    def record(self, step: Step, width: int, cache: CacheShape, max_tokens: int = 512) -> Program:
        return GpuProgram(self, step, width)

    def staged(self, numbers: list[int]) -> Tensor:
        """In host memory that the device can copy from by itself."""
        staged = torch.empty(len(numbers), dtype=torch.int64, device="cpu", pin_memory=not self.target.is_interpreted)
        struct.pack_into(f"{len(numbers)}q", staged.numpy().data, 0, *numbers)  # several times faster than torch.tensor
        return staged

    def upload(self, numbers: list[int]) -> Tensor:
        return self.staged(numbers).to(self.device, non_blocking=True)

    def start_reading(self, tokens: Tensor) -> Callable[[], list[int]]:
        if tokens.is_cpu:
            return tokens.tolist
        copy, done = tokens.to("cpu", non_blocking=True), torch.accelerator.current_stream(tokens.device).record_event()

        def read() -> list[int]:
            done.synchronize()
            return copy.tolist()

        return read

    def measure_limits(self) -> Limits | None:
        if self.device.type != "cuda":
            return None
        data = torch.ones(1 << 28, dtype=torch.float32, device=self.device)
        square = torch.randint(-127, 128, (8192, 8192), dtype=torch.int8, device=self.device)
        with self.selected():
            read, multiply = (
                triton.testing.do_bench(work, return_mode="min") / 1e3
                for work in (data.sum, lambda: torch._int_mm(square, square.T))
            )
        return Limits(data.nbytes / read, 2 * 8192**3 / multiply)


def _hash_kernels() -> None:
    """Triton's key for a kernel depends on which were hashed before it, so a fixed order keeps its disk cache valid."""
    for module in (kernels.attention, kernels.decode, kernels.experts, kernels.inputs, kernels.matmul):
        for value in vars(module).values():
            if isinstance(value, triton.JITFunction):
                hash(value)


def _flip_signs(matrix: Matrix) -> Matrix:
    """In place. The tensor cores can then read the codes straight from shared memory."""
    if matrix.format.bits == 8:
        matrix.codes.bitwise_xor_(128)
    return matrix
