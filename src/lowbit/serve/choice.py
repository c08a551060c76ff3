"""One answer to one prompt, while the worker's thread writes it."""

import time
from asyncio import AbstractEventLoop, Queue
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from lowbit.engine.batcher import Job
from lowbit.engine.sampling import Logprobs
from lowbit.serve.prompts import Prompt
from lowbit.serve.text import Text
from lowbit.serve.tools import CallReader


@dataclass
class Delta:
    """What has been added to a choice."""

    index: int
    text: str = ""
    logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None

    def __iadd__(self, later: "Delta") -> "Delta":
        self.text += later.text
        self.logprobs += later.logprobs
        self.tool_calls, self.finish_reason = later.tool_calls, later.finish_reason
        return self


@dataclass(eq=False, kw_only=True)
class Choice(Job):
    index: int
    prompt: Prompt
    ends: Collection[int]
    text: Text
    calls: CallReader | None
    loop: AbstractEventLoop
    news: "Queue[Delta | Exception]"  # of that loop
    first_token_time: float | None = None
    _logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)
    _reported: int = 0  # tokens that deltas have covered

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.prompt.ids)

    @property
    def is_urgent(self) -> bool:
        return self.is_over or self._reported == 0 < self.written

    def receive(self, token: int, logprobs: Logprobs | None) -> bool:
        self.first_token_time = self.first_token_time or time.monotonic()
        if token in self.ends:
            return False
        self.text.add(token)
        if logprobs:
            self._logprobs.append((token, logprobs))
        return not self.text.has_stopped

    def take(self) -> Delta | None:
        """All since the last call. The first one after the choice is over is the last."""
        if self.written == self._reported and not self.is_over:
            return None
        delta = Delta(self.index, self.text.take(self.is_over), self._logprobs)
        self._logprobs, self._reported = [], self.written
        if self.calls:
            delta.text = self.calls.feed(delta.text)
        if self.is_over:
            rest, delta.tool_calls = self.calls.finish() if self.calls else ("", [])
            has_stopped = self.text.has_stopped or self.tokens[-1] in self.ends
            delta.text += rest
            delta.finish_reason = "tool_calls" if delta.tool_calls else "stop" if has_stopped else "length"
        return delta if delta.text or delta.logprobs or delta.finish_reason else None
