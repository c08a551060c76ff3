"""The formats and their names."""

from dataclasses import dataclass

import torch

GROUP_SIZE = 32


@dataclass(frozen=True)
class Format:
    """How one weight is stored.

    An integer format holds `level * row scale` for transformed inputs. A level fits int8, so a row's dot product with
    an int8 input is one exact integer sum. With 8 bits the level is `code - offset`. With 4 it is
    `scale * (code - 8) + 2 * shift - 8`, where a group's byte is `16 * scale + shift`.
    A float format holds the weight itself as `dtype`.
    """

    name: str
    bits: int
    dtype: torch.dtype | None = None

    @property
    def is_integer(self) -> bool:
        return self.dtype is None

    @property
    def offset(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def has_group_scales(self) -> bool:
        return self.bits < 8


FORMATS = {
    entry.name: entry
    for entry in (
        Format("sym_int4", 4),
        Format("sym_int8", 8),
        Format("bf16", 16, torch.bfloat16),
        Format("fp16", 16, torch.float16),
        Format("fp32", 32, torch.float32),
    )
}


def resolve(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown low-bit format {name!r}. Use one of: {', '.join(FORMATS)}.")
    return FORMATS[name]


def for_dtype(dtype: torch.dtype) -> Format:
    """The float format that holds `dtype` unchanged."""
    for entry in FORMATS.values():
        if entry.dtype == dtype:
            return entry
    raise ValueError(f"lowbit cannot hold {dtype} weights unchanged. Cast the model to float32, bfloat16 or float16.")


def for_tables(body: Format) -> Format:
    """The format of the head and the embedding, which lose too much below 8 bits."""
    return FORMATS["sym_int8"] if body.bits < 8 else body
