"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lowbit.engine.batcher import Batcher
from lowbit.serve.choice import Choice
from lowbit.serve.worker import Worker

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics(Collector):
    def __init__(self, worker: Worker, batcher: Batcher | None) -> None:
        self._worker, self._scheduler = worker, batcher.scheduler if batcher else None
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("lowbit_requests", "By status; 499 if the client left", ["status"], registry=registry)
        self._prompt = Counter("lowbit_prompt_tokens", "Of requests that have ended", registry=registry)
        self._cached = Counter("lowbit_cached_tokens", "Prompt tokens that were found in the cache", registry=registry)
        self._first = Histogram("lowbit_first_token_seconds", "Queueing included", buckets=SECONDS, registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, choices: list[Choice], start: float) -> None:
        """Takes one choice for each of a request's prompts, as it ends."""
        for choice in choices:
            self._prompt.inc(len(choice.prompt.ids))
            self._cached.inc(choice.reused or 0)
            if choice.first_token_time:
                self._first.observe(choice.first_token_time - start)

    def collect(self) -> Iterator[Metric]:
        worker, scheduler = self._worker, self._scheduler
        running = len(scheduler.running if scheduler else ()) + bool(worker.in_turn)
        yield CounterMetricFamily("lowbit_output_tokens", "Of answers that have ended", worker.output_tokens)
        yield GaugeMetricFamily("lowbit_running", "Answers that are being written", running)
        yield GaugeMetricFamily("lowbit_waiting", "Answers that wait to start", max(0, len(worker.open) - running))
        if scheduler:
            ledger = scheduler.ledger
            yield GaugeMetricFamily("lowbit_cache_blocks", "Of 64 tokens each", ledger.size)
            yield GaugeMetricFamily("lowbit_cache_blocks_used", "Held by answers", ledger.size - ledger.available)
            yield CounterMetricFamily("lowbit_preemptions", "Answers set aside by a full cache", scheduler.preemptions)
