"""IPEX's settings for weight-only quantization, which `lowbit.llm.optimize` takes."""

import warnings
from dataclasses import dataclass
from enum import IntEnum


class WoqWeightDtype(IntEnum):
    INT8 = 1
    INT4 = 2
    NF4 = 3
    FP8 = 4


class WoqLowpMode(IntEnum):
    NONE = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3


@dataclass(frozen=True)
class WeightOnlyConfig:
    low_bit: str


_FORMATS = dict(zip(WoqWeightDtype, ("sym_int8", "sym_int4", "nf4", "fp8")))


def get_weight_only_quant_qconfig_mapping(
    *,
    weight_dtype: WoqWeightDtype = WoqWeightDtype.INT8,
    lowp_mode: WoqLowpMode = WoqLowpMode.NONE,
    group_size: int = -1,
) -> WeightOnlyConfig:
    """Name the format for `weight_dtype`. A format fixes its own arithmetic and groups, so asking for others warns."""
    if weight_dtype not in _FORMATS:
        raise ValueError(f"weight_dtype must be one of WoqWeightDtype's members, not {weight_dtype!r}.")
    low_bit = _FORMATS[weight_dtype]
    if WoqLowpMode(lowp_mode) not in (WoqLowpMode.NONE, WoqLowpMode.INT8):
        warnings.warn(f"lowp_mode has no effect: {low_bit} multiplies in int8.", stacklevel=2)
    if group_size != -1:
        warnings.warn(f"group_size has no effect: {low_bit} has groups of its own.", stacklevel=2)
    return WeightOnlyConfig(low_bit)
