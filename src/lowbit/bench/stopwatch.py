"""Time the two phases of one `generate`."""

import time
from typing import Any

from torch import Tensor


class Stopwatch:
    """Pass it as `streamer`, right after making it. It hands the tokens on to another streamer, if given one."""

    def __init__(self, streamer: Any = None) -> None:
        self._streamer, self._start = streamer, time.perf_counter()
        self._times: list[float] = []
        self._rows = self.prompt_tokens = 0

    def put(self, tokens: Tensor) -> None:
        if self._rows:
            self._times += [time.perf_counter()] * (tokens.numel() // self._rows)
        else:  # the prompt comes first
            self._rows, self.prompt_tokens = len(tokens), tokens.numel()
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    @property
    def new_tokens(self) -> int:
        return len(self._times) * self._rows

    @property
    def first_token_seconds(self) -> float:
        return self._times[0] - self._start

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / self.first_token_seconds

    @property
    def step_seconds(self) -> float:
        """The mean time between a row's tokens, or 0 if it got only one."""
        return (self._times[-1] - self._times[0]) / max(1, len(self._times) - 1)

    @property
    def decode_rate(self) -> float | None:
        """Tokens a second after the first, over all rows."""
        return self._rows / self.step_seconds if self.step_seconds else None
