"""Choose tokens for rows that each have their own settings and seed, without waiting for the device."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowbit.backends import Backend

COLDEST = 1e-5  # a lower temperature is greedy


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # for tokens of the prompt or the answer
    presence_penalty: float = 0.0  # this and the next, for tokens of the answer
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # report the chosen token's, and this many of the best


class Logprobs(NamedTuple):
    """The model's own, before any setting has acted."""

    chosen: float
    best: list[tuple[int, float]]


class Constraint(Protocol):
    def allowed(self) -> Tensor:
        """Bool [vocabulary], on the CPU."""

    def accept(self, token: int) -> None: ...


class Chooser:
    """One sequence's settings, and what they remember. Its tensors are made when they are first needed."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        vocabulary: int,
        device: torch.device,
        seed: str | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.sampling, self.random, self._constraint = sampling, random.Random(seed), constraint
        self._prompt, self._vocabulary, self._device = prompt, vocabulary, device
        self._counts: Counter[int] = Counter()
        self._scales = sampling.repetition_penalty != 1
        self._counts_tokens = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._shifts = self._counts_tokens or bool(sampling.logit_bias)
        self.adjusts = self._scales or self._shifts or constraint is not None

    @cached_property
    def _factors(self) -> Tensor:
        seen = [token for token in set(self._prompt) if 0 <= token < self._vocabulary]
        return self._table(1, dict.fromkeys(seen, self.sampling.repetition_penalty))

    @cached_property
    def _offsets(self) -> Tensor:
        return self._table(0, self.sampling.logit_bias)

    def _table(self, usual: float, values: Mapping[int, float]) -> Tensor:
        table = np.full(self._vocabulary, usual, np.float32)
        table[list(values)] = list(values.values())
        return torch.from_numpy(table).to(self._device, non_blocking=True)

    def adjust(self, logits: Tensor) -> None:
        if self._scales:
            torch.where(logits < 0, logits * self._factors, logits / self._factors, out=logits)
        if self._shifts:
            logits += self._offsets
        if self._constraint:
            logits.masked_fill_(~self._constraint.allowed().to(self._device, non_blocking=True), -torch.inf)

    def accept(self, token: int) -> None:
        sampling = self.sampling
        if self._scales:
            self._factors[token].fill_(sampling.repetition_penalty)
        if self._counts_tokens:
            self._counts[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self._offsets[token].fill_(sampling.logit_bias.get(token, 0) - penalty)
        if self._constraint:
            self._constraint.accept(token)


class Chosen(NamedTuple):
    tokens: Tensor  # on the device
    read: Callable[[], list[tuple[int, Logprobs | None]]]  # waits for these tokens, and for no later work


def choose(choosers: Sequence[Chooser], logits: Tensor, backend: Backend) -> Chosen:
    """Overwrites `logits`. Each row's token depends on no other row, and takes one of its own random numbers."""
    reported = [row for row, chooser in enumerate(choosers) if chooser.sampling.logprobs is not None]
    drawn = [row for row, chooser in enumerate(choosers) if chooser.sampling.temperature >= COLDEST]
    logprobs = rows_of(logits, reported, backend).log_softmax(-1) if reported else logits
    for row, chooser in enumerate(choosers):
        if chooser.adjusts:
            chooser.adjust(logits[row])
    tokens = _sample([choosers[row] for row in drawn], rows_of(logits, drawn, backend), backend) if drawn else logits
    if len(drawn) < len(choosers):
        best = backend.argmax(logits)
        tokens = best.index_copy_(0, backend.upload(drawn), tokens) if drawn else best
    copies = []
    if reported:
        most = min(max(choosers[row].sampling.logprobs or 0 for row in reported), logits.shape[1])
        own = logprobs.gather(1, rows_of(tokens, reported, backend)[:, None])[:, 0]
        # Other backends have no way to wait for a copy.
        copies = [x.to("cpu", non_blocking=backend.is_asynchronous) for x in (own, *logprobs.topk(most))]
    read_tokens = backend.start_reading(tokens)

    def read() -> list[tuple[int, Logprobs | None]]:
        ids, details = read_tokens(), {}
        for row, own, values, others in zip(reported, *(x.tolist() for x in copies)):
            details[row] = Logprobs(own, list(zip(others, values))[: choosers[row].sampling.logprobs])
        return [(token, details.get(row)) for row, token in enumerate(ids)]

    return Chosen(tokens, read)


