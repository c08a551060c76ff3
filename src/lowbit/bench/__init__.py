"""Measure a model's speed and memory through `model.generate`."""

from lowbit.bench.stopwatch import Stopwatch
from lowbit.bench.suite import Result, run
from lowbit.bench.whole_call import latency
from lowbit.bench.wrapper import BenchmarkWrapper

__all__ = ["BenchmarkWrapper", "Result", "Stopwatch", "latency", "run"]
