"""The one thread that runs the model."""

import logging
import threading
import time
from asyncio import AbstractEventLoop, Queue
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from lowbit.backends.cpu.pools import openmp
from lowbit.engine.batcher import Batcher
from lowbit.hf.families import Unsupported
from lowbit.hf.serving import generate_alone
from lowbit.serve.choice import Choice, Delta

# Tokens that come faster than this share a chunk. Each wake-up of the event loop takes a core from the kernels.
FLUSH_SECONDS = 0.05

log = logging.getLogger("lowbit.serve")


class Worker:
    """Without a batcher, choices take turns in `model.generate`. So do those that the batcher finds it cannot run."""

    def __init__(self, model: Any, batcher: Batcher | None) -> None:
        self.open: dict[Choice, None] = {}  # in order of arrival
        self.in_turn: deque[Choice] = deque()  # the first is running
        self.output_tokens = 0  # of choices that are over
        self._model, self._batcher = model, batcher
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._batches_images, self._is_closing, self._flushed = True, False, 0.0
        self._thread = threading.Thread(target=self._run, name="lowbit-worker", daemon=True)
        _dismiss_team()
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, choices: list[Choice]) -> None:
        self._orders.put(partial(self._add, choices))

    def cancel(self, choices: list[Choice]) -> None:
        self._orders.put(partial(self._drop, choices))

    def close(self) -> None:
        self._orders.put(self._wind_up)
        self._thread.join()

    def _wind_up(self) -> None:
        self._drop(list(self.open))
        self._is_closing = True

    def _add(self, choices: list[Choice]) -> None:
        for choice in choices:
            self.open[choice] = None
            if self._batcher and (self._batches_images or not choice.prompt.inputs):
                self._batcher.scheduler.add(choice)
            else:
                self.in_turn.append(choice)

    def _drop(self, choices: list[Choice]) -> None:
        for choice in filter(self.open.__contains__, choices):
            if self._batcher and choice not in self.in_turn:
                self._batcher.end(choice)
            choice.is_over = True
            del self.open[choice]
            self.output_tokens += choice.written

    @torch.no_grad()
    def _run(self) -> None:
        while not self._is_closing:
            if self.in_turn:
                if not self.in_turn[0].is_over:
                    generate_alone(self._model, self.in_turn[0], self.in_turn[0].prompt.inputs, self._attend)
                self._attend()
                self.in_turn.popleft()
            elif self._batcher and self.open:
                self._batcher.step()
            else:
                self._orders.get()()
            self._attend()

    def _attend(self) -> None:
        while not self._orders.empty():
            self._orders.get()()
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            self._flushed = time.monotonic()
            self._flush(list(self.open))
        elif urgent := [choice for choice in self.open if choice.is_urgent]:
            self._flush(urgent)

    def _flush(self, choices: list[Choice]) -> None:
        parcels: dict[AbstractEventLoop, list] = defaultdict(list)
        for choice in choices:
            if isinstance(choice.error, Unsupported) and choice not in self.in_turn:
                log.warning("This model's requests with images run alone through model.generate: %s.", choice.error)
                self._batches_images, choice.error, choice.is_over = False, None, False
                self.in_turn.append(choice)
            try:
                news = choice.error or choice.take()
            except Exception as error:  # it must not end the thread, and with it every other request
                news = error
            if news:
                parcels[choice.loop].append((choice.news, news))
            if choice.is_over or isinstance(news, Exception):
                self._drop([choice])
        for loop, parcel in parcels.items():
            with suppress(RuntimeError):  # the loop has closed, so nobody is listening
                loop.call_soon_threadsafe(_deliver, parcel)


def _dismiss_team() -> None:
    """End this thread's OpenMP helpers. With more threads than cores, GNU's would sleep between the worker's steps."""
    if pause := getattr(openmp(), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft: they come back when they are next needed


def _deliver(parcel: list[tuple[Queue, Delta | Exception]]) -> None:
    for queue, news in parcel:
        queue.put_nowait(news)
