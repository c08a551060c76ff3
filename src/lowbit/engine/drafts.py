"""Guess a sequence's next tokens, so that one step can give the logits after each of them.

Every token is still chosen from the model's own logits, in the usual way. A guess that comes true only means that the
next logits are at hand already, so greedy output and a seed's samples are the same with and without drafts.
"""

import sys
from abc import ABC, abstractmethod
from itertools import takewhile

import numpy as np
import torch

from lowbit.backends import Backend
from lowbit.engine.cache import Sequence
from lowbit.engine.predictor import Predictor
from lowbit.engine.runner import Span


def default_lookahead(backend: Backend) -> int:
    """On a CPU, steps of 2, 4 and 8 tokens took 1.03, 1.16 and 1.7 times as long as one of 1. A GPU pads to 16."""
    return 15 if backend.is_asynchronous else 7


class Drafter(ABC):
    def __init__(self, lookahead: int) -> None:
        self._lookahead = lookahead
        self._draft: list[int] = []
        self._accepted = 0

    def propose(self, room: int) -> list[int]:
        """At most `room` tokens that may follow those appended so far."""
        count = min(room, self._lookahead, self.confidence)
        self._draft, self._accepted = self._guess(count) if count > 0 else [], 0
        return self._draft

    def append(self, token: int) -> bool:
        """Take the sequence's next token, and say whether it is the draft's next."""
        self._extend(token)
        if not self._draft:
            return False
        is_right = token == self._draft[self._accepted]
        self._accepted += is_right
        if not is_right or self._accepted == len(self._draft):
            self._learn(self._accepted, len(self._draft))
            self._draft = []
        return is_right

    @property
    @abstractmethod
    def confidence(self) -> int:
        """How many tokens are worth guessing now."""

    @abstractmethod
    def _guess(self, count: int) -> list[int]: ...

    @abstractmethod
    def _extend(self, token: int) -> None: ...

    @abstractmethod
    def _learn(self, accepted: int, drafted: int) -> None: ...


class Lookup(Drafter):
    """Guesses that the text goes on as it did where its last tokens came before. A longer match earns a longer draft.

    Tokens are held as characters, since `str.rfind` searches thousands of them in a microsecond and needs no index.
    """

    LONGEST_SEARCH, MOST_DOUBT = 8, 8

    def __init__(self, tokens: list[int], lookahead: int, vocabulary: int, backend: Backend) -> None:
        super().__init__(lookahead)
        self._vocabulary = min(vocabulary, sys.maxunicode)
        # On a GPU, any draft costs as much as a long one, and gives up the overlap of one step with the next.
        self._is_flat = backend.is_asynchronous
        self._doubt = self._least_doubt = 3 if self._is_flat else 1  # matched tokens that count for nothing
        codes = np.array(tokens, np.int64).view(np.uint64).clip(max=self._vocabulary)  # as `_character`, all at once
        self._text = codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        self._matched = self._source = 0  # the text's last `matched` tokens also stand just before `source`

    def _character(self, token: int) -> str:
        return chr(token if 0 <= token < self._vocabulary else self._vocabulary)

    @property
    def confidence(self) -> int:
        evidence = max(0, self._matched - self._doubt)
        if self._is_flat and evidence:
            return self._lookahead
        return (1 << (evidence + 1).bit_length() - 1) - 1  # steps of 2, 4 or 8 tokens fill the kernels' tiles

    def _guess(self, count: int) -> list[int]:
        following = self._text[self._source : self._source + count] * count  # a short period repeats
        return list(takewhile(self._vocabulary.__gt__, map(ord, following[:count])))

    def _extend(self, token: int) -> None:
        text = self._text = self._text + self._character(token)
        if self._matched > self._doubt and text[self._source] == text[-1]:
            self._matched, self._source = self._matched + 1, self._source + 1
            return
        self._matched, end = 0, len(text) - 1
        for length in range(2, max(self.LONGEST_SEARCH, self._doubt + 1) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                return
            self._matched, self._source = length, (end := start + length)

    def _learn(self, accepted: int, drafted: int) -> None:
        self._doubt = (
            max(self._least_doubt, self._doubt - accepted) if accepted else min(self._doubt + 1, self.MOST_DOUBT)
        )


class Assistant(Drafter):
    """Guesses with a cheaper model's greedy tokens. After each draft that fails at once, it rests twice as long."""

    LONGEST_REST = 64

    def __init__(self, tokens: list[int], lookahead: int, predictor: Predictor) -> None:
        super().__init__(lookahead)
        self._predictor, self._sequence = predictor, Sequence(predictor.engine.pool)
        self._tokens = [min(max(token, 0), predictor.vocabulary - 1) for token in tokens]
        self._length, self._rest, self._resume_at = 3, 0, 0

    @property
    def confidence(self) -> int:
        known = len(self._tokens)
        return 0 if known < self._resume_at else max(0, min(self._length, self._predictor.positions - known))

    def _guess(self, count: int) -> list[int]:
        sequence, backend = self._sequence, self._predictor.engine.backend
        tokens, guesses = backend.upload(self._tokens[sequence.length :]), []
        for _ in range(count):
            span = Span(sequence, list(range(sequence.length, sequence.length + len(tokens))))
            tokens = backend.argmax(self._predictor.logits([span], tokens))
            guesses.append(tokens)
        return torch.cat(guesses).tolist()

    def _extend(self, token: int) -> None:
        self._tokens.append(token)

    def _learn(self, accepted: int, drafted: int) -> None:
        if accepted < drafted:
            self._sequence.crop(len(self._tokens) - 1)
        self._length = min(self._length + 2, self._lookahead) if accepted == drafted else max(1, self._length - 1)
        self._rest = 0 if accepted else min(2 * self._rest + 1, self.LONGEST_REST)
        self._resume_at = len(self._tokens) + self._rest - 1
