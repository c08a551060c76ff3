"""Where ipex-llm's users look for `BenchmarkWrapper`."""

from lowbit.bench import BenchmarkWrapper

__all__ = ["BenchmarkWrapper"]
