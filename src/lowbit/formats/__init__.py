"""Weight formats as data, with the plain torch quantize and dequantize that specify them."""

from lowbit.formats.catalog import FORMATS, GROUP_SIZE, Format, for_dtype, for_tables, resolve
from lowbit.formats.matrix import MAX_COLUMNS, PAD, Matrix, pad_columns, padded
from lowbit.formats.rounding import dequantize, levels, quantize, round_input

__all__ = [
    "FORMATS",
    "GROUP_SIZE",
    "MAX_COLUMNS",
    "PAD",
    "Format",
    "Matrix",
    "dequantize",
    "for_dtype",
    "for_tables",
    "levels",
    "pad_columns",
    "padded",
    "quantize",
    "resolve",
    "round_input",
]
