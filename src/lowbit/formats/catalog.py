"""The formats and their names."""

import re
from dataclasses import dataclass
from itertools import product

import torch

STEP = 32  # columns whose codes are packed together


@dataclass(frozen=True)
class Format:
    """How one weight is stored. There are three kinds.

    Our own integer formats hold `level * row scale` for transformed inputs. A level fits int8, so a row's dot product
    with an int8 input is one exact integer sum. With 8 bits the level is `code - 128`. With fewer it is
    `scale * value + 2 * shift - 8`, where the value is the code's place on the grid and a group's byte is
    `16 * scale + shift`.

    An imported format holds another tool's codes as `group scale * value + group offset`, with no transform.

    A float format holds the weight itself as `dtype`.
    """

    name: str
    bits: int
    group_size: int = 0
    grid: tuple[int, ...] = ()  # the values, rising, unless they are all whole numbers from `-offset` on
    reach: float = 1.0  # the share of a group's extent that the search first lays the grid over
    scale_dtype: torch.dtype | None = None  # of an imported format's scales and offsets
    has_offsets: bool = False
    reorders: bool = False  # whether its columns take the inputs in another order
    dtype: torch.dtype | None = None

    @property
    def is_integer(self) -> bool:
        return self.dtype is None

    @property
    def is_imported(self) -> bool:
        return self.scale_dtype is not None

    @property
    def is_transformed(self) -> bool:
        return self.is_integer and not self.is_imported

    @property
    def has_group_bytes(self) -> bool:
        return self.bits < 8 and not self.is_imported

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths that a code is cut into, low bits first. Each is packed in a tensor of its own."""
        return {3: (2, 1), 5: (4, 1), 6: (4, 2)}.get(self.bits, (self.bits,))

    @property
    def offset(self) -> int:
        """A value plus this is never negative."""
        return -self.grid[0] if self.table else 1 << (self.bits - 1)

    @property
    def table(self) -> tuple[int, ...]:
        """Each code's value plus `offset`. Empty if that is the code itself, as it always is with 8 bits."""
        return tuple(value - self.grid[0] for value in self.grid) if self.bits < 8 else ()

    @property
    def span(self) -> int:
        return self.table[-1] if self.table else (1 << self.bits) - 1

    @property
    def max_scale(self) -> int:
        return min(15, 255 // self.span)


def _mirrored(*sizes: int) -> tuple[int, ...]:
    return (*(-size for size in reversed(sizes)), *sizes)


def _float_grid(mantissa_bits: int, largest: int) -> tuple[int, ...]:
    """The whole numbers that a float with so long a mantissa holds. Zero comes twice, as it has two signs."""
    return _mirrored(*(n for n in range(largest + 1) if n % (1 << max(0, n.bit_length() - 1 - mantissa_bits)) == 0))


FORMATS = {
    entry.name: entry
    for entry in (
        Format("sym_int2", 2, 32, reach=0.7),
        # A "normal float" grid follows the quantiles of the normal distribution, here in whole numbers.
        Format("nf3", 3, 32, _mirrored(1, 3, 5, 8), reach=0.9),
        Format("sym_int4", 4, 32),
        Format("asym_int4", 4, 16),
        Format("nf4", 4, 32, _mirrored(1, 3, 5, 7, 9, 11, 14, 18)),
        Format("fp4", 4, 32, _float_grid(1, 12)),
        Format("sym_int5", 5, 32, reach=1.05),
        Format("asym_int5", 5, 16, reach=1.05),
        Format("sym_int6", 6, 32, reach=1.1),
        Format("fp6", 6, 32, _float_grid(3, 60), reach=1.1),
        Format("sym_int8", 8),
        Format("fp8", 8, grid=_float_grid(3, 120)),
        Format("fp8_e4m3", 8, grid=_float_grid(3, 120)),
        Format("fp8_e5m2", 8, grid=_float_grid(2, 112)),
        Format("bf16", 16, dtype=torch.bfloat16),
        Format("fp16", 16, dtype=torch.float16),
        Format("fp32", 32, dtype=torch.float32),
    )
}

# ipex-llm's rarer names, as patterns, with the nearest of ours
NEAREST = {
    "woq_int4|q4_k|gguf_q4k_[sm]": "sym_int4",
    "mixed_fp4": "fp4",
    "mixed_fp8": "fp8",
    "q2_k|gguf_iq2_?x?xs": "sym_int2",
    "q5_k": "asym_int5",
    "q6_k": "sym_int6",
    "fp6_k": "fp6",
}

IMPORTED_BITS, IMPORTED_GROUP_SIZES = (2, 3, 4, 5, 6, 8), (128, 64, 32)


def imported(bits: int, group_size: int, scale_dtype: torch.dtype, has_offsets: bool, reorders: bool) -> Format:
    name = f"int{bits}_g{group_size}_f{8 * scale_dtype.itemsize}" + "_offset" * has_offsets + "_reordered" * reorders
    return Format(name, bits, group_size, scale_dtype=scale_dtype, has_offsets=has_offsets, reorders=reorders)


def resolve(name: str) -> Format:
    """A format that weights can be rounded to."""
    if isinstance(name, str):
        nearest = next((ours for pattern, ours in NEAREST.items() if re.fullmatch(pattern, name)), name)
        if nearest in FORMATS:
            return FORMATS[nearest]
    raise ValueError(f"Unknown low-bit format {name!r}. Use one of: {', '.join(FORMATS)}.")


def named(name: str) -> Format:
    """The format whose `name` this is, imported ones included."""
    choices = product(IMPORTED_BITS, IMPORTED_GROUP_SIZES, (torch.float16, torch.float32), (False, True), (False, True))
    return next((entry for choice in choices if (entry := imported(*choice)).name == name), None) or resolve(name)


def for_dtype(dtype: torch.dtype) -> Format:
    """The float format that holds `dtype` unchanged."""
    for entry in FORMATS.values():
        if entry.dtype == dtype:
            return entry
    raise ValueError(f"lowbit cannot hold {dtype} weights unchanged. Cast the model to float32, bfloat16 or float16.")


def for_tables(body: Format) -> Format:
    """The format of the head and the embedding, whose rounding goes straight into the logits."""
    if not body.is_integer:
        return body
    return FORMATS["sym_int6" if body.bits <= 4 and not body.is_imported else "sym_int8"]
