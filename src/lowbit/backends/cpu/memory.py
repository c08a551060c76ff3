"""Memory on huge pages, where the system gives them: streaming then misses the TLB 512 times less often."""

import math
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from lowbit.backends.cpu.jit.language import CACHE_LINE
from lowbit.formats import padded

HUGE_PAGE = 2 << 20
CHUNK = 16 * HUGE_PAGE


def _map(size: int) -> tuple[mmap.mmap, int]:
    """Zeroed memory that costs nothing until it is touched, and the offset of its first whole huge page."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    region = mmap.mmap(-1, size + HUGE_PAGE, **private)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    return region, -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % HUGE_PAGE


class Arena:
    """Cuts zeroed tensors from shared chunks. A chunk goes back to the system with the last of its tensors."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunk: Callable[[], mmap.mmap | None] = lambda: None
        self._next = self._stop = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = padded(count * dtype.itemsize, CACHE_LINE)
        with self._lock:
            chunk = self._chunk()
            if chunk is None or self._next + size > self._stop:
                capacity = max(CHUNK, 4 * size if size < CHUNK else size)
                chunk, self._next = _map(capacity)
                self._chunk, self._stop = weakref.ref(chunk), self._next + capacity
            offset, self._next = self._next, self._next + size
        return torch.frombuffer(chunk, dtype=dtype, count=count, offset=offset).view(shape)
