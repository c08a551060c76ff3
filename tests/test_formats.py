from dataclasses import replace

import pytest
import torch
from matrices import IMPORTED, codes_like, each
from tiny import error

from lowbit import formats
from lowbit.backends.reference import ReferenceBackend
from lowbit.formats import transform

REFERENCE = ReferenceBackend(torch.device("cpu"))


def round_trip(weight, name, scales=None):
    scales = transform.random_signs(weight.shape[1], weight.device) if scales is None else scales
    return formats.dequantize(REFERENCE.quantize([weight], formats.resolve(name), scales))


ERRORS = {
    **{"sym_int2": 0.32, "nf3": 0.16, "sym_int4": 0.078, "asym_int4": 0.07, "nf4": 0.081, "fp4": 0.095},
    **{"sym_int5": 0.042, "asym_int5": 0.04, "sym_int6": 0.025, "fp6": 0.026, "sym_int8": 0.009, "fp8": 0.028},
    **{"fp8_e4m3": 0.028, "fp8_e5m2": 0.055, "bf16": 0.002, "fp16": 3e-4, "fp32": 1e-9},
}


@pytest.mark.parametrize("name", formats.FORMATS)
def test_rounding_error_of_gaussian_weights(name):
    weight = torch.randn(64, 1024)
    assert error(round_trip(weight, name), weight) < ERRORS[name]


@each([name for name, format in formats.FORMATS.items() if format.is_integer])
def test_levels_fit_int8(format):
    weight = torch.cat([torch.randn(32, 256) ** 3, transform.hadamard(torch.rand(32, 256) + 3)])
    levels = formats.levels(REFERENCE.quantize([weight], format, torch.ones(256)))
    assert levels.min() >= -128 and format.span // 3 <= levels.max() <= 127


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_fp8_levels_are_what_torch_rounds_to(name, dtype):
    weight = torch.randn(64, 256)
    matrix = REFERENCE.quantize([weight], formats.resolve(name), torch.ones(256))
    levels, exact = formats.levels(matrix), transform.hadamard(weight) / matrix.row_scales[:, None]
    assert torch.equal(levels.to(dtype).float(), levels)
    assert torch.equal(exact.to(dtype).float()[exact.abs() > 8], levels[exact.abs() > 8])


@each(IMPORTED)
def test_other_tools_codes_are_held_exactly(format):
    held = codes_like(format, torch.randn(5, 320 + 32))
    scales, offsets = (x.repeat_interleave(format.group_size, 1)[:, :352] for x in (held.scales, held.offsets))
    matrix = formats.hold([held, held])
    assert matrix.format == format
    assert torch.equal(
        formats.dequantize(matrix.part(1))[:, held.inputs()], scales * (held.codes.float() - format.offset) + offsets
    )


def test_an_order_that_repeats_a_column_is_refused():
    held = codes_like(formats.named("int4_g32_f16"), torch.randn(5, 64))
    with pytest.raises(ValueError, match="each column once"):
        formats.hold([replace(held, order=torch.full((64,), 99))])


def test_rarer_names_resolve_to_the_nearest_format():
    names = ["woq_int4", "gguf_q4k_m", "mixed_fp8", "gguf_iq2_xxs", "q6_k"]
    assert [formats.resolve(name).name for name in names] == ["sym_int4", "sym_int4", "fp8", "sym_int2", "sym_int6"]


def test_the_layout_of_4_bit_codes():
    codes = torch.zeros(64, 32, dtype=torch.uint8)
    codes[0, 1] = 0xF3
    matrix = formats.Matrix(formats.resolve("sym_int4"), (1,), 64, codes, torch.full((64, 2), 0x25, dtype=torch.uint8))
    assert formats.levels(matrix)[0, [0, 1, 17]].tolist() == [-14, -8, 16]


@pytest.mark.parametrize(
    ("name", "code", "value"),
    [("sym_int2", 2, 0), ("nf3", 6, 5), ("nf4", 1, -14), ("fp4", 14, 8), ("asym_int5", 19, 3), ("fp6", 55, 30)],
)
def test_the_layout_of_other_codes_is_as_checkpoints_have_it(name, code, value):
    format = formats.resolve(name)
    matrix = REFERENCE.allocate(format, [1], 64)
    for plane, bits in zip(
        (matrix.codes, matrix.high_codes), format.planes
    ):  # column 53 is column 21 of the second step
        plane[0, 4 * bits + 21 % (4 * bits)], code = code % 2**bits << 21 // (4 * bits) * bits, code >> bits
    matrix.group_scales[0, 53 // format.group_size] = 0x15
    assert formats.levels(matrix)[0, 53] == value + 2


def test_channel_scales_protect_loud_inputs():
    weight, x = torch.randn(64, 256), torch.randn(500, 256)
    x[:, :4] *= 50
    scales = transform.balanced_scales(x.square().mean(0), weight.square().mean(0))
    plain, balanced = (error(x @ round_trip(weight, "sym_int4", s).T, x @ weight.T) for s in (None, scales))
    assert balanced < 0.5 * plain


@pytest.mark.parametrize("power", [0.0, float("inf"), float("nan")])
def test_useless_statistics_give_plain_signs(power):
    assert transform.balanced_scales(torch.full((70,), power), torch.ones(70)).abs().eq(1).all()


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'gguf_iq1_s'.*sym_int4"):
        formats.resolve("gguf_iq1_s")
