"""Run a step as launches over a padded batch, captured as one CUDA graph per size."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from lowbit.backends.base import Program, Step
from lowbit.backends.gpu import launch
from lowbit.backends.gpu.launch import BatchTensors
from lowbit.backends.gpu.target import Launch, Target
from lowbit.backends.operations import Attention, Batch, Linear, Mixture, Norm, Rotary
from lowbit.formats import Matrix, pad_columns, padded

if TYPE_CHECKING:
    from lowbit.backends.gpu import GpuBackend

SIZES = (1, 16, 32, 64, 128, 256, 384, 512, 640, 768, 1024, 1536, 2048, 3072, 4096)
RESULT_BYTES = 96 << 20  # bounds the tokens of a step that gives logits
ROW_FLOATS = 4 << 20  # bounds steps above 1,024 tokens, which only a narrow model needs to fill the card
SPARE_RUNS = 16


class Shape(NamedTuple):
    """A batch's padded sizes."""

    tokens: int
    kept: int
    runs: int


class GpuProgram(Program):
    def __init__(self, backend: "GpuBackend", step: Step, width: int) -> None:
        self._backend, self._step, self._width = backend, step, width
        most = max(64, min(RESULT_BYTES // (4 * width), max(1024, ROW_FLOATS // width)))
        self.max_tokens = max(size for size in SIZES if size <= most)
        self._table = torch.zeros(
            len(BatchTensors._fields) * (self.max_tokens + 2), dtype=torch.int64, device=backend.device
        )
        self._arrivals = launch.new_arrivals(backend.device)
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        needs = Needs(backend.target)
        step(needs)
        self._run_tokens = needs.run_tokens
        self._inputs = torch.zeros(
            (self.max_tokens, *needs.input_shape), dtype=needs.input_dtype, device=backend.device
        )

    def warm_up(self, sample: Step) -> None:
        if self._backend.device.type != "cuda":
            return
        with self._backend.selected():
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(self._load, self.compile(sample)))
            self._capture(sample)

    def compile(self, sample: Step) -> set[CompiledKernel]:
        """All the kernels at once, on several cores."""
        target = replace(self._backend.target, only_compiles=True)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, triton.AsyncCompileMode(pool):
            for shape in self._usual_shapes():
                self._launch(sample, shape, target)
        log: list[Launch] = []
        for shape in self._usual_shapes():
            self._launch(sample, shape, replace(target, log=log))
        return {entry.kernel for entry in log}

    def _load(self, kernel: CompiledKernel) -> object:
        """Triton may have to build a launcher for it, with the C compiler."""
        with self._backend.selected():
            return kernel.run

    def _usual_shapes(self) -> list[Shape]:
        """The largest first, so that the others reuse its memory."""
        sizes = [size for size in reversed(SIZES) if size <= self.max_tokens]
        return list(dict.fromkeys(self._shape(size, kept, 1) for size in sizes for kept in (size, 1)))

    def _capture(self, sample: Step) -> None:
        stream, pool = self._backend.capture_stream, torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream(self._backend.device))
        with torch.cuda.stream(stream):
            for shape in self._usual_shapes():
                self._write(Batch([], [], [], [0], [], []), shape)
                self._launch(sample, shape)  # sets up cuBLAS, which a capture cannot do
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    result = self._launch(self._step, shape)
                finally:
                    graph.capture_end()
                graph.replay()  # the first replay uploads it
                self._graphs[shape] = graph, result
        stream.synchronize()
        torch.cuda.empty_cache()

    def __call__(self, batch: Batch, inputs: Tensor) -> Tensor:
        tokens, kept = len(batch.positions), len(batch.kept)
        shape = self._shape(tokens, kept, len(batch.tables))
        with self._backend.selected():
            self._write(batch, shape)
            self._inputs[:tokens].copy_(inputs)
            if shape in self._graphs:
                graph, result = self._graphs[shape]
                graph.replay()
            else:
                result = self._launch(self._step, shape)
        return result[:kept, : self._width]

    def _shape(self, tokens: int, kept: int, sequences: int) -> Shape:
        size = next(size for size in SIZES if size >= tokens)
        runs = size // self._run_tokens + SPARE_RUNS if size > 256 and sequences <= SPARE_RUNS else size
        return Shape(
            size, 1 if kept <= 1 and size > launch.SPLIT_TOKENS else size, runs if size > launch.SPLIT_TOKENS else 0
        )

    def _write(self, batch: Batch, shape: Shape) -> None:
        """Padding tokens are not stored and see nothing, and padding runs are empty."""
        runs = batch.run_starts(self._run_tokens) if shape.runs else []
        lists = (batch.positions, batch.slots, batch.visible, batch.table_addresses(), batch.kept, runs)
        numbers: list[int] = []
        for values, filler in zip(lists, (0, -1, 0, 0, 0, batch.starts[-1])):
            numbers += values + [filler] * (_stride(shape) - len(values))
        self._table[: len(numbers)].copy_(self._backend.staged(numbers), non_blocking=True)

    def _launch(self, step: Step, shape: Shape, target: Target | None = None) -> Tensor:
        lengths = (*[shape.tokens] * 4, shape.kept, shape.runs + 1)
        batch = BatchTensors(*(self._table[index * _stride(shape) :][:length] for index, length in enumerate(lengths)))
        with torch.autocast(self._backend.device.type, enabled=False):
            return step(
                GpuOperations(target or self._backend.target, batch, self._inputs[: shape.tokens], self._arrivals)
            )


