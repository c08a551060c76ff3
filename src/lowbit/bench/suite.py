"""The figures of `lowbit bench`."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowbit import backends
from lowbit.bench.stopwatch import Stopwatch
from lowbit.bench.whole_call import generate_exactly, random_prompts
from lowbit.hf.inspection import report, token_cost

SHORT_PROMPT = 4


@dataclass(frozen=True)
class Result:
    low_bit: str
    backend: str
    fast_path: bool
    threads: int
    batch_size: int
    prompt_tokens: int
    new_tokens: int
    weight_bytes: int
    load_seconds: float
    peak_memory_bytes: int
    peak_device_memory_bytes: int | None
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    memory_bytes_per_second: float | None
    integer_operations_per_second: float | None
    prefill_share_of_integer_peak: float | None
    decode_share_of_memory_rate: float | None

    def __str__(self) -> str:
        prefill, decode = (
            f"{rate:,.1f} tokens/s" for rate in (self.prefill_tokens_per_second, self.decode_tokens_per_second)
        )
        if self.memory_bytes_per_second and self.integer_operations_per_second:
            peak, rate = self.integer_operations_per_second / 1e9, self.memory_bytes_per_second / 1e9
            prefill += f", {self.prefill_share_of_integer_peak:.0%} of the integer peak of {peak:,.0f} GOP/s"
            decode += f", {self.decode_share_of_memory_rate:.0%} of the memory rate of {rate:,.1f} GB/s"
        rows = {
            "backend": f"{self.backend}, {self.threads} threads, {'fast path' if self.fast_path else 'general tier'}",
            "weights": f"{self.weight_bytes / 1e6:,.1f} MB, {self.low_bit}",
            "load": f"{self.load_seconds:.2f} s",
            "peak memory": f"{self.peak_memory_bytes / 2**30:.2f} GiB",
            "on the device": self.peak_device_memory_bytes and f"{self.peak_device_memory_bytes / 2**30:.2f} GiB",
            f"prefill {self.batch_size} x {self.prompt_tokens}": prefill,
            f"decode {self.batch_size} x {self.new_tokens}": decode,
        }
        return "\n".join(f"{name:<18} {text}" for name, text in rows.items() if text)


def run(
    load: Callable[[], Any], prompt_tokens: int = 512, new_tokens: int = 64, batch_size: int = 1, rounds: int = 5
) -> Result:
    """Time `load`, then take medians over fresh random prompts. Decoding follows a very short prompt."""
    start = time.perf_counter()
    model = load()
    load_seconds = time.perf_counter() - start

    def timed(length: int, count: int) -> Stopwatch:
        ids, watch = random_prompts(model, batch_size, length).to(model.device), Stopwatch()
        generate_exactly(model, ids, count, streamer=watch)
        return watch

    prefill = statistics.median(timed(prompt_tokens, 1).prefill_rate for _ in range(rounds))
    decode = statistics.median(timed(SHORT_PROMPT, new_tokens + 1).decode_rate or 0 for _ in range(rounds))
    peak, device_peak = peak_resident(), peak_on_device(model.device)
    limits, summary, cost = backends.for_device(model.device).measure_limits(), report(model), token_cost(model)
    return Result(
        low_bit=model.lowbit_conversion.low_bit or statistics.mode(summary.layers.values()),
        backend=summary.backend,
        fast_path=summary.fast_path,
        threads=torch.get_num_threads(),
        batch_size=batch_size,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        weight_bytes=summary.weight_bytes,
        load_seconds=load_seconds,
        peak_memory_bytes=peak,
        peak_device_memory_bytes=device_peak,
        prefill_tokens_per_second=prefill,
        decode_tokens_per_second=decode,
        memory_bytes_per_second=limits.bytes_per_second if limits else None,
        integer_operations_per_second=limits.operations_per_second if limits else None,
        prefill_share_of_integer_peak=prefill * cost.prefill_operations / limits.operations_per_second
        if limits
        else None,
        decode_share_of_memory_rate=decode / batch_size * cost.decode_bytes / limits.bytes_per_second
        if limits
        else None,
    )


def peak_on_device(device: torch.device) -> int | None:
    measure = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return measure(device) if measure else None


def peak_resident() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
