"""Repeat a call's launches on other tensors. Choosing tiles and finding kernels takes ten times as long as that."""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lowbit.backends.gpu.launch import new_arrivals
from lowbit.backends.gpu.target import Launch
from lowbit.formats import padded

SCRATCH_BYTES = 16 << 20


class Lane:
    """A stream, and the memory that its launches use one after another."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.stream, self.arrivals, self.counters = stream, new_arrivals(device), new_arrivals(device)
        self.scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)


class Replay:
    """Any tensor of the launches that is neither `given` nor the lane's is a temporary.

    A call lists all its values, from which each launch picks its arguments: the given addresses, the temporaries',
    the constants, and then the tuples of addresses.
    """

    def __init__(self, launches: Sequence[Launch], given: Sequence[Tensor | None], lane: Lane) -> None:
        homes = {tensor.data_ptr(): index for index, tensor in enumerate(given) if tensor is not None}
        calls = [launch.raw_arguments(lane.stream) for launch in launches]
        tuples = [x for call in calls for x in call if _holds_tensors(x)]
        leaves = [x for values in (*calls, *tuples) for x in values if not _holds_tensors(x)]
        fixed = [lane.arrivals.data_ptr(), lane.counters.data_ptr()]
        spare = {x.data_ptr(): x for x in leaves if isinstance(x, Tensor) and x.data_ptr() not in (*homes, *fixed)}
        *self._offsets, self._size = accumulate((padded(x.nbytes, 256) for x in spare.values()), initial=0)
        homes |= {address: index for index, address in enumerate([*spare, *fixed], len(given))}
        self._constants = [*fixed, *(x for x in leaves if not isinstance(x, Tensor))]
        places = {id(x): index for index, x in enumerate([*self._constants, *tuples], len(given) + len(spare))}
        # Between two launches, another thread's could overwrite the scratch.
        self._needs_memory, self._lane = len(launches) > 1 or self._size > len(lane.scratch), lane
        if not self._needs_memory:
            self._constants[:0] = [lane.scratch.data_ptr() + offset for offset in self._offsets]

        def picker(values: Sequence[Any]) -> itemgetter:
            return itemgetter(*(homes[x.data_ptr()] if isinstance(x, Tensor) else places[id(x)] for x in values))

        self._tuples = [picker(values) for values in tuples]
        self._launches = [(launch.kernel.run, picker(call)) for launch, call in zip(launches, calls)]

    def __call__(self, *addresses: int | None) -> None:
        """Of tensors like the first call's, aligned to 16 bytes."""
        values = [*addresses]
        if self._needs_memory:
            spare = self._lane.scratch.new_empty(self._size)
            values += map(spare.data_ptr().__add__, self._offsets)
        values += self._constants
        for pick in self._tuples:
            values.append(pick(values))
        for run, pick in self._launches:
            run(*pick(values))


def _holds_tensors(value: object) -> bool:
    return isinstance(value, tuple) and any(isinstance(x, Tensor) for x in value)
