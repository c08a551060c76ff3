"""The calls that users of ipex-llm, IPEX and optimum-quanto type."""

import importlib
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from tiny import build, converted, error, fallbacks, prompt
from torch import nn

import lowbit
from lowbit import formats, llm, quanto
from lowbit.optimize import load_low_bit, low_memory_init
from lowbit.quantization import WoqLowpMode, WoqWeightDtype, get_weight_only_quant_qconfig_mapping
from lowbit.transformers import AutoModelForCausalLM
from lowbit.utils import BenchmarkWrapper

BODY = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    build().save_pretrained(folder)
    return folder


def test_ipex_keeps_the_fast_path_under_autocast_and_its_compiler():
    model, ids = build("gptj").bfloat16().to(memory_format=torch.channels_last), prompt(2, 9)
    expected = build("gptj").bfloat16().float()(ids).logits
    assert lowbit.llm.optimize(model, dtype=torch.bfloat16, inplace=True, deployment_mode=False) is model
    model.forward = torch.compile(model.forward, dynamic=True, backend="ipex")
    model.transformer.h[0].mlp.fc_in.weight_packed.multiply = None  # what the general tier would call
    with torch.inference_mode(), torch.autocast("cpu"):
        assert error(model(ids).logits, expected) < 0.02
        assert error(model(ids[:1, :5]).logits, expected[:1, :5]) < 0.02
    assert (
        set(lowbit.report(model).layers.values()) == {"bf16"}
        and lowbit.report(model).fast_path
        and not fallbacks(model)
    )


def test_a_compiler_that_has_the_name_ipex_keeps_it():
    registered = torch._dynamo.lookup_backend("ipex")
    importlib.reload(llm)
    assert registered is torch._dynamo.lookup_backend("ipex")


def test_ipex_leaves_the_callers_model_alone():
    model, before = build(), build().state_dict()
    optimized = lowbit.llm.optimize(model, quantization_config=get_weight_only_quant_qconfig_mapping())
    optimized.half().model.norm.weight.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model) is transformers.LlamaForCausalLM and all(x.requires_grad for x in model.parameters())
    assert lowbit.report(optimized).layers[BODY] == "sym_int8"
    assert lowbit.report(lowbit.llm.optimize(model)).layers[BODY] == "fp32"


def test_ipex_settings_that_cannot_be_honoured_are_named():
    with pytest.warns(UserWarning, match="lowp_mode"), pytest.warns(UserWarning, match="group_size"):
        settings = get_weight_only_quant_qconfig_mapping(
            weight_dtype=WoqWeightDtype.INT4, lowp_mode=WoqLowpMode.BF16, group_size=128
        )
    assert settings.low_bit == "sym_int4"
    for name in ("optimizer", "low_precision_checkpoint", "quantization_config", "device", "dtype"):
        with pytest.raises((ValueError, TypeError), match=name):
            lowbit.llm.optimize(build(), **{name: "other"})


def test_each_weight_type_names_a_format():
    names = [get_weight_only_quant_qconfig_mapping(weight_dtype=kind).low_bit for kind in WoqWeightDtype]
    names += [kind.low_bit for kind in (quanto.qint2, quanto.qint4, quanto.qint8, quanto.qfloat8)]
    assert [formats.resolve(name).bits for name in names] == [8, 4, 4, 8, 2, 4, 8, 8]


def test_quanto_selects_by_wildcard():
    model, ids = build("mistral"), prompt(1, 9)
    quanto.quantize(model, weights=quanto.qint8, include="model.layers.*", exclude=["*.1.*.k_proj"])
    quanto.freeze(model)
    floats = {name for name, format in lowbit.report(model).layers.items() if format != "sym_int8"}
    assert floats == {"model.embed_tokens", "model.layers.1.self_attn.k_proj", "lm_head"}
    assert error(model(ids).logits, build("mistral")(ids).logits) < 0.06
    with pytest.raises(ValueError, match="No module's name matches"):
        quanto.quantize(build(), include="q_proj")
    with pytest.raises(ValueError, match="Unknown weight type 'int3'"):
        quanto.quantize(build(), weights="int3")
    with pytest.warns(UserWarning, match="call quantize first"):
        quanto.freeze(build())