def rows_of(x: Tensor, rows: list[int], backend: Backend) -> Tensor:
    """`rows` is rising."""
    return x if len(rows) == len(x) else x.index_select(0, backend.upload(rows))


def _column(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")[:, None].to(device, non_blocking=True)


def _sample(choosers: list[Chooser], logits: Tensor, backend: Backend) -> Tensor:
    settings, device = [chooser.sampling for chooser in choosers], logits.device
    probabilities = (logits / _column([each.temperature for each in settings], device)).softmax(-1)
    if any(each.top_k or each.top_p < 1 or each.min_p for each in settings):
        floors = probabilities.amax(-1, keepdim=True) * _column([each.min_p for each in settings], device)
        if cut := [row for row, each in enumerate(settings) if each.top_k or each.top_p < 1]:
            top_k, top_p = [settings[row].top_k for row in cut], [settings[row].top_p for row in cut]
            least = least_kept(rows_of(probabilities, cut, backend), top_k, top_p)
            floors.index_copy_(0, backend.upload(cut), least.maximum(rows_of(floors, cut, backend)))
        probabilities *= probabilities >= floors
    return _draw(probabilities, _column([chooser.random.random() for chooser in choosers], device))


def least_kept(probabilities: Tensor, top_k: list[int], top_p: list[float]) -> Tensor:
    """[rows, 1]: the lowest probability that stays after top-k, and then top-p of what is left."""
    size, device = probabilities.shape[1], probabilities.device
    if probabilities.is_cpu:
        rows = list(map(_ranked, probabilities.numpy(), top_k, top_p))
        ranked, counts = pad_sequence(rows, batch_first=True), list(map(len, rows))
    else:
        counts = [min(k or size, size) for k in top_k]
        ranked = (probabilities.topk(max(counts)) if max(counts) < size else probabilities.sort(descending=True)).values
    mass, last = ranked.cumsum(-1), _column([count - 1 for count in counts], device, torch.int64)
    totals = mass.gather(1, last).where(_column(top_k, device) > 0, 1)
    return ranked.gather(1, torch.searchsorted(mass, totals * _column(top_p, device)).minimum(last))


def _ranked(row: np.ndarray, top_k: int, top_p: float) -> Tensor:
    """The probabilities that may stay, falling. Numpy's sort is vectorised, and torch's is not."""
    # Without top-k, those under the bound add up to less than top-p drops, and they are nearly all.
    bound = 0 if top_k else (1 - top_p) / len(row) / 2
    likely = row.compress(~(row <= bound))  # a NaN stays, so that there is always one
    if 0 < top_k < len(likely):
        likely = np.partition(likely, -top_k)[-top_k:]
    return torch.from_numpy(np.sort(likely)).flip(0)


def _draw(weights: Tensor, uniform: Tensor, width: int = 256) -> Tensor:
    """Walk each row's running total to a uniform point of it: over groups of `width` tokens, and then inside one."""
    groups = torch.nn.functional.pad(weights, (0, -weights.shape[1] % width)).unflatten(1, (-1, width))
    group, uniform = _locate(groups.sum(-1), uniform)
    place, _ = _locate(groups.gather(1, group[..., None].expand(-1, 1, width))[:, 0], uniform)
    return (group * width + place).clamp_max_(weights.shape[1] - 1)[:, 0]


def _locate(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that holds that share of the total, and how far into it. Whole numbers never land on a weight of 0."""
    counts = (weights * 2.0**50).ceil_().long()
    running = counts.cumsum(-1)
    point = (running[:, -1:] * uniform).long().minimum(running[:, -1:] - 1)
    index = torch.searchsorted(running, point, right=True).clamp_max_(weights.shape[1] - 1)
    return index, 1 - (running.gather(1, index) - point) / counts.gather(1, index)
