import json
import shutil

import pytest
import torch
import transformers
from tiny import build, converted, error, prompt, save_with_tokenizer
from torch import nn

import lowbit
from lowbit.backends.cpu import isa
from lowbit.hf.checkpoint import save
from lowbit.transformers import AutoModel, AutoModelForCausalLM


@pytest.fixture
def saved(tmp_path):
    converted()[0].save_low_bit(tmp_path)
    return tmp_path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mixtral"])
@pytest.mark.parametrize("low_bit", ["sym_int4", "fp16"])
def test_a_checkpoint_opens_whole_under_another_instruction_set(kind, low_bit, tmp_path, monkeypatch):
    original = build(kind)
    original.generation_config.max_new_tokens = 7
    source, folder, ids = save_with_tokenizer(original, tmp_path / "float"), tmp_path / "low", prompt(1, 9)
    model = AutoModelForCausalLM.from_pretrained(source, load_in_low_bit=low_bit)
    monkeypatch.setattr(save, "SHARD_BYTES", 40_000)
    model.save_pretrained(folder)
    shutil.rmtree(source)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, model(ids).logits)
    monkeypatch.setenv("LOWBIT_ISA", isa.supported()[-1])
    reloaded = AutoModelForCausalLM.load_low_bit(folder)
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert lowbit.report(reloaded).layers == lowbit.report(model).layers
    assert lowbit.report(reloaded).fast_path == lowbit.report(model).fast_path
    assert reloaded.generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert len(list(folder.glob("*.safetensors"))) > 2


def test_any_module_saves_and_fills(tmp_path):
    def make():
        shared = nn.Linear(20, 20)
        return nn.Sequential(nn.Linear(33, 20), nn.BatchNorm1d(20), shared, nn.ReLU(), shared)

    model, x = lowbit.optimize_model(make()), torch.randn(3, 33)
    model.save_low_bit(tmp_path)
    assert torch.equal(lowbit.optimize.load_low_bit(make(), tmp_path)(x), model(x))


def test_plain_transformers_refuses_the_folder(saved):
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(saved)


def test_saving_again_replaces_only_what_lowbit_wrote(tmp_path):
    source, folder = save_with_tokenizer(build(), tmp_path / "float"), tmp_path / "low"
    AutoModelForCausalLM.from_pretrained(source, load_in_4bit=True).save_low_bit(folder)
    (folder / "notes.safetensors").write_text("mine")
    edit(folder / "tokenizer_config.json", model_max_length=5)
    AutoModelForCausalLM.from_pretrained(source, load_in_low_bit="sym_int8").save_low_bit(folder)
    AutoModelForCausalLM.load_low_bit(folder).save_low_bit(folder)
    assert len(list(folder.glob("lowbit-*"))) == 1 and (folder / "notes.safetensors").read_text() == "mine"
    assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 5
    assert set(lowbit.report(AutoModelForCausalLM.load_low_bit(folder)).layers.values()) == {"sym_int8"}


def test_a_save_that_runs_out_of_room_changes_nothing(saved):
    resource = pytest.importorskip("resource")
    model, before, limits = converted("gpt2")[0], contents(saved), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="as it was"):
            model.save_low_bit(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(saved) == before


def truncate(folder):
    (shard,) = folder.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "truncated or damaged"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "does not appear to have a file"),
        (lambda folder: edit(folder / "config.json", intermediate_size=200), "the model's config needs"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=3), "layers.2.*only one of them"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=1), "nothing matches"),
        (lambda folder: edit(folder / "lowbit.json", version=2), "Upgrade lowbit"),
        (lambda folder: edit(folder / "lowbit.json", shards=[{"name": "../x", "matrices": []}]), "is damaged"),
        (lambda folder: (folder / "lowbit.json").write_text("{"), "is damaged"),
        (lambda folder: edit(folder / "config.json", quantization_config={"quant_method": "hqq"}), "with hqq"),
        (
            lambda folder: edit(folder / "config.json", quantization_config=None, bigdl_transformers_low_bit="nf4"),
            "ipex-llm",
        ),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_named(saved, damage, message):
    damage(saved)
    with pytest.raises((ValueError, OSError), match=message):
        AutoModelForCausalLM.load_low_bit(saved)


def test_asking_for_another_format_or_class_is_refused(saved):
    with pytest.raises(ValueError, match="is saved as sym_int4"):
        AutoModelForCausalLM.from_pretrained(saved, load_in_low_bit="sym_int8")
    with pytest.raises(ValueError, match="saved from a LlamaForCausalLM"):
        AutoModel.load_low_bit(saved)


def test_a_pickled_float_checkpoint_loads(tmp_path):
    model, ids = build(), prompt(1, 9)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)(ids).logits, converted()[0](ids).logits
    )


def test_a_lora_adapter_loads_and_unloads(tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(build(), settings).save_pretrained(tmp_path)
    (model, twin), ids = converted(), prompt(1, 9)
    plain = model(ids).logits
    adapted, expected = (peft.PeftModel.from_pretrained(base, tmp_path) for base in (model, twin))
    assert error(adapted(ids).logits, expected(ids).logits) < 0.05 < error(plain, expected(ids).logits)
    assert "adapter" in lowbit.report(adapted).reason
    assert adapted.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 11)
    assert torch.equal(adapted.unload()(ids).logits, plain) and lowbit.report(model).fast_path
    assert lowbit.report(lowbit.optimize_model(expected.merge_and_unload())).fast_path
