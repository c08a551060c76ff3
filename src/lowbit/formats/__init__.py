"""Weight formats as data, with the plain torch quantize and dequantize that specify them."""

from lowbit.formats.catalog import FORMATS, STEP, Format, for_dtype, for_tables, named, resolve
from lowbit.formats.grouped import Codes, check, hold
from lowbit.formats.matrix import MAX_COLUMNS, PAD, Matrix, pad_columns, padded
from lowbit.formats.rounding import dequantize, levels, quantize, round_input

__all__ = [
    "FORMATS",
    "MAX_COLUMNS",
    "PAD",
    "STEP",
    "Codes",
    "Format",
    "Matrix",
    "check",
    "dequantize",
    "for_dtype",
    "for_tables",
    "hold",
    "levels",
    "named",
    "pad_columns",
    "padded",
    "quantize",
    "resolve",
    "round_input",
]
