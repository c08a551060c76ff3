"""GPTQ, AWQ, compressed-tensors and fp8 folders."""

import json
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import build, error, fallbacks, prompt
from transformers.integrations import finegrained_fp8

import lowbit
from lowbit.hf.imported import keep
from lowbit.transformers import AutoModelForCausalLM

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_local_experts": 2}


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(keep, "CHUNK", 128 * 50)


def words(codes, bits):
    """Each row as one long little-endian number, cut into int32."""
    numbers = (sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist())
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return torch.from_numpy(numpy.frombuffer(data, "<i4").copy()).view(len(codes), -1)


def grouped(shape, bits, groups):
    rows, count = shape[0], int(groups.max()) + 1
    codes, scales = torch.randint(1 << bits, shape), (torch.rand(rows, count) * 0.3 / (1 << bits)).half()
    zeros = torch.randint(-1, 2, (rows, count)) + (1 << (bits - 1))
    return codes, scales, zeros, scales[:, groups].float() * (codes - zeros[:, groups])


def gptq(bits, group_size, desc_act=False, checkpoint_format="gptq"):
    def pack(weight):
        columns = weight.shape[1]
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
        groups = (order if desc_act else torch.arange(columns)) // (group_size if group_size > 0 else columns)
        codes, scales, zeros, values = grouped(weight.shape, bits, groups)
        stored = words(zeros.T - int(checkpoint_format == "gptq"), bits)
        return {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": groups.int()}, values

    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": checkpoint_format}
    return {"quant_method": "gptq", **settings}, pack


def awq():
    def pack(weight):
        codes, scales, zeros, values = grouped(weight.shape, 4, torch.arange(weight.shape[1]) // 64)
        order = torch.arange(len(weight)).view(-1, 4, 2).mT.flatten()
        return {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}, values

    return {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}, pack


def fp8():
    def pack(weight):
        scales = torch.rand(-(-len(weight) // 128), -(-weight.shape[1] // 128)) / 100 + 0.005
        codes = (weight * 100).to(torch.float8_e4m3fn)
        values = codes.float() * scales.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        return {"weight": codes, "weight_scale_inv": scales}, values

    return {"quant_method": "fp8", "weight_block_size": [128, 128]}, pack


def write(folder, settings, pack, kind="llama"):
    """Gives the float model that the folder stands for."""
    build(kind, **SIZES).save_pretrained(folder)
    floats, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in floats.items():
        if ("layers" in name or ".h." in name) and weight.ndim == 2 and not name.endswith(".gate.weight"):
            tensors, values = pack(weight.T if kind == "gpt2" else weight)
            floats[name] = values.T if kind == "gpt2" else values
            packed |= {name.removesuffix("weight") + key: tensor.contiguous() for key, tensor in tensors.items()}
        else:
            packed[name] = weight.clone()
    source = type(build(kind)).from_pretrained(None, config=build(kind, **SIZES).config, state_dict=floats)
    save_file(packed, folder / "packed")
    (folder / "packed").replace(folder / "model.safetensors")
    state(folder, settings)
    return source


def state(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def check(folder, source, expected):
    """`expected` starts the name of the format, or else is part of the note on rounding again."""
    model, ids = AutoModelForCausalLM.from_pretrained(folder), prompt(1, 12)
    summary, twin = lowbit.report(model), lowbit.dequantize(model).state_dict()
    worst = max(error(twin[name], weight) for name, weight in source.state_dict().items())
    if expected.startswith("int"):
        assert list(summary.layers.values())[2].startswith(expected) and not summary.notes
        assert worst < 1e-6
    else:
        assert expected in summary.notes[0] and worst < 0.03
    assert error(model(ids).logits, source(ids).logits) < 0.06
    assert summary.fast_path and not fallbacks(model)
    model.save_low_bit(folder / "saved")
    assert torch.equal(AutoModelForCausalLM.load_low_bit(folder / "saved")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("method", "kind", "expected"),
    [
        (gptq(4, 64, desc_act=True), "qwen2", "int4_g64"),
        (gptq(3, 128, checkpoint_format="gptq_v2"), "llama", "int3_g128"),
        (gptq(8, -1), "gpt2", "int8_g128"),
        (gptq(4, 16, desc_act=True), "llama", "6 bits, as the kernels cannot hold their 4-bit GPTQ"),
        (awq(), "mixtral", "int4_g64"),
        (fp8(), "llama", "8 bits, as the kernels cannot hold their fp8"),
    ],
)
def test_a_folder_runs_as_its_weights_would_and_saves(method, kind, expected, tmp_path):
    check(tmp_path, write(tmp_path, *method, kind), expected)


@pytest.mark.parametrize(
    ("layout", "weights", "expected"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False}, "int4_g64"),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}, "int8_g128"),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}, "their fp8 codes"),
    ],
)
def test_compressed_tensors_as_its_own_library_writes_them(layout, weights, expected, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = pytest.importorskip("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(layout)

    def pack(weight):
        groups = (
            weight.view(1, 1, -1)
            if weights["strategy"] == "tensor"
            else weight.unflatten(1, (-1, weights.get("group_size", weight.shape[1])))
        )
        scale, zero = library.utils.calculate_qparams(*groups.aminmax(dim=-1), scheme.weights)
        tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    settings = library.QuantizationConfig(config_groups={"all": scheme}, format=layout).model_dump(mode="json")
    check(tmp_path, write(tmp_path, settings, pack), expected)


def test_fp8_as_transformers_own_quantizer_writes_it(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(weight_block_size=(32, 32)))

    def pack(weight):
        tensors = finegrained_fp8.Fp8Quantize(quantizer).convert({"layer.weight": [weight]})
        assert tensors["layer.weight"].dtype == torch.float8_e4m3fn
        return {name.removeprefix("layer."): tensor for name, tensor in tensors.items()}, weight

    source = write(tmp_path, settings, pack)
    twin = lowbit.dequantize(AutoModelForCausalLM.from_pretrained(tmp_path)).state_dict()
    assert max(error(twin[name], weight) for name, weight in source.state_dict().items()) < 0.03


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ({"load_in_8bit": True}, "with bitsandbytes"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "the marlin layout"),
        ({"quant_method": "awq", "version": "GEMV"}, "the gemv layout"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "the nvfp4-pack-quantized layout"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": 1}}, "transforms"),
    ],
)
def test_an_unreadable_kind_is_refused_by_its_config_alone(settings, message, tmp_path):
    build().config.save_pretrained(tmp_path)
    state(tmp_path, settings)
    with pytest.raises(ValueError, match=f"{message}.*Use its float original"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_saved_order_that_would_leave_the_input_is_refused(tmp_path):
    write(tmp_path, *gptq(4, 64, desc_act=True))
    AutoModelForCausalLM.from_pretrained(tmp_path).save_low_bit(tmp_path / "saved")
    (shard,) = (tmp_path / "saved").glob("*.safetensors")
    save_file({name: x + 1 if name.endswith(".order") else x.clone() for name, x in load_file(shard).items()}, shard)
    with pytest.raises(ValueError, match="order of columns"):
        AutoModelForCausalLM.load_low_bit(tmp_path / "saved")


def test_a_damaged_folder_is_named(tmp_path):
    write(tmp_path, *gptq(4, 64))
    layer, tensors = (
        "model.layers.1.mlp.up_proj",
        {k: x.clone() for k, x in load_file(tmp_path / "model.safetensors").items()},
    )
    for changes, message in [
        ({"qzeros": None}, f"{layer} are incomplete"),
        ({"qweight": None}, f"no tensor for {layer}"),
        ({"scales": torch.ones(2, 100)}, f"{layer} are incomplete"),
        ({"g_idx": torch.full((128,), 2)}, f"{layer} are incomplete"),
        ({"scales": torch.full((2, 192), torch.inf)}, f"{layer}.weight holds NaN or infinity"),
    ]:
        changed = tensors | {f"{layer}.{name}": tensor for name, tensor in changes.items()}
        save_file({name: x for name, x in changed.items() if x is not None}, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            AutoModelForCausalLM.from_pretrained(tmp_path)
