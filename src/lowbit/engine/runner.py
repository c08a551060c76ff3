"""Run a decoder's recorded steps on sequences."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.backends import Backend
from lowbit.backends.base import Program
from lowbit.backends.operations import Batch
from lowbit.engine.cache import BlockPool, Sequence
from lowbit.engine.decoder import Decoder


class Span(NamedTuple):
    """New tokens of one sequence."""

    sequence: Sequence
    positions: list[int]
    stored: list[bool] | None = None  # padding after a sequence's first token attends, but is not attended to
    drafted: int = 0  # this many of the last tokens are guesses, so the results before each of them are wanted too


class Engine:
    """Safe to share between threads. Callers check that token ids and positions are in range."""

    def __init__(self, decoder: Decoder, backend: Backend) -> None:
        self.decoder, self.backend = decoder, backend
        self.pool = BlockPool(backend, decoder.cache_shape)
        self._lock = threading.Lock()
        self._hidden = backend.record(decoder.hidden_step, decoder.width, decoder.cache_shape)
        self._logits = (
            backend.record(decoder.logits_step, decoder.vocabulary, decoder.cache_shape) if decoder.head else None
        )

    @property
    def has_head(self) -> bool:
        return self._logits is not None

    @property
    def max_rows(self) -> int:
        """The most sequences whose logits come from one step."""
        return self._logits.max_tokens if self._logits else 0

    def suits_logits(self, tokens: int) -> bool:
        """Whether `logits` takes that many tokens in as few steps as `hidden_states`."""
        return self.max_rows >= min(tokens, self._hidden.max_tokens)

    def warm_up(self) -> None:
        """Compile and capture all that later calls may need."""
        sample = self.decoder.sample()
        self._hidden.warm_up(sample.hidden_step)
        if self._logits:
            self._logits.warm_up(sample.logits_step)

    def hidden_states(self, spans: list[Span], embeddings: Tensor, last_only: bool = False) -> Tensor:
        """Float32 final states for the spans' flat embeddings: of every token, or of each span's last."""
        return self._run(self._hidden, spans, embeddings, last_only, Tensor.clone)

    def logits(self, spans: list[Span], inputs: Tensor, take: Callable[[Tensor], Tensor] = Tensor.clone) -> Tensor:
        """`take` of the float32 logits after each span, which it may overwrite but must not keep."""
        assert self._logits
        return self._run(self._logits, spans, inputs, True, take)

    def _run(
        self, program: Program, spans: list[Span], inputs: Tensor, last_only: bool, take: Callable[[Tensor], Tensor]
    ) -> Tensor:
        whole, limit = _flatten(spans, last_only), program.max_tokens
        if len(whole.positions) <= limit:
            with self._lock:
                result = take(program(whole, inputs))
        else:
            results = []
            for batch, chunk in zip(_split(whole, limit), inputs.split(limit)):
                with self._lock:
                    results.append(take(program(batch, chunk)))
            result = torch.cat(results)
        for span, stop in zip(spans, whole.starts[1:]):  # last, so that an interrupted call changes nothing
            span.sequence.length = whole.visible[stop - 1]
        return result


def _flatten(spans: list[Span], last_only: bool) -> Batch:
    batch = Batch([], [], [], [0], [], [])
    for sequence, positions, stored, drafted in spans:
        length = sequence.length
        if stored is None:
            batch.slots.extend(range(length, length + len(positions)))
            batch.visible.extend(range(length + 1, length + len(positions) + 1))
        else:
            visible = list(accumulate(stored, initial=length))[1:]
            batch.slots.extend(count - 1 if is_stored else -1 for count, is_stored in zip(visible, stored))
            batch.visible.extend(visible)
        sequence.reserve(batch.visible[-1] - length)
        batch.positions.extend(positions)
        batch.tables.append(sequence.table)
        stop = len(batch.positions)
        batch.kept.extend(range(stop - 1 - drafted if last_only else batch.starts[-1], stop))
        batch.starts.append(stop)
    return batch


def _split(batch: Batch, limit: int) -> Iterator[Batch]:
    for start in range(0, len(batch.positions), limit):
        stop = min(start + limit, len(batch.positions))
        first, last = bisect_right(batch.starts, start) - 1, bisect_left(batch.starts, stop)
        yield Batch(
            batch.positions[start:stop],
            batch.slots[start:stop],
            batch.visible[start:stop],
            [0, *(token - start for token in batch.starts[first + 1 : last]), stop - start],
            batch.tables[first:last],
            [token - start for token in batch.kept[bisect_left(batch.kept, start) : bisect_left(batch.kept, stop)]],
        )
