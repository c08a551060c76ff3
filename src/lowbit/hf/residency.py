"""Give memory back to the system while loading, where it offers a way."""

import ctypes
import mmap
import os
from contextlib import suppress

import numpy
from torch import Tensor

from lowbit.hf.stored import Stored

_libc = ctypes.CDLL(None) if os.name == "posix" else None
PRESENT_ONLY_HERE, SWAPPED = 0b100, 0b010  # the top three bits of a page's entry in /proc/self/pagemap


def release_pages(tensor: Tensor) -> None:
    """Drop a mapped tensor's pages from this process, unless they have been written to. Its values stay the same."""
    if _libc is None or isinstance(tensor, Stored) or not tensor.is_cpu or not tensor.is_contiguous():
        return
    first, stop = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    if first < stop and not tensor.untyped_storage().resizable() and _are_in_a_file(first, stop - first):
        start, size = first * mmap.PAGESIZE, (stop - first) * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _are_in_a_file(first: int, count: int) -> bool:
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pages:
        states = numpy.frombuffer(os.pread(pages.fileno(), 8 * count, 8 * first), numpy.uint64) >> numpy.uint64(61)
        return len(states) == count and not numpy.isin(states, (PRESENT_ONLY_HERE, SWAPPED)).any()
    return False


def trim_heap() -> None:
    """glibc keeps freed activations that lie between small live objects: 0.5 GB over a pass through 1.7B weights."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]
