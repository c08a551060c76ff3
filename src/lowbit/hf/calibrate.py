"""Quantize a model during one forward pass over made-up inputs.

Each weight is rounded when the pass first multiplies by it, with the statistics of that input, and the pass goes on
through the rounded weight. Weights that are mapped from a checkpoint are therefore read, and let go, one at a time.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from lowbit.backends import Backend
from lowbit.formats import Format, transform
from lowbit.hf import residency, samples
from lowbit.hf.packed import PackedWeight, Storage, install, uninstall
from lowbit.hf.targets import Target
from lowbit.hf.view import multiply_in_turn

JOBS_PER_TRIM = 16


class _Finished(Exception):
    pass


class Job:
    """Weights that become one matrix."""

    def __init__(self, targets: list[Target], format: Format, backend: Backend, dtype: torch.dtype | None) -> None:
        self.targets, self.format, self.backend, self.dtype = targets, format, backend, dtype
        self.input_power: Tensor | None = None
        self.results: list[PackedWeight] = []

    def observe(self, x: Tensor) -> None:
        power = x.reshape(-1, x.shape[-1]).float().square().sum(0).to(self.backend.device)
        self.input_power = power if self.input_power is None else self.input_power + power

    def finish(self) -> None:
        is_stack = self.targets[0].weight.ndim == 3
        power = sum(checked_power(target, self.format, self.backend) for target in self.targets)
        assert isinstance(power, Tensor)
        scales = (
            transform.random_signs(len(power), power.device)
            if self.input_power is None
            else transform.balanced_scales(self.input_power, power)
        )
        weights = self.targets[0].weight.unbind() if is_stack else [target.weight for target in self.targets]
        storage = Storage(self.backend.quantize(weights, self.format, scales), self.backend)
        for part, target in enumerate(self.targets):
            is_lookup = all(isinstance(place.owner, nn.Embedding) for place in target.places)
            calibrated = self.input_power is not None or is_lookup or not self.format.is_integer
            result = PackedWeight(storage, None if is_stack else part, self.dtype or target.parameter.dtype, calibrated)
            for place in target.places:
                install(place.owner, place.name, result, place.flipped)
            self.results.append(result)
            residency.release_pages(target.parameter)
        self.targets.clear()


def checked_power(target: Target, format: Format, backend: Backend) -> Tensor:
    """The sum of squares of each column, of a weight that the format can hold."""
    weight, name = target.weight, target.places[0].tensor_name
    power = sum(map(backend.column_power, weight.unbind() if weight.ndim == 3 else [weight]))
    assert isinstance(power, Tensor)
    limit = torch.finfo(format.dtype or torch.float32).max
    if not power.sqrt().max() <= limit:  # it bounds every weight, so look closer only now
        check_finite(name, weight)
        if weight.abs().max() > limit:
            raise ValueError(f"{name} holds values too large for {format.name}. Use bf16 instead.")
    return power


def check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity. The checkpoint is damaged: download or save it again.")


class Pending:
    """The source of a weight's view until its job is done."""

    def __init__(self, job: Job, part: int, reached: Callable[[Job], None]) -> None:
        self._job, self._part, self._reached = job, part, reached
        target = job.targets[part]
        self.shape, self.dtype = tuple(target.weight.shape), job.dtype or target.parameter.dtype
        self.device = job.backend.device

    def multiply(self, x: Tensor, expert: int, bias: Tensor | None = None) -> Tensor:
        if not self._job.results:
            self._job.observe(x)
            if len(self.shape) == 3:  # experts pool their statistics, so they stay in float until all have run
                y = (x.float() @ self.read(expert).float().T).to(x.dtype)
                return y if bias is None else y + bias
            self._reached(self._job)
        return self._job.results[self._part].multiply(x, expert, bias)

    def multiply_chosen(self, x: Tensor, experts: Tensor) -> Tensor:
        return multiply_in_turn(self, x, experts)

    def lookup(self, ids: Tensor) -> Tensor:
        if self._job.results:
            return self._job.results[self._part].lookup(ids)
        weight = self._job.targets[self._part].weight
        return weight[ids.to(weight.device)].to(self.device, self.dtype)

    def read(self, expert: int | None) -> Tensor:
        if self._job.results:
            return self._job.results[self._part].read(expert)
        weight = self._job.targets[self._part].weight
        return (weight if expert is None else weight[expert]).to(self.device, self.dtype)


def run(model: nn.Module, jobs: list[Job]) -> str | None:
    """Do every job. Gives the reason if the pass could not run to its end."""
    waiting, problem = dict.fromkeys(jobs), None
    progress = logging.tqdm(total=len(jobs), desc="Quantizing", unit="matrix", leave=False)

    def finish(job: Job) -> None:
        job.finish()
        del waiting[job]
        progress.update()
        if len(waiting) % JOBS_PER_TRIM == 0:
            residency.trim_heap()

    def reached(job: Job) -> None:
        for observed in [other for other in waiting if other.input_power is not None]:
            finish(observed)
        if not waiting:
            raise _Finished

    try:
        for job in jobs:
            _defer(job, reached)
        for show in samples.passes(model) if isinstance(model, PreTrainedModel) else ():
            if not any(job.format.is_integer and job.input_power is None for job in waiting):
                break
            try:
                with suppress(_Finished), torch.autocast(jobs[0].backend.device.type, enabled=False):
                    show(model, jobs[0].backend.device)
            except Exception as error:  # many models need other inputs; a job that failed fails again below
                problem = f"{type(error).__name__}: {error}".splitlines()[0]
        for job in list(waiting):
            finish(job)
    finally:
        progress.close()
        for target in (target for job in waiting for target in job.targets):
            for place in target.places:
                uninstall(place.owner, place.name, target.parameter)
    return problem


def _defer(job: Job, reached: Callable[[Job], None]) -> None:
    for part, target in enumerate(job.targets):
        for place in target.places:
            install(place.owner, place.name, Pending(job, part, reached), place.flipped)
