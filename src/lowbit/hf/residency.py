"""Give memory back to the system while loading, where it offers a way."""

import ctypes
import mmap
import os

from torch import Tensor

_libc = ctypes.CDLL(None) if os.name == "posix" else None


def release_pages(tensor: Tensor) -> None:
    """Drop a mapped tensor's pages from this process. The mapping itself lasts as long as any tensor of its file."""
    if _libc and tensor.is_cpu and tensor.is_contiguous() and not tensor.untyped_storage().resizable():
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = max(0, tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps freed activations that lie between small live objects: 0.5 GB over a pass through 1.7B weights."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]