@pytest.mark.parametrize("skipped", [[], ["lm_head"]])
def test_a_model_built_without_weights_is_filled(skipped, tmp_path):
    model, ids = lowbit.optimize_model(build(), modules_to_not_convert=skipped), prompt(1, 9)
    model.save_low_bit(tmp_path)
    with low_memory_init():
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype="auto", trust_remote_code=True)
        built = transformers.AutoModelForCausalLM.from_config(build().config)
    for empty in (opened, built):
        assert all(parameter.is_meta for parameter in empty.parameters())
        assert torch.equal(load_low_bit(empty, tmp_path)(ids).logits, model(ids).logits)
    assert not nn.Linear(2, 2).weight.is_meta
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_the_benchmark_wrapper_times_generate(options):
    model, ids, options = converted()[0], prompt(1, 9), options | {"max_new_tokens": 4, "min_new_tokens": 4}
    wrapped = BenchmarkWrapper(model)
    assert torch.equal(wrapped.generate(input_ids=ids, **options), model.generate(ids, **options))
    assert min(wrapped.first_cost, wrapped.rest_cost_mean, wrapped.peak_memory) > 0
    assert wrapped.config is model.config and torch.equal(wrapped(ids).logits, model(ids).logits)


def test_modelscope_downloads_the_weights_only_of_what_can_be_read(folder, tmp_path, monkeypatch):
    def snapshot_download(name, revision=None, allow_patterns=("*",)):
        assert (name, revision) == ("owner/model", "v1")
        for file in (file for pattern in allow_patterns for file in source.glob(pattern)):
            shutil.copy(file, cache)
        return str(cache)

    def load():
        return AutoModelForCausalLM.from_pretrained("owner/model", model_hub="modelscope", revision="v1")

    source, cache, ids = shutil.copytree(folder, tmp_path / "hub"), tmp_path / "cache", prompt(1, 9)
    cache.mkdir()
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(ImportError, match="pip install modelscope"):
        load()
    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=snapshot_download))
    build(quantization_config={"quant_method": "hqq"}).config.save_pretrained(source)
    with pytest.raises(ValueError, match="hqq"):
        load()
    assert not list(cache.glob("*.safetensors"))
    shutil.copy(folder / "config.json", source)
    assert error(load()(ids).logits, build()(ids).logits) < 1e-3


def test_a_4_bit_copy_drafts(folder):
    model, ids = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="bf16", speculative=True), prompt(1, 9)
    assert [lowbit.report(x).layers[BODY] for x in (model, model.lowbit_draft)] == ["bf16", "sym_int4"]
    assert torch.equal(model.generate(ids, max_new_tokens=9), model.generate(ids, max_new_tokens=9, lookahead=0))


def test_keywords_are_honoured_or_named(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="auto", kv_cache_bits=8, use_cache=False)
    assert model.config.lowbit_kv_cache_bits == 8 and lowbit.report(model).layers[BODY] == "sym_int4"
    assert not model.config.use_cache and not model.generation_config.use_cache
    ids, plain = prompt(1, 9), converted()[0]
    assert 0 < error(model(ids).logits, plain(ids).logits) < 0.05
    model.save_low_bit(tmp_path)
    assert not hasattr(AutoModelForCausalLM.load_low_bit(tmp_path).config, "lowbit_kv_cache_bits")
    with pytest.raises(ValueError, match="was not saved by lowbit"):
        AutoModelForCausalLM.load_low_bit(folder)
    for name, value in {"kv_cache_bits": 4, "model_hub": "other", "speculative": True, "imatrix": "file"}.items():
        with pytest.raises((ValueError, TypeError), match=name):
            AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, **{name: value})
    with pytest.warns(UserWarning, match="kv_cache_bits has no effect"):
        AutoModelForCausalLM.from_pretrained(folder, kv_cache_bits=8, optimize_model=False)
    mixed = lowbit.report(AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, mixed_precision=True))
    assert (mixed.layers["lm_head"], mixed.layers[BODY]) == ("sym_int8", "sym_int4")
