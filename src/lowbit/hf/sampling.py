"""Choose next tokens exactly as transformers does, random numbers included, with less work over the vocabulary."""

from functools import partial
from typing import Any

import numpy as np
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
from lowbit.engine.sampling import least_kept


class Sampler:
    def __init__(self, processors: LogitsProcessorList, do_sample: bool, backend: Backend, vocabulary: int) -> None:
        self._do_sample, self._backend = do_sample, backend
        self._bans: list[tuple[int, list[int]]] = []  # tokens that may not come while the sequence is shorter than this
        rest = list(processors)
        while rest and type(rest[0]) in (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor):
            ban = rest.pop(0)
            until = ban.min_length if hasattr(ban, "min_length") else ban.prompt_length_to_skip + ban.min_new_tokens
            self._bans.append((until, [token for token in ban.eos_token_id.flatten().tolist() if token < vocabulary]))
        self._processors = [_quicker(processor) for processor in rest]

    @property
    def needs_history(self) -> bool:
        return bool(self._processors)

    def scores(self, logits: Tensor, length: int, history: Tensor) -> Tensor:
        """May overwrite `logits`. `history` need only be up to date if `needs_history`."""
        for until, tokens in self._bans:
            if length < until:
                for token in tokens:
                    logits.select(1, token).fill_(-torch.inf)
        scores = logits.to(history.device) if self._processors else logits
        for processor in self._processors:  # a `LogitsProcessorList` would inspect each one's signature at every call
            scores = processor(history, scores)
        return scores

    def choose(self, scores: Tensor) -> Tensor:
        return _draw(scores.softmax(-1)) if self._do_sample else scores.argmax(-1)

    def pick(self, logits: Tensor, length: int, history: Tensor) -> Tensor:
        """`choose` of `scores`."""
        scores = self.scores(logits, length, history)
        return self.choose(scores) if self._do_sample or self._processors else self._backend.argmax(scores)


def _draw(probabilities: Tensor) -> Tensor:
    """`torch.multinomial`, which divides by exponential noise and takes the largest."""
    if not probabilities.is_cpu or np.isnan((values := probabilities.detach().numpy()).max()):  # torch reports a NaN
        return torch.multinomial(probabilities, 1)[:, 0]
    # Torch makes that noise from these same numbers, but one logarithm at a time, and for every token.
    uniform, tokens = torch.rand(values.shape, dtype=torch.float64, device="cpu").numpy(), []
    for row, numbers in zip(values, uniform):
        # The noise is at least its uniform number, which rules out nearly all tokens against the likeliest.
        likeliest = row.argmax()
        (rivals,) = (row * _noise(numbers[likeliest]) >= numbers * row[likeliest]).nonzero()
        tokens.append(rivals[(row[rivals] / _noise(numbers[rivals])).argmax()])
    return torch.tensor(tokens, device="cpu")


def _noise(uniform: Any) -> Any:
    return np.maximum(-np.log1p(-uniform), 1e-30)


def _quicker(processor: Any) -> Any:
    quicker = {TopKLogitsWarper: _top_k, TopPLogitsWarper: _top_p}.get(type(processor))
    return partial(quicker, processor) if quicker and processor.min_tokens_to_keep == 1 else processor


def _top_k(stock: TopKLogitsWarper, history: Tensor, scores: Tensor) -> Tensor:
    if not scores.is_cpu or stock.top_k >= scores.shape[1]:
        return stock(history, scores)
    values = scores.numpy()
    least = np.partition(values, -stock.top_k)[:, -stock.top_k, None]
    return torch.from_numpy(np.where(values < least, np.float32(stock.filter_value), values))


def _top_p(stock: TopPLogitsWarper, history: Tensor, scores: Tensor) -> Tensor:
    """Transformers sorts the whole vocabulary. It also splits a tie for the last place, so a tie goes its own way."""
    if scores.is_cpu:
        probabilities = scores.softmax(-1)
        least = least_kept(probabilities, [0] * len(scores), [stock.top_p] * len(scores)).numpy()
        if np.count_nonzero(probabilities.numpy() == least) == len(scores):
            dropped = probabilities.numpy() < least
            return torch.from_numpy(np.where(dropped, np.float32(stock.filter_value), scores.numpy()))
    return stock(history, scores)
