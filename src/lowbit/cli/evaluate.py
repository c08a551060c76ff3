"""`lowbit eval`."""

import importlib.util
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from lowbit import backends, formats
from lowbit.bench.quality import Quality, Sample, compare
from lowbit.cli.loading import load_model, set_up
from lowbit.hf.inspection import report
from lowbit.hf.load import is_low_bit
from lowbit.hf.options import DEFAULT_FORMAT


def evaluate(arguments: Namespace) -> None:
    set_up(arguments)
    names = [formats.resolve(name.strip()).name for name in (arguments.low_bit or DEFAULT_FORMAT).split(",")]
    device, trust = backends.present_device(arguments.device), {"trust_remote_code": arguments.trust_remote_code}
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    text = Path(arguments.text).read_text(encoding="utf-8-sig")
    if is_low_bit(arguments.model, **trust):
        raise ValueError(f"{arguments.model} is already quantized. Give the float model, to compare formats with it.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, **trust)
    sample = Sample.of(text, tokenizer, arguments.windows, arguments.window, arguments.passages)

    def original() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, **trust).to(
            device
        )

    loaders: list = [
        original,
        *(partial(load_model, Namespace(**vars(arguments) | {"low_bit": name})) for name in names),
    ]
    print("| Format | Size, MB | Perplexity | KL | Top-1 agreement | Last-token accuracy |\n" + "|---" * 6 + "|")
    results = {}
    for name, result in zip(["float32", *names], compare(sample, loaders, lambda model: report(model).weight_bytes)):
        accuracy = "" if result.last_token_accuracy is None else f"{result.last_token_accuracy:.1%}"
        losses = f"{result.perplexity:.2f} | {abs(result.divergence):.4f} | {result.agreement:.1%}"
        print(f"| {name} | {result.weight_bytes / 1e6:,.1f} | {losses} | {accuracy} |", flush=True)
        results[name] = result
    if arguments.plot:
        _plot({name: results[name] for name in names}, arguments.model, arguments.plot)


def _plot(results: dict[str, Quality], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        axes.scatter(result.weight_bytes / 1e6, result.divergence, label=name)
    axes.set(xlabel="Size, MB", ylabel="KL from float32")
    axes.set_title(title, parse_math=False)
    axes.legend()
    figure.savefig(path)
