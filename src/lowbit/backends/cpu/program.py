"""Record a step as a list of kernel calls over fixed buffers, and replay it."""

import math
import struct
import weakref
from collections import defaultdict
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lowbit.backends.base import Program, Step
from lowbit.backends.cpu import calls
from lowbit.backends.cpu.calls import Rows
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.kernel import Call
from lowbit.backends.cpu.jit.language import CACHE_LINE, LANES
from lowbit.backends.cpu.kernels import attention as attention_kernels
from lowbit.backends.cpu.kernels import heads as head_kernels
from lowbit.backends.cpu.kernels import softmax
from lowbit.backends.cpu.kernels.inputs import copy_rows
from lowbit.backends.cpu.memory import Arena
from lowbit.backends.cpu.team import Plan
from lowbit.backends.operations import Attention, Batch, Linear, Norm, Rotary
from lowbit.formats import Matrix, padded

# The rows of the integer table that tells the kernels about the batch. All but the last are indexed by token or run.
FIELDS = IDS, POSITIONS, SLOTS, VISIBLE, TABLES, KEPT, RUN_STARTS, SCALARS = range(8)
TOKEN_COUNT, KEPT_COUNT, RUN_COUNT, SPLITS, PARTIALS = range(5)

SPREAD_TOKENS = 16  # up to this many tokens, the splits of a long context go to different threads


