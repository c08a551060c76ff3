"""Choose next tokens exactly as transformers does, random numbers included, with less work over the vocabulary."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lowbit.backends import Backend


class Sampler:
    def __init__(self, processors: LogitsProcessorList, do_sample: bool, backend: Backend, vocabulary: int) -> None:
        self._do_sample, self._backend = do_sample, backend
        self._bans: list[tuple[int, list[int]]] = []  # tokens that may not come while the sequence is shorter than this
        rest = list(processors)
        while rest and type(rest[0]) in (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor):
            ban = rest.pop(0)
            until = ban.min_length if hasattr(ban, "min_length") else ban.prompt_length_to_skip + ban.min_new_tokens
            self._bans.append((until, [token for token in ban.eos_token_id.flatten().tolist() if token < vocabulary]))
        self._processors = LogitsProcessorList(_fused(rest))

    @property
    def needs_history(self) -> bool:
        return bool(self._processors)

    def scores(self, logits: Tensor, length: int, history: Tensor) -> Tensor:
        """May overwrite `logits`. `history` need only be up to date if `needs_history`."""
        for token in self._banned(length):
            logits.select(1, token).fill_(-torch.inf)
        return self._processors(history, logits.to(history.device)) if self._processors else logits

    def choose(self, scores: Tensor) -> Tensor:
        return _draw(scores.softmax(-1)) if self._do_sample else scores.argmax(-1)

    def pick(self, logits: Tensor, length: int, history: Tensor) -> Tensor:
        """`choose` of `scores`."""
        if self._do_sample or self._processors:
            return self.choose(self.scores(logits, length, history))
        return self._backend.argmax(logits, self._banned(length))

    def _banned(self, length: int) -> list[int]:
        return [token for until, tokens in self._bans if length < until for token in tokens]


def _draw(probabilities: Tensor) -> Tensor:
    """`torch.multinomial`, which divides by exponential noise and takes the largest."""
    if probabilities.is_cpu:  # torch makes that noise from these same numbers, but one logarithm at a time
        noise = torch.rand(probabilities.shape, dtype=torch.float64, device="cpu").float().neg_().log1p_()
        ratios = probabilities.div(noise.clamp_max_(-1e-30)).detach().numpy()
        if ratios.min(-1).max() < 0:  # or else there is a NaN, for torch to report
            return torch.from_numpy(ratios.argmin(-1))
    return torch.multinomial(probabilities, 1)[:, 0]


def _fused(processors: list) -> list:
    for index, (first, second) in enumerate(pairwise(processors)):
        if (type(first), type(second)) == (TopKLogitsWarper, TopPLogitsWarper) and first.filter_value == -torch.inf:
            return [*processors[:index], _top_k_then_p(first, second), *processors[index + 2 :]]
    return processors


def _top_k_then_p(top_k: TopKLogitsWarper, top_p: TopPLogitsWarper) -> Callable[[Tensor, Tensor], Tensor]:
    """Top-p sorts the whole vocabulary, though only k tokens are left in it."""

    def process(history: Tensor, scores: Tensor) -> Tensor:
        best, tokens = scores.topk(min(top_k.top_k + 1, scores.shape[-1]))
        # Transformers keeps ties for the last place, so those, which are rare, go its own way.
        if not scores.is_cpu or best.shape[-1] <= top_k.top_k or (best[:, -1] == best[:, -2]).any():
            return top_p(history, top_k(history, scores))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, :-1], top_p(history, best[:, :-1]))

    return process
