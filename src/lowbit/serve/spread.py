"""A file of prompts, spread over workers by Ray Data. Import this only inside `cluster.connected`."""

import asyncio
import json
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError

from lowbit.serve import cluster
from lowbit.serve.batch import Defaults, Row, answer_all
from lowbit.serve.results import Line
from lowbit.serve.service import Service
from lowbit.serve.worker import log

MOST_LINES = 256  # in one task; a kill loses only the tasks in hand
ATTEMPTS = 2  # in a row that may fail without a single answer
NOTICE_SECONDS = 2


class Answerer:
    def __init__(self, load: Callable[[], Service], defaults: Defaults) -> None:
        self._service, self._defaults = load(), defaults

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        rows: list[Row] = []
        lines = [Line(int(number), bytes(data)) for number, data in zip(batch["number"], batch["data"])]
        asyncio.run(answer_all(self._service, lines, self._defaults, rows.append))
        return {"row": list(map(json.dumps, rows))}


def answer_spread(
    load: Callable[[], Service],
    lines: list[Line],
    defaults: Defaults,
    write: Callable[[Row], None],
    count: int,
    resources: dict[str, int],
) -> None:
    """When a worker is lost, the rest starts again on as many as then fit. Ray alone would wait for its node."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its errors are raised here too
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    remaining, failures = {line.number: line for line in lines}, 0
    while remaining:
        workers, _ = cluster.room(count, resources["num_cpus"], bool(resources["num_gpus"]))
        if not workers:
            raise OSError("No node with room for the model is left. Run the command again to carry on.")
        tasks = max(-(-len(remaining) // MOST_LINES), min(len(remaining), 4 * workers))
        answers = ray.data.from_items(
            [line._asdict() for line in remaining.values()], override_num_blocks=tasks
        ).map_batches(
            Answerer,
            fn_constructor_args=(load, defaults),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=workers),
            max_restarts=0,
            **resources,
        )
        try:
            for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
                for row in map(json.loads, batch["row"]):
                    del remaining[row["line"]]
                    write(row)
                failures = 0
        except (RayActorError, ObjectLostError) as error:
            failures += 1
            if failures > ATTEMPTS or getattr(error, "actor_init_failed", False):
                raise OSError(f"The workers failed: {str(error).strip().splitlines()[-1]}") from error
            log.warning("A worker was lost. The %d lines that remain start again.", len(remaining))
            time.sleep(NOTICE_SECONDS)
