"""Repeat a call's launches on other tensors. Choosing tiles and finding kernels takes several times as long as that."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.backends.gpu.target import Launch
from lowbit.formats import padded


class Replay:
    """Any tensor that is neither `given` nor `fixed` is a temporary. Those within a tuple have to be fixed."""

    def __init__(self, launches: Sequence[Launch], given: Sequence[Tensor], fixed: Iterable[Tensor]) -> None:
        self._fixed = {tensor.data_ptr(): tensor for tensor in fixed}
        # By address: which of a later call's tensors it is, and how far into that. The temporaries share the last.
        self._homes = {tensor.data_ptr(): (index, 0) for index, tensor in enumerate(given)}
        self._size = 0
        self._launches = [self._detached(launch) for launch in launches]

    def _detached(self, launch: Launch) -> tuple[Any, list[Any], list[tuple[int, int, int]]]:
        moving = []
        for place, x in enumerate(launch.arguments):
            if isinstance(x, Tensor) and x.data_ptr() not in self._fixed:
                if x.data_ptr() not in self._homes:
                    self._homes[x.data_ptr()] = -1, self._size
                    self._size += padded(x.nbytes, 256)
                moving.append((place, *self._homes[x.data_ptr()]))
        return launch.start, [x.data_ptr() if isinstance(x, Tensor) else x for x in launch.arguments], moving

    def __call__(self, *given: Tensor) -> None:
        """They have the first call's shapes and types, and are aligned to 16 bytes."""
        spare = given[0].new_empty(self._size, dtype=torch.uint8)
        addresses = [tensor.data_ptr() for tensor in (*given, spare)]
        for start, template, moving in self._launches:
            arguments = template.copy()
            for place, home, offset in moving:
                arguments[place] = addresses[home] + offset
            start(*arguments)
