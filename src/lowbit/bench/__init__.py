"""Measure a model's speed and memory through `model.generate`."""

from lowbit.bench.stopwatch import Stopwatch
from lowbit.bench.suite import Result, run
from lowbit.bench.whole_call import latency

__all__ = ["Result", "Stopwatch", "latency", "run"]
