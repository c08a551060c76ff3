"""Which tokens of which requests go into the next step. It holds no tensors.

Requests start in order of arrival. When the cache is full, the youngest gives up its blocks and is recomputed later, so
the oldest always moves on.
"""

import sys
from array import array
from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Generic, NamedTuple, TypeVar

from lowbit.backends.operations import BLOCK_SIZE
from lowbit.engine.ledger import Ledger


@dataclass(eq=False, kw_only=True)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    limit: int  # it ends at this many tokens, if not before
    salt: bytes = b""  # whatever else decides its keys and values, such as a digest of its images
    computed: int = 0  # tokens that are in the cache
    reused: int | None = None  # tokens that were there already when it first started
    is_awaited: bool = False  # its next token has been chosen on the device, but not yet read
    is_long: bool = False  # it is past the scheduler's switch
    is_over: bool = False
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full blocks, as far as they have been needed

    @property
    def length(self) -> int:
        return len(self.tokens) + self.is_awaited

    def key(self, index: int) -> bytes:
        for start in range(len(self.keys) * BLOCK_SIZE, (index + 1) * BLOCK_SIZE, BLOCK_SIZE):
            before = self.keys[-1] if self.keys else self.salt + bytes([self.is_long])
            self.keys.append(sha256(before + array("q", self.tokens[start : start + BLOCK_SIZE])).digest())
        return self.keys[index]


Kind = TypeVar("Kind", bound=Request)


class Work(NamedTuple, Generic[Kind]):
    request: Kind
    start: int
    stop: int
    chooses: bool  # whether it reaches the request's end, so that a new token follows


class Scheduler(Generic[Kind]):
    def __init__(
        self,
        blocks: int,
        most_running: int,
        prefill_tokens: int,
        reuses_prefixes: bool = True,
        switch: int | None = None,
    ) -> None:
        """A step takes a token from each request that is decoding, and `prefill_tokens` from the others together.

        A request that grows past `switch` tokens is computed again from its start, as LongRoPE needs.
        """
        self.switch = switch or sys.maxsize
        self.ledger = Ledger(blocks)
        self.waiting: deque[Kind] = deque()
        self.running: list[Kind] = []  # the oldest first
        self.preemptions = 0
        self._most_running, self._prefill_tokens, self._reuses = most_running, prefill_tokens, reuses_prefixes

    @property
    def capacity(self) -> int:
        """The longest request that the cache can hold."""
        return self.ledger.size * BLOCK_SIZE

    def add(self, request: Kind) -> None:
        assert 0 < len(request.tokens) < request.limit <= self.capacity
        self.waiting.append(request)

    def remove(self, request: Kind) -> None:
        (self.running if request.blocks else self.waiting).remove(request)
        self._release(request)
        request.is_over = True

    def plan(self) -> list[Work[Kind]]:
        for request in [each for each in self.running if len(each.tokens) > self.switch and not each.is_long]:
            self._set_aside(request)
        plan, budget, preemptions, index = [], self._prefill_tokens, self.preemptions, 0
        while index < len(self.running) or (budget and self.preemptions == preemptions and self._start_next()):
            request, index = self.running[index], index + 1
            start, length = request.computed, request.length
            count = 1 if length - start == 1 else min(length - start, budget)
            if count and self.room(request, length) >= 0 and self._grow(request, start + count):
                plan.append(Work(request, start, start + count, start + count == length))
                budget -= count if length - start > 1 else 0
        return plan

    def room(self, request: Kind, length: int) -> int:
        """How many tokens a step may take beyond the request's first `length`."""
        return (request.limit - 1 if request.is_long else min(request.limit - 1, self.switch)) - length

    def ran(self, plan: list[Work[Kind]]) -> None:
        """Call it once the plan has been launched, and every token that it took has been appended."""
        for request, _, stop, chooses in plan:
            if not request.is_over:
                self._advance(request, stop)
                request.is_awaited = chooses

    def append(self, request: Kind, token: int, is_computed: bool = False) -> None:
        """A token is computed already if the step took it as a draft."""
        request.tokens.append(token)
        request.is_awaited = is_computed
        if is_computed:
            self._advance(request, request.computed + 1)

    def _advance(self, request: Kind, computed: int) -> None:
        for index in range(request.computed // BLOCK_SIZE, computed // BLOCK_SIZE) if self._reuses else ():
            self.ledger.publish(request.blocks[index], request.key(index))
        request.computed = computed

    def _start_next(self) -> bool:
        if not self.waiting or len(self.running) >= self._most_running:
            return False
        request, ledger = self.waiting[0], self.ledger
        if len(request.tokens) > self.switch and not request.is_long:
            request.is_long, request.keys = True, []
        # The last token is always run, for its logits.
        full = range((len(request.tokens) - 1) // BLOCK_SIZE if self._reuses else 0)
        shared = ledger.find(map(request.key, full))
        needed = -(-len(request.tokens) // BLOCK_SIZE) - sum(map(ledger.is_held, shared))
        # A spare block for each running request keeps a newcomer from being thrown out at once.
        if needed + len(self.running) > ledger.available:
            return False
        request.blocks, request.computed = list(map(ledger.share, shared)), len(shared) * BLOCK_SIZE
        request.reused = request.computed if request.reused is None else request.reused
        self.running.append(self.waiting.popleft())
        return self._grow(request, len(request.tokens))

    def _grow(self, request: Kind, length: int) -> bool:
        """Give a request room for `length` tokens, unless it has to give way itself."""
        while len(request.blocks) * BLOCK_SIZE < length:
            if self.ledger.available:
                request.blocks.append(self.ledger.take())
                continue
            self._set_aside(youngest := self.running[-1])
            self.preemptions += 1
            if youngest is request:
                return False
        return True

    def _set_aside(self, request: Kind) -> None:
        self.running.remove(request)
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Kind) -> None:
        self.ledger.release(request.blocks)
        request.blocks, request.computed = [], 0
