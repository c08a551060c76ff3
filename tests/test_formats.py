import pytest
import torch
from tiny import error

from lowbit import formats
from lowbit.backends.reference import ReferenceBackend
from lowbit.formats import transform

REFERENCE = ReferenceBackend(torch.device("cpu"))


def round_trip(weight, name, scales=None):
    scales = transform.random_signs(weight.shape[1], weight.device) if scales is None else scales
    return formats.dequantize(REFERENCE.quantize([weight], formats.resolve(name), scales))


@pytest.mark.parametrize(
    ("name", "most"), [("sym_int4", 0.078), ("sym_int8", 0.009), ("bf16", 0.002), ("fp16", 3e-4), ("fp32", 1e-9)]
)
def test_rounding_error_of_gaussian_weights(name, most):
    weight = torch.randn(64, 1024)
    assert error(round_trip(weight, name), weight) < most


def test_levels_fit_int8_and_use_its_range():
    weight = torch.randn(64, 256) ** 3
    matrix = REFERENCE.quantize([weight], formats.resolve("sym_int4"), transform.random_signs(256, weight.device))
    assert 105 <= formats.levels(matrix).abs().max() <= 128


def test_the_layout_of_4_bit_codes():
    codes = torch.zeros(64, 32, dtype=torch.uint8)
    codes[0, 1] = 0xF3
    matrix = formats.Matrix(formats.resolve("sym_int4"), (1,), 64, codes, torch.full((64, 2), 0x25, dtype=torch.uint8))
    assert formats.levels(matrix)[0, [0, 1, 17]].tolist() == [-14, -8, 16]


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
    with pytest.raises(ValueError, match=r"'int3'.*sym_int4"):
        formats.resolve("int3")
