"""On a real card: run the GPU tests, then time Llama-3-8B's shape with random weights beside stock transformers.

python benchmarks/gpu.py
"""

import argparse
import gc
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

import lowbit
from lowbit import backends
from lowbit.bench.whole_call import generate_exactly, random_prompts
from lowbit.hf.inspection import token_cost
from lowbit.hf.random_model import random_model

HERE = Path(__file__).parent
PROMPT = NEW = 512


def timed(model, rows, length, count):
    ids = random_prompts(model, rows, length).cuda()
    torch.cuda.synchronize()
    watch = lowbit.bench.Stopwatch()
    generate_exactly(model, ids, count, streamer=watch)
    return watch


def latency(model, iterations, tokens=NEW):
    with redirect_stdout(sys.stderr):
        return lowbit.bench.latency(model, None, "cuda", prompt_length=PROMPT, nb_tokens=tokens, iterations=iterations)


def first_token(model):
    return statistics.median(timed(model, 1, PROMPT, 1).first_token_seconds for _ in range(9)) * 1e3


def measure_lowbit(config, low_bit, iterations, rate):
    start = time.perf_counter()
    model = random_model(config, low_bit, "cuda")
    load, first_call = time.perf_counter() - start, latency(model, 1)
    later = latency(model, iterations)
    weights = lowbit.report(model).weight_bytes
    cache = (PROMPT + NEW) * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    spare = torch.cuda.max_memory_reserved() - weights - cache
    first = first_token(model)
    batches = [f"{timed(model, rows, PROMPT, NEW).decode_rate:,.0f}" for rows in (16, 64)]
    decode = 1e3 / timed(model, 1, 4, 129).decode_rate
    return [
        f"{later:.2f}",
        f"{decode:.2f}",
        f"{token_cost(model).decode_bytes / rate * 1e3:.2f}",
        f"{first:.1f}",
        *batches,
        f"{weights / 1e9:.2f}",
        f"{spare / 1e9:.2f}",
        f"{load:.0f}",
        f"{first_call / later:.2f}",
    ]


def measure_stock(config):
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    first = first_token(model)
    latency(model, 1)  # attention picks a kernel for each new length
    yield "transformers, bf16", [f"{latency(model, 1):.2f}", "", "", f"{first:.1f}"]
    model.generation_config.cache_implementation = "static"  # with which generate compiles the decode step
    latency(model, 2)
    yield "transformers, bf16, compiled", [f"{latency(model, 2):.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--low-bit", nargs="+", default=["sym_int4", "sym_int8", "bf16"])
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-stock", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA card.")
    if not arguments.no_tests:
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "gpu"], cwd=HERE.parent, check=True)
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(HERE / "llama-3-8b.json")
    headings = [
        "ms a token",
        "Decode alone, ms",
        "Memory time, ms",
        "First token, ms",
        "Batch 16, tokens/s",
        "Batch 64, tokens/s",
        "Weights, GB",
        "Other memory, GB",
        "Load, s",
        "First call / later",
    ]

    def show(name, cells):
        print(f"| {name} | {' | '.join(cells + [''] * (len(headings) - len(cells)))} |", flush=True)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    show("", headings)
    print("|---" * (len(headings) + 1) + "|")
    rate = backends.for_device(torch.device("cuda:0")).measure_limits().bytes_per_second
    torch.cuda.empty_cache()
    for low_bit in arguments.low_bit:
        show(f"lowbit, `{low_bit}`", measure_lowbit(config, low_bit, arguments.iterations, rate))
        gc.collect()
        torch.cuda.empty_cache()
    for row in () if arguments.no_stock else measure_stock(config):
        show(*row)


if __name__ == "__main__":
    main()