class CpuProgram(Program):
    def __init__(self, isa: Isa, step: Step, width: int) -> None:
        self._fields = np.zeros((len(FIELDS), self.max_tokens + 1), np.int64)
        self._rows = [row.data for row in self._fields]
        recorder = Recorder(isa, self._fields, self.max_tokens)
        result = step(recorder).data[:, :width]
        self._results = cache(lambda rows: result[:rows])
        self._plan, self._embeddings = Plan(recorder.calls), recorder.given_embeddings
        self._run_tokens, self._state_floats = recorder.run_tokens, recorder.state_floats
        self._partials = np.empty(0, np.float32)

    def __call__(self, batch: Batch, inputs: Tensor) -> Tensor:
        fields, tokens, kept = self._fields, len(batch.positions), len(batch.kept)
        if self._embeddings is None:
            struct.pack_into(f"{tokens}q", self._rows[IDS], 0, *inputs.tolist())
        else:
            self._embeddings[:tokens].copy_(inputs)
        tables, runs = batch.table_addresses(), batch.run_starts(self._run_tokens)
        splits = -(-max(batch.visible) // attention_kernels.SPLIT) if tokens <= SPREAD_TOKENS else 1
        if splits > 1 and len(self._partials) < tokens * splits * self._state_floats:
            self._partials = np.empty(2 * tokens * splits * self._state_floats, np.float32)
            fields[SCALARS, PARTIALS] = self._partials.ctypes.data
        scalars = (tokens, kept, len(runs) - 1, splits)
        # Between steps the caches are cold, and then `struct` costs a fraction of numpy's assignments.
        for field, values in enumerate(
            (batch.positions, batch.slots, batch.visible, tables, batch.kept, runs, scalars), POSITIONS
        ):
            struct.pack_into(f"{len(values)}q", self._rows[field], 0, *values)
        self._plan.run()
        return self._results(kept)


class Recorder:
    """The operations, as calls appended to a list. A buffer is used again once the step has let go of it."""

    def __init__(self, isa: Isa, fields: np.ndarray, max_tokens: int) -> None:
        self.calls: list[Call] = []
        self.given_embeddings: Tensor | None = None
        self.run_tokens, self.state_floats = max_tokens, 0
        self._isa, self._max_tokens, self._arena = isa, max_tokens, Arena()
        self._fields = [row.ctypes.data for row in fields]
        self._tokens = self._scalar(TOKEN_COUNT)
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self._shared: dict[object, Tensor] = {}

    def _scalar(self, index: int) -> int:
        return self._fields[SCALARS] + 8 * index

    def _buffer(self, width: int) -> Tensor:
        # One cache line between rows keeps a tile's rows out of the same cache sets.
        return self._arena.zeros((self._max_tokens, width + LANES), torch.float32)[:, :width]

    def _rows(self, width: int, count: int) -> Rows:
        rows = Rows(self._free[width].pop() if self._free[width] else self._buffer(width), count)
        weakref.finalize(rows, self._free[width].append, rows.data)
        return rows

    def _temporary(self, purpose: object, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that only one operation needs at a time. Parts that are never written stay zero."""
        if (purpose, shape) not in self._shared:
            self._shared[purpose, shape] = self._arena.zeros(shape, dtype)
        return self._shared[purpose, shape]

    def embeddings(self, width: int) -> Rows:
        given = self._buffer(padded(width))
        self.given_embeddings = given[:, :width]
        # A copy, since a NaN that reached the padding of the given rows would never leave it.
        x = self._rows(padded(width), self._tokens)
        self._copy(given, torch.arange(self._max_tokens, device="cpu"), x, add=False)
        return x

    def lookup(self, table: Matrix) -> Rows:
        x = self._rows(padded(table.columns), self._tokens)
        self.calls.append(calls.lookup(self._isa, table, self._fields[IDS], x))
        return x

    def add_positions(self, x: Rows, table: Tensor) -> Rows:
        self._copy(table, self._fields[POSITIONS], x, add=True)
        return x

    def keep(self, x: Rows) -> Rows:
        out = self._rows(x.width, self._scalar(KEPT_COUNT))
        self._copy(x.data, self._fields[KEPT], out, add=False)
        return out

    def _copy(self, source: Tensor, indices: Tensor | int, out: Rows, add: bool) -> None:
        self.calls.append(
            copy_rows(
                self._isa,
                add,
                count=out.count,
                x=source,
                x_stride=source.stride(0),
                indices=indices,
                out=out.data,
                out_stride=out.stride,
                width=out.width,
            )
        )

    def norm(self, x: Rows, norm: Norm) -> Rows:
        # The same kernel as for a float matmul's input, which it writes one unused header line further on.
        out = self._rows(x.width, x.count)
        self.calls.append(calls.prepare(self._isa, x, norm, None, out.data.data_ptr() - CACHE_LINE, 4 * out.stride))
        return out

    def linear(self, x: Rows, linear: Linear, norm: Norm | None = None, residual: Rows | None = None) -> Rows:
        out = residual or self._rows(linear.width, x.count)
        prepared = self._temporary(
            "prepared", calls.prepared_shape(self._isa, linear.matrix, self._max_tokens), torch.uint8
        )
        self.calls += calls.linear(self._isa, x, linear, norm, prepared, out, accumulate=residual is not None)
        return out

    def _turns(self, rotary: Rotary) -> Tensor:
        """The cosines and sines of the batch's positions, computed once for all layers that share them."""
        pairs = len(rotary.frequencies)
        shape = (self._max_tokens, 2 * pairs)
        is_new, turns = (rotary, shape) not in self._shared, self._temporary(rotary, shape, torch.float32)
        if is_new:
            self.calls.append(
                head_kernels.angles(
                    self._isa,
                    count=self._tokens,
                    positions=self._fields[POSITIONS],
                    frequencies=rotary.frequencies,
                    pairs=pairs,
                    scale=rotary.scale,
                    out=turns,
                )
            )
        return turns

    def attention(self, qkv: Rows, attention: Attention, layer: int) -> Rows:
        heads = head_kernels.Heads(attention.head_dim, attention.heads // attention.kv_heads)
        self.run_tokens = min(self.run_tokens, softmax.tokens_per_task(heads))
        self.state_floats = max(self.state_floats, attention.heads * softmax.state_size(heads))
        width, rotary = attention.heads * attention.head_dim, attention.rotary
        out = Rows(
            self._temporary(width, (self._max_tokens, padded(width) + LANES), torch.float32)[:, :-LANES], qkv.count
        )
        common = {  # each kernel takes those that it names
            "count": self._tokens,
            "runs": self._scalar(RUN_COUNT),
            "splits": self._scalar(SPLITS),
            "partials": self._scalar(PARTIALS),
            "run_starts": self._fields[RUN_STARTS],
            "slots": self._fields[SLOTS],
            "visible": self._fields[VISIBLE],
            "tables": self._fields[TABLES],
            "queries": self._temporary("queries", (self._max_tokens, attention.heads, heads.query_words), torch.int32),
            "kv_heads": attention.kv_heads,
            "layer": layer,
            "window": attention.window or 2**31 - 1,
            "out": out.data,
            "out_stride": out.stride,
        }
        store = head_kernels.store_heads(
            self._isa,
            heads,
            len(rotary.frequencies) if rotary else 0,
            attention.query_norm is not None,
            qkv=qkv.data,
            qkv_stride=qkv.stride,
            key_column=attention.key_column,
            value_column=attention.value_column,
            turns=rotary and self._turns(rotary),
            query_norm=attention.query_norm and attention.query_norm.weight,
            key_norm=attention.key_norm and attention.key_norm.weight,
            eps=attention.query_norm.eps if attention.query_norm else 0,
            query_scale=attention.scale * math.log2(math.e),
            **common,
        )
        attend = attention_kernels.attend(self._isa, heads, scratch=attention_kernels.scratch_bytes(heads), **common)
        self.calls += [store, attend, attention_kernels.merge_splits(self._isa, heads, **common)]
        return out
