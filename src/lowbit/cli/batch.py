"""`lowbit batch`."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lowbit.cli.serve import load_service, on_cluster, settings_of
from lowbit.serve import cluster
from lowbit.serve.results import Line, read_lines, results

FIELDS = {"max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p", "seed": "seed"}


def batch(arguments: Namespace) -> int:
    if arguments.ray_address and not arguments.workers:
        raise ValueError("--ray-address goes with --workers.")
    if arguments.raw and arguments.system:
        raise ValueError("--system needs a chat template, so it cannot go with --raw.")
    source, failures = Path(arguments.input), []
    if not (lines := read_lines(source)):
        raise ValueError(f"{source} holds no prompts.")
    with results(Path(arguments.output), lines) as (remaining, append):
        with tqdm(total=len(lines), initial=len(lines) - len(remaining), unit="line", disable=None) as progress:

            def write(row: dict[str, Any]) -> None:
                append(row)
                if "error" in row:
                    failures.append(row["line"])
                    progress.write(f"{source}, line {row['line']}: {row['error']['message']}", file=sys.stderr)
                progress.update()

            if kept := len(lines) - len(remaining):
                progress.write(f"Keeping the {kept} answers of an earlier run.", file=sys.stderr)
            if remaining:
                _answer(arguments, remaining, write)
    summary = f"{len(lines) - len(failures)} of {len(lines)} lines are answered in {arguments.output}."
    print(summary + " Run the command again to retry the others." * bool(failures), file=sys.stderr)
    return bool(failures)


def _answer(arguments: Namespace, lines: list[Line], write: Callable[[dict[str, Any]], None]) -> None:
    settings_of(arguments)
    from lowbit.serve.batch import Defaults, answer_all

    fields = {field: value for name, field in FIELDS.items() if (value := getattr(arguments, name)) is not None}
    defaults = Defaults(fields, arguments.system, arguments.raw)
    if not arguments.workers:
        with closing(load_service(arguments)) as service:
            return asyncio.run(answer_all(service, lines, defaults, write))
    with cluster.connected(arguments.ray_address):
        from lowbit.serve.spread import answer_spread

        load, resources = on_cluster(arguments, arguments.workers)
        answer_spread(load, lines, defaults, write, arguments.workers, resources)
