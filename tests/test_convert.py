"""Converting models, and what users then do to them."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from tiny import VOCABULARY, build, converted, error, fallbacks, prompt
from torch import nn

import lowbit
from lowbit.hf.shortcuts import FusedNorm
from lowbit.transformers import AutoModelForCausalLM


@pytest.mark.parametrize("kind", ["falcon", "bloom", "cohere", "gpt_oss", "mamba"])
def test_other_architectures_run_on_the_general_tier(kind):
    shape = {"num_kv_heads": 2} if kind == "falcon" else {}
    experts = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 40}
    (model, twin), ids = converted(kind, **shape | experts), prompt(2, 12)
    summary = lowbit.report(model)
    assert error(model(ids).logits, twin(ids).logits) < 0.06
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (2, 15)
    assert type(model).__name__ in summary.reason
    assert "float32" not in summary.layers.values()
    assert kind == "mamba" or not any(getattr(module, "was_read_whole", False) for module in model.modules())
    assert not any("experts" in name and parameter.ndim == 3 for name, parameter in model.named_parameters())


@pytest.mark.parametrize(("kind", "is_fused"), [("llama", True), ("gemma2", False), ("cohere", False)])
def test_only_plain_rms_norms_are_fused(kind, is_fused):
    (model, twin), x = converted(kind), torch.randn(2, 3, 1) * torch.randn(build(kind).config.hidden_size) + 1
    assert isinstance(model.model.norm, FusedNorm) == is_fused and not isinstance(twin.model.norm, FusedNorm)
    for dtype in (torch.float32, torch.float16):
        result, expected = model.model.norm(x.to(dtype)), twin.model.norm(x.to(dtype))
        assert result.dtype == expected.dtype and error(result, expected) < 1e-6


def test_half_precision_patches_give_torch_s_result():
    stock, x = nn.Sequential(nn.Conv2d(3, 64, 4, 4), nn.Linear(2, 64)), torch.randn(2, 3, 8, 8).half()
    result = lowbit.optimize_model(copy.deepcopy(stock)).half()[0](x)
    assert result.dtype == x.dtype and error(result, stock.half()[0](x)) < 1e-3


def test_the_general_tier_can_be_compiled():
    model, ids = converted("bloom", num_hidden_layers=1)[0], prompt(1, 5)
    assert error(torch.compile(model, backend="eager")(ids).logits, model(ids).logits) < 1e-6


def test_an_encoder_decoder_and_a_classifier():
    ids = prompt(2, 9)
    t5 = build(
        "t5", transformers.AutoModelForSeq2SeqLM, d_kv=16, d_ff=64, num_decoder_layers=2, decoder_start_token_id=0
    )
    bert = build("bert", transformers.AutoModelForSequenceClassification)
    for model, inputs in ((t5, {"decoder_input_ids": ids}), (bert, {})):
        lowbit.optimize_model(model)
        assert error(model(ids, **inputs).logits, lowbit.dequantize(model)(ids, **inputs).logits) < 0.06
    assert lowbit.report(bert).layers["classifier"] == "sym_int6"


def test_any_module_converts():
    model = nn.Sequential(nn.Linear(33, 48), nn.TransformerEncoderLayer(48, 4, 70, batch_first=True), nn.Linear(48, 1))
    x = torch.randn(2, 5, 33)
    assert lowbit.optimize_model(model) is model
    with torch.no_grad():
        assert error(model(x), lowbit.dequantize(model)(x)) < 0.05
    assert lowbit.report(model).layers["1.self_attn.out_proj"] == "float32"
    assert model(x[:0]).shape == (0, 5, 1)
    with pytest.raises(ValueError, match="takes 33 floats"):
        model(torch.randn(2, 64))


def test_the_report():
    summary = lowbit.report(converted()[0])
    assert summary.fast_path and not summary.reason and summary.backend.startswith("cpu") and not summary.notes
    assert summary.layers["model.layers.1.mlp.up_proj"] == "sym_int4"
    assert summary.layers["lm_head"] == summary.layers["model.embed_tokens"] == "sym_int6"
    assert "14 sym_int4, 2 sym_int6" in str(summary)
    assert summary.weight_bytes < 0.4 * lowbit.report(build()).weight_bytes
    assert "not been converted" in lowbit.report(build()).reason


def test_the_twin_is_a_stock_model():
    twin, original = converted()[1], build()
    assert type(twin) is type(original) and type(twin.model) is type(original.model)
    assert list(twin.state_dict()) == list(original.state_dict())
    assert twin.lm_head.weight is twin.model.embed_tokens.weight


@pytest.mark.parametrize(("skipped", "is_fast"), [("lm_head", True), ("layers.0.self_attn.k_proj", False)])
def test_skipped_modules_stay_as_they_were(skipped, is_fast):
    model, ids = lowbit.optimize_model(build("mistral"), modules_to_not_convert=[skipped]), prompt(1, 9)
    (name,) = (name for name, format in lowbit.report(model).layers.items() if format == "float32")
    assert torch.equal(model.get_submodule(name).weight, build("mistral").get_submodule(name).weight)
    assert lowbit.report(model).fast_path == is_fast
    assert error(model(ids).logits, lowbit.dequantize(model)(ids).logits) < 0.05
    assert model.generate(ids, max_new_tokens=2).shape == (1, 11)


def test_the_fast_path_and_quantizing_each_come_alone():
    ids = prompt(1, 9)
    unquantized, slow = lowbit.optimize_model(build(), None), lowbit.optimize_model(build(), optimize_llm=False)
    assert lowbit.report(unquantized).fast_path and error(unquantized(ids).logits, build()(ids).logits) < 1e-3
    assert lowbit.report(slow).reason == "it was turned off"
    assert error(slow(ids).logits, converted()[0](ids).logits) < 0.05


def test_casts_leave_the_codes_alone():
    model, ids = converted()[0], prompt(1, 9)
    before, expected = {k: v for k, v in model.state_dict().items() if "_packed" in k}, model(ids).logits
    for cast, dtype in ((model.half, torch.float16), (model.bfloat16, torch.bfloat16), (model.float, torch.float32)):
        logits = cast().to(memory_format=torch.channels_last)(ids).logits
        assert logits.dtype == model.lm_head.weight.dtype == dtype and error(logits, expected) < 0.06
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in before.items())
    assert lowbit.report(model).fast_path and not fallbacks(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stands_alone(duplicate):
    model, ids = converted()[0], prompt(1, 9)
    expected, other = model.generate(ids, max_new_tokens=5), duplicate(model)
    model.load_state_dict(lowbit.optimize_model(build().apply(_shuffle)).state_dict())
    assert not torch.equal(model.generate(ids, max_new_tokens=5), expected)
    del model
    assert torch.equal(other.generate(ids, max_new_tokens=5), expected) and not fallbacks(other)


def _shuffle(module):
    for parameter in module.parameters(recurse=False):
        parameter.data = parameter.data.flip(0)


def test_state_dicts_carry_everything_and_are_checked():
    model, source, ids = converted("qwen2")[0], lowbit.optimize_model(build("qwen2").apply(_shuffle)), prompt(1, 9)
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(ids).logits, source(ids).logits)
    with pytest.raises(RuntimeError, match="is sym_int4 and needs"):
        model.load_state_dict(converted("qwen2", "sym_int8")[0].state_dict())


def test_a_replaced_module_is_noticed():
    (model, twin), ids = converted(low_bit="fp32"), prompt(1, 9)
    for changed in (model, twin):
        del changed.model.layers[0]
        changed.model.layers[0].self_attn.layer_idx = 0
    assert error(model(ids).logits, twin(ids).logits) < 1e-3
    model.model.layers[0].mlp = twin.model.layers[0].mlp = nn.Identity()
    assert error(model(ids).logits, twin(ids).logits) < 1e-3 and not lowbit.report(model).fast_path


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_resizing_keeps_the_old_tokens(kind):
    model, ids = converted(kind)[0], prompt(1, 9)
    expected = model(ids).logits
    model.resize_token_embeddings(VOCABULARY + 70)
    model.tie_weights()
    assert error(model(ids).logits[..., :VOCABULARY], expected) < 0.02
    assert model.generate(torch.tensor([[VOCABULARY + 69]]), max_new_tokens=2).shape == (1, 3)
    assert lowbit.report(model).layers["lm_head"] == "sym_int6" and not fallbacks(model)


def test_inference_mode_and_autocast_change_nothing():
    ids = prompt(1, 9)
    expected = converted()[0](ids).logits
    with torch.inference_mode():
        inside = lowbit.optimize_model(build())
        inside.generate(ids, max_new_tokens=2)
    assert torch.equal(inside(ids).logits, expected)
    with torch.autocast("cpu"):
        assert torch.equal(inside(ids).logits, expected)


def test_a_weight_cannot_be_changed_in_place():
    layer = converted()[0].lm_head
    for change in (
        layer.weight.zero_,
        layer.weight.data.zero_,
        lambda: layer.weight.__iadd__(1),
        lambda: nn.init.normal_(layer.weight),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            change()


def test_deleting_a_model_frees_its_weights_at_once():
    model = converted()[0]
    model.generate(prompt(1, 4), max_new_tokens=2)
    gc.collect()
    gc.disable()
    try:
        codes = weakref.ref(model.model.layers[0].mlp.up_proj.weight_packed.storage.matrix.codes)
        del model
        assert codes() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_damaged_weight_is_named_and_the_model_is_left_alone(name, value, tmp_path):
    model = build()
    model.get_parameter(name).data.view(-1)[5] = value
    model.save_pretrained(tmp_path)
    for attempt in (
        lambda: lowbit.optimize_model(model),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True),
    ):
        with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
            attempt()
    assert list(model.state_dict()) == list(build().state_dict())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_loading_gives_what_converting_gives(kind, tmp_path):
    build(kind).bfloat16().save_pretrained(tmp_path, max_shard_size="100KB")
    loaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True), prompt(1, 9)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert loaded.dtype == torch.float32
    assert torch.equal(loaded(ids).logits, lowbit.optimize_model(stock)(ids).logits)
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, torch_dtype=torch.float16).dtype
        == torch.float16
    )


def test_bad_arguments_are_named(tmp_path):
    for arguments, message in [
        ({"load_in_low_bit": "int9"}, "Unknown low-bit format 'int9'"),
        ({"device_map": "cuda:99"}, "Those present are: cpu"),
        ({"modules_to_not_convert": "lm_head"}, "must be a list"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"state_dict": {}}, "call lowbit.optimize_model"),
        ({}, "Give a folder that holds config.json"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            AutoModelForCausalLM.from_pretrained(tmp_path / "absent", **arguments)
    with pytest.raises(ValueError, match="already in low-bit"):
        lowbit.optimize_model(converted()[0], "sym_int8")


def test_a_parameter_of_the_wrong_size_never_reaches_a_kernel():
    model = converted()[0]
    model.model.layers[1].input_layernorm.weight = nn.Parameter(torch.ones(5000), False)
    with pytest.raises(RuntimeError, match="size of tensor"):
        model(prompt(1, 3))
    assert "do not agree" in lowbit.report(model).reason


@pytest.mark.parametrize("kind", ["llama", "cohere"])
def test_torch_compile_leaves_the_kernels_alone(kind):
    model, ids = converted(kind)[0], prompt(1, 9)
    assert error(torch.compile(model.forward, backend="aot_eager", dynamic=True)(ids).logits, model(ids).logits) < 0.02
    assert not any("dequantized" in note for note in lowbit.report(model).notes)