def _stride(shape: Shape) -> int:
    """Of the table's lists. Triton compiles anew for a pointer that is not aligned to 16 bytes."""
    return padded(shape.tokens + 1, 2)


def _new_rows(x: Tensor, width: int, source: Linear | None) -> Tensor:
    """A long prompt's inner rows are bfloat16 if their `source` layer's inputs were rounded as coarsely."""
    is_narrow = source and source.matrix.format.dtype in (None, torch.bfloat16) and len(x) > launch.SPLIT_TOKENS
    return x.new_empty((len(x), width), dtype=torch.bfloat16 if is_narrow else torch.float32)


class Needs:
    """Runs a step on nothing, to learn what its input is and how attention cuts runs."""

    input_shape: tuple[int, ...] = ()
    input_dtype = torch.int64
    run_tokens = SIZES[-1]

    def __init__(self, target: Target) -> None:
        self._target = target

    def embeddings(self, width: int) -> None:
        self.input_shape, self.input_dtype = (width,), torch.float32

    def attention(self, qkv: None, attention: Attention, layer: int) -> None:
        self.run_tokens = min(self.run_tokens, launch.run_tokens(attention, self._target))

    def _ignore(self, *args: object, **kwargs: object) -> object:
        return self

    lookup = add_positions = linear = joined = mixture = norm = norm_columns = scale = keep = _ignore


class GpuOperations:
    """What happens once a step is left to torch."""

    def __init__(self, target: Target, batch: BatchTensors, inputs: Tensor, arrivals: Tensor) -> None:
        self._target, self._batch, self._inputs, self._arrivals = target, batch, inputs, arrivals
        self._turns: dict[Rotary | None, Tensor | None] = {None: None}
        self._visible: Tensor | None = batch.visible  # while the rows are still all the tokens'

    def embeddings(self, width: int) -> Tensor:
        return pad_columns(self._inputs).clone()

    def lookup(self, table: Matrix) -> Tensor:
        return launch.lookup(self._target, table, self._inputs)

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        return x.add_(table[self._batch.positions])

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def keep(self, x: Tensor) -> Tensor:
        self._visible = None
        return x if len(x) == 1 else x.index_select(0, self._batch.kept)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x) if residual is None else residual
        launch.normalise(self._target, x, norm, out, add=residual is not None)
        return out

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> Tensor:
        part = x[:, start : start + len(norm.weight)]
        launch.normalise(self._target, part, norm, part)
        return x

    def joined(self, x: Tensor, linears: Sequence[Linear], norm: Norm | None) -> Tensor:
        widths = [linear.width for linear in linears]
        out = _new_rows(x, sum(widths), linears[0])
        for linear, part in zip(linears, out.split(widths, 1)):
            launch.linear(self._target, x, linear, norm, part, arrivals=self._arrivals)
        return out

    def mixture(self, x: Tensor, mixture: Mixture, norm: Norm | None, shared: Tensor | None) -> Tensor:
        launch.mixture(self._target, x, mixture, norm, self.linear(x, mixture.router, norm), shared, self._visible)
        return x

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        out = residual
        if out is None:
            out = _new_rows(x, linear.width, linear if linear.activation else None)
        launch.linear(self._target, x, linear, norm, out, residual is not None, self._arrivals)
        return out

    def attention(self, qkv: Tensor, attention: Attention, layer: int) -> Tensor:
        rotary = attention.rotary
        if rotary is not None and rotary not in self._turns:
            self._turns[rotary] = launch.angles(self._target, self._batch.positions, rotary)
        return launch.attention(self._target, qkv, attention, layer, self._turns[rotary], self._batch)
