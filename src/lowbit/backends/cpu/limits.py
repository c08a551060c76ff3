"""Measure this machine's memory rate and integer peak."""

import time
from collections.abc import Iterable

import torch

from lowbit.backends.base import Limits
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.jit.kernel import Call
from lowbit.backends.cpu.jit.language import LANES
from lowbit.backends.cpu.kernels import limits
from lowbit.backends.cpu.memory import Arena
from lowbit.backends.cpu.team import Plan

READ_BYTES = 1 << 30  # well beyond any cache
STEPS = 100_000


def measure(isa: Isa) -> Limits:
    data = Arena().zeros((READ_BYTES,), torch.uint8).fill_(1)
    reads = (
        limits.read(isa, streams, ahead, scratch=4096, data=data, tasks=READ_BYTES // limits.READ_TASK_BYTES)
        for streams in (1, 2, 4, 8)
        for ahead in (0, 1024)
    )
    tasks = 32 * torch.get_num_threads()
    products = limits.multiply(isa, scratch=4096, operands=data, tasks=tasks, steps=STEPS)
    operations = 2 * 4 * LANES * isa.tile.rows * isa.tile.vectors * STEPS * tasks
    return Limits(READ_BYTES / _fastest(reads), operations / _fastest([products] * 3))


def _fastest(calls: Iterable[Call]) -> float:
    times = []
    for plan in (Plan([call]) for call in calls):
        for _ in range(4):
            start = time.perf_counter()
            plan.run()
            times.append(time.perf_counter() - start)
    return min(times)
