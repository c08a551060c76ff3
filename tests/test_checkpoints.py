import copy
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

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


KILLED_SAVE = """
import os, sys
sys.path.insert(0, sys.argv[1])
from tiny import converted
from lowbit.hf.checkpoint import save

save.SHARD_BYTES, model = 40_000, converted(low_bit="sym_int8")[0]
moments = [(save, "save_file", "00002"), (os, "replace", "00002")]
moments += [(os, "replace", "lowbit.json"), (os, "unlink", "00001")]
for (owner, name, file), folder in zip(moments, sys.argv[2:]):
    if os.fork() == 0:
        call = getattr(owner, name)
        setattr(owner, name, lambda *args, **more: os._exit(9) if file in str(args[-1]) else call(*args, **more))
        model.save_low_bit(folder)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 9
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_save_leaves_a_whole_checkpoint_and_the_next_one_tidies_up(tmp_path):
    old, new, ids = converted()[0], converted(low_bit="sym_int8")[0], prompt(1, 9)
    survivors = {tmp_path / "staging": old, tmp_path / "shards": old, tmp_path / "manifest": old, tmp_path / "end": new}
    for folder in survivors:
        old.save_low_bit(folder)
    command = [sys.executable, "-c", KILLED_SAVE, Path(__file__).parent, *survivors]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    for folder, model in survivors.items():
        assert torch.equal(AutoModelForCausalLM.load_low_bit(folder)(ids).logits, model(ids).logits)
        model.save_low_bit(folder)
        assert len(list(folder.rglob("*.safetensors"))) == 1


def mutate(value, generator):
    """Change, drop or repeat one thing somewhere within some JSON."""
    if isinstance(value, dict | list) and value and generator.random() < 0.93:
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if isinstance(value, dict) and generator.random() < 0.7:
            key = max(value, key=lambda name: len(str(value[name])) * generator.random())
        value[key] = mutate(value[key], generator)
        return value
    choices = [None, -1, 0, 3, 1.5, "", "sym_int8", "int4_g32_f16_reordered", "lm_head.weight", [], {}]
    if isinstance(value, list):
        choices = [value[1:], value[:-1], value[::-1], value + value[:1], generator.choice(choices)]
    return generator.choice(choices)


def test_a_mutated_checkpoint_is_refused_or_gives_the_same_model(tmp_path):
    original, generator, refusals = converted("mixtral", num_hidden_layers=1)[0], random.Random(0), 0
    original.save_low_bit(tmp_path)
    files, ids, empty = contents(tmp_path), prompt(1, 5), build("mixtral", num_hidden_layers=1)
    (shard,) = (name for name in files if name.endswith(".safetensors"))
    for _ in range(200):
        name = generator.choice([shard, "lowbit.json", "lowbit.json"])
        if name == shard:
            data, size = bytearray(files[name]), int.from_bytes(files[name][:8], "little")
            data[generator.randrange(8 + size)] = generator.choice(b"0123456789FUI_\xff")
        else:
            data = json.dumps(mutate(json.loads(files[name]), generator)).encode()
        (tmp_path / name).write_bytes(data)
        try:
            model = lowbit.optimize.load_low_bit(copy.deepcopy(empty), tmp_path)
        except ValueError as refusal:
            refusals += 1
            assert re.search("damaged|does not fit|config needs|layout version", str(refusal))
        else:
            assert error(model(ids).logits, original(ids).logits) < 0.03
        (tmp_path / name).write_bytes(files[name])
    assert refusals > 100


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
