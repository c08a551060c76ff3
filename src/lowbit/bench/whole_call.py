"""optimum-quanto's latency measure."""

import gc
import statistics
import time
from typing import Any

import torch

from lowbit import backends
from lowbit.hf.generation import LowBitGeneration


def latency(
    model: Any,
    tokenizer: Any,
    device: torch.device | str,
    batch_size: int = 1,
    prompt_length: int = 512,
    nb_tokens: int = 512,
    iterations: int = 10,
) -> float:
    """Milliseconds for a whole greedy `generate` after a fresh random prompt, divided by `nb_tokens`.

    It is the mean of `iterations` calls, with no warm-up. On an accelerator it also prints the memory in use before,
    and at the peak where torch tracks that.
    """
    if min(batch_size, prompt_length, nb_tokens, iterations) < 1:
        raise ValueError("batch_size, prompt_length, nb_tokens and iterations must each be at least 1.")
    device = backends.present_device(device)
    runtime = torch.get_device_module(device)
    tracks_peak = hasattr(runtime, "max_memory_allocated")
    if device.type != "cpu":
        gc.collect()
        runtime.empty_cache()
        used = runtime.memory_allocated(device) if tracks_peak else runtime.current_allocated_memory()
        print(f"Device memory: {used / 2**30:.4f} GB")
    if tracks_peak:
        runtime.reset_peak_memory_stats(device)

    seconds = []
    for _ in range(iterations):
        ids = random_prompts(model, batch_size, prompt_length).to(device)
        runtime.synchronize()
        start = time.perf_counter()
        generate_exactly(model, ids, nb_tokens, pad_token_id=getattr(tokenizer, "pad_token_id", None))
        runtime.synchronize()
        seconds.append(time.perf_counter() - start)

    if tracks_peak:
        print(f"Peak memory during benchmark: {runtime.max_memory_allocated(device) / 2**30:.4f} GB")
    milliseconds = statistics.mean(seconds) * 1e3 / nb_tokens
    print(f"Average latency per token: {milliseconds} ms")
    return milliseconds


def random_prompts(model: Any, rows: int, length: int) -> torch.Tensor:
    return torch.randint(1, model.config.get_text_config().vocab_size - 1, (rows, length))


def generate_exactly(model: Any, ids: torch.Tensor, count: int, **options: Any) -> None:
    """Greedy, with no early end."""
    mask = torch.ones_like(ids)
    if isinstance(model, LowBitGeneration):
        options["lookahead"] = 0  # random prompts lead to repeats, which would flatter speculation
    model.generate(
        ids, attention_mask=mask, max_new_tokens=count, min_new_tokens=count, do_sample=False, num_beams=1, **options
    )
