"""What a caller asks of a conversion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowbit import formats

DEFAULT_FORMAT = "sym_int4"
AUTO = "auto"  # for `from_pretrained`: a low-bit checkpoint as it is, and any other in the default format
KV_CACHE_BITS = "lowbit_kv_cache_bits"  # on the text config, unless it is 16


@dataclass(frozen=True)
class Options:
    low_bit: str | None = DEFAULT_FORMAT  # None keeps each weight as it is
    fast_path: bool = True
    skipped: Sequence[str] = ()
    cpu_embedding: bool = False
    kv_cache_bits: int = 16
    mixed_precision: bool = False  # 8 bits for the head and the embedding, whatever the rest has
    selects: Callable[[str], bool] = lambda path: True  # modules that it turns down stay in float too

    def __post_init__(self) -> None:
        if self.low_bit not in (None, AUTO):
            formats.resolve(self.low_bit)
        if isinstance(self.skipped, str) or not all(isinstance(name, str) for name in self.skipped):
            raise TypeError('modules_to_not_convert must be a list of module names, such as ["lm_head"].')
        if self.kv_cache_bits not in (16, 8):
            raise ValueError(f"kv_cache_bits must be 16 or 8, not {self.kv_cache_bits!r}.")

    @property
    def format(self) -> formats.Format | None:
        return None if self.low_bit is None else formats.resolve(self.low_bit)

    @property
    def bits(self) -> int | None:
        return self.format.bits if self.format else None


def parse_dtype(given: torch.dtype | str | None) -> torch.dtype | str | None:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype not in (None, "auto", torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f'dtype must be float32, bfloat16, float16 or "auto", not {given!r}.')
    return dtype
