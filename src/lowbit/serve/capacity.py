"""Size a model's batcher to its device."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lowbit.backends.operations import BLOCK_SIZE
from lowbit.engine import Predictor
from lowbit.engine.batcher import Batcher, Job
from lowbit.engine.drafts import default_lookahead
from lowbit.engine.scheduler import Scheduler
from lowbit.serve.settings import Settings

GIB = 1 << 30


def batcher_for(predictor: Predictor, context: int, settings: Settings) -> Batcher:
    engine, backend = predictor.engine, predictor.engine.backend
    block, free = engine.pool.take().nbytes, _free_bytes(backend.device)
    if settings.cache_gb:
        blocks = int(settings.cache_gb * GIB) // block
        if not 1 <= blocks <= free // block:
            raise ValueError(f"The cache must have from {block / GIB:.2g} GiB to the {free / GIB:.1f} that are free.")
    else:  # a host's memory is shared with other programs
        room = min(free // 4, 4 * GIB) if backend.device.type == "cpu" else int(0.7 * free)
        blocks = max(1, min(room // block, settings.max_running * (context // BLOCK_SIZE + 2)))
    prefill = settings.prefill_tokens or (2048 if backend.is_asynchronous else 256)
    lookahead = default_lookahead(backend) if settings.lookahead is None else settings.lookahead
    scheduler = Scheduler[Job](blocks, settings.max_running, prefill, settings.prefix_reuse, engine.decoder.switch)
    return Batcher(predictor, scheduler, lookahead)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cpu" and (measure := getattr(torch.get_device_module(device), "mem_get_info", None)):
        return measure(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free
