"""Repeat a call's launches on other tensors. Choosing tiles and finding kernels takes ten times as long as that."""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lowbit.backends.gpu.target import Launch
from lowbit.formats import padded


class Replay:
    """Any tensor of the launches that is not `given` is a temporary. They run on the same stream each time.

    A call lists all its values, from which each launch picks its arguments: the given addresses, the temporaries',
    the constants, and then the tuples of addresses.
    """

    def __init__(self, launches: Sequence[Launch], given: Sequence[Tensor | None], stream: int) -> None:
        homes = {tensor.data_ptr(): index for index, tensor in enumerate(given) if tensor is not None}
        calls = [launch.raw_arguments(stream) for launch in launches]
        tuples = [x for call in calls for x in call if _holds_tensors(x)]
        leaves = [x for values in (*calls, *tuples) for x in values if not _holds_tensors(x)]
        spare = {x.data_ptr(): x for x in leaves if isinstance(x, Tensor) and x.data_ptr() not in homes}
        *self._offsets, self._size = accumulate((padded(x.nbytes, 256) for x in spare.values()), initial=0)
        homes |= {address: index for index, address in enumerate(spare, len(given))}
        self._constants = [x for x in leaves if not isinstance(x, Tensor)]
        places = {id(x): index for index, x in enumerate([*self._constants, *tuples], len(given) + len(spare))}

        def picker(values: Sequence[Any]) -> itemgetter:
            return itemgetter(*(homes[x.data_ptr()] if isinstance(x, Tensor) else places[id(x)] for x in values))

        self._tuples = [picker(values) for values in tuples]
        self._launches = [(launch.kernel.run, picker(call)) for launch, call in zip(launches, calls)]
        self._device = next(tensor.device for tensor in given if tensor is not None)

    def __call__(self, *addresses: int | None) -> None:
        """Of tensors like the first call's, aligned to 16 bytes."""
        spare = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        values = [*addresses, *map(spare.data_ptr().__add__, self._offsets), *self._constants]
        values += [pick(values) for pick in self._tuples]
        for run, pick in self._launches:
            run(*pick(values))


def _holds_tensors(value: object) -> bool:
    return isinstance(value, tuple) and any(isinstance(x, Tensor) for x in value)
