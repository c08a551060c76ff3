"""The `lowbit` command. Its heavy imports wait until a subcommand runs, so that help is instant."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib import import_module

from lowbit import __version__
from lowbit.serve.settings import Settings

# What a user can cause and put right; anything else is a fault of ours, and keeps its traceback.
USER_ERRORS = (ValueError, IndexError, OSError, MemoryError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    module, function = arguments.run.split(":")
    try:
        return getattr(import_module(f"lowbit.cli.{module}"), function)(arguments) or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as with `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (
            not isinstance(error, USER_ERRORS) and type(error).__name__ != "OutOfMemoryError"
        ):  # torch's, not imported here
            raise
        print(f"lowbit: {error}", file=sys.stderr)
        return 1


def _number(kind: type, lowest: float, highest: float = float("inf")) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not lowest <= kind(text) <= highest:
            raise argparse.ArgumentTypeError(
                f"must be at least {lowest}" + f" and at most {highest}" * (highest < 1e99)
            )
        return kind(text)

    parse.__name__ = kind.__name__  # argparse names it in its error
    return parse


def _serving(*left_out: str) -> argparse.ArgumentParser:
    """The options that stand for a service's settings."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.set_defaults(name=None, **vars(Settings()))
    for field in (field for field in fields(Settings) if field.name not in left_out):
        flag, summary = f"--{field.name.replace('_', '-')}", field.metadata["help"]
        summary += f" (default: {field.default})" if field.default else ""
        if field.type is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        else:
            kind = _number(float if field.type is float else int, field.metadata["lowest"], 2**31)
            parser.add_argument(flag, type=kind, metavar="N", help=summary)
    parser.add_argument("--ray-address", metavar="ADDRESS", help="a Ray cluster (default: a new one on this machine)")
    return parser


def _parser() -> argparse.ArgumentParser:
    count = _number(int, 1)
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a name on huggingface.co, or a folder")
    model.add_argument("--low-bit", metavar="FORMAT", help="the weights' format (default: sym_int4)")
    model.add_argument(
        "--kv-cache-bits", type=int, choices=(16, 8), default=16, help="bits of each cached key and value (default: 16)"
    )
    model.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, xpu or mps (default: cpu)")
    model.add_argument("--threads", type=count, help="CPU threads (default: torch's, one per core)")
    model.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's own Python code")

    text = argparse.ArgumentParser(add_help=False)
    text.add_argument("--max-new-tokens", type=count, default=512, metavar="N", help="(default: 512)")
    text.add_argument("--system", metavar="TEXT", help="a system message")
    text.add_argument("--temperature", type=_number(float, 0), help="0 is greedy (default: the model's own setting)")
    text.add_argument("--top-p", type=_number(float, 0, 1), help="sample from the likeliest tokens up to this total")
    text.add_argument("--seed", type=int, help="make sampling repeatable")

    parser = argparse.ArgumentParser(prog="lowbit", description="Run Hugging Face models in low-bit weights.")
    parser.add_argument("--version", action="version", version=f"lowbit {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: str, summary: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, parents=parents)
        added.set_defaults(run=run)
        return added

    generate = command("generate", "text:generate", "answer one prompt", model, text)
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    generate.add_argument(
        "--image", action="append", default=[], metavar="PATH_OR_URL", help="show the model an image; may be repeated"
    )
    command("chat", "text:chat", "talk with a model; /clear starts again and /exit leaves", model, text)

    serve = command("serve", "serve:serve", "run an OpenAI-compatible server", model, _serving())
    serve.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1, which only this machine can reach)")
    serve.add_argument("--port", type=_number(int, 0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    serve.add_argument("--api-key", metavar="KEY", help="what clients must send (default: $LOWBIT_API_KEY, or none)")
    serve.add_argument("--name", help="what clients call the model (default: MODEL)")
    serve.add_argument("--replicas", type=count, metavar="N", help="run N copies on Ray Serve")

    unlimited = _serving("max_queue", "max_body_mb")
    batch = command("batch", "batch:batch", "answer a file of prompts; run it again to resume", model, text, unlimited)
    batch.set_defaults(max_queue=sys.maxsize)
    batch.add_argument("input", metavar="IN.jsonl", help='lines such as {"prompt": "..."} or {"messages": [...]}')
    batch.add_argument("output", metavar="OUT.jsonl", help="gets a row for each of them")
    batch.add_argument("--raw", action="store_true", help="continue each prompt, without the chat template")
    batch.add_argument("--workers", type=count, metavar="N", help="run N copies on Ray Data")

    bench = command("bench", "bench:bench", "measure speed, load time and memory", model)
    bench.add_argument("--prompt-tokens", type=count, default=512, metavar="N", help="(default: 512)")
    bench.add_argument("--new-tokens", type=count, default=64, metavar="N", help="(default: 64)")
    bench.add_argument("--batch-size", type=count, default=1, metavar="N", help="(default: 1)")
    bench.add_argument("--rounds", type=count, default=5, metavar="N", help="(default: 5)")
    bench.add_argument("--random-weights", action="store_true", help="use only MODEL's config, or a config.json")
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")

    convert = command("convert", "convert:convert", "quantize a model and save it", model)
    convert.add_argument("folder", metavar="FOLDER", help="where to write it, with its tokenizer")

    evaluate = command("eval", "evaluate:evaluate", "compare formats (--low-bit A,B,C) with float32 on a text", model)
    evaluate.add_argument("--text", required=True, metavar="FILE", help="UTF-8 text like that which you will use")
    evaluate.add_argument("--window", type=_number(int, 2), default=512, metavar="N", help="tokens (default: 512)")
    evaluate.add_argument("--windows", type=count, default=8, metavar="N", help="how many to score (default: 8)")
    evaluate.add_argument(
        "--passages",
        type=_number(int, 0),
        default=100,
        metavar="N",
        help="lines whose last token is predicted (default: 100)",
    )
    evaluate.add_argument("--plot", metavar="FILE", help="also draw KL against size, as .png, .svg or .pdf")

    command("doctor", "doctor:doctor", "check that this machine can run the kernels")
    return parser
