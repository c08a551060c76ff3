"""The float model is never in memory whole."""

import mmap
import sys
import weakref
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from tiny import build, converted, error, prompt

import lowbit
from lowbit.hf import calibrate, residency
from lowbit.hf.mapped import Mapped
from lowbit.hf.stored import Stored
from lowbit.transformers import AutoModelForCausalLM

EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe"])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_experts_are_read_one_at_a_time(kind, is_pickled, tmp_path, monkeypatch):
    model, ids, alive, most = build(kind, **EXPERTS), prompt(1, 9), weakref.WeakSet(), [0]
    model.save_pretrained(tmp_path)
    if is_pickled:
        torch.save(transformers.modeling_utils.load_state_dict(tmp_path / "model.safetensors"), tmp_path / "x")
        (tmp_path / "x").rename(tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()

    def counted(self, tensor=Mapped.tensor):
        result = tensor(self)
        alive.add(result.untyped_storage())
        most[0] = max(most[0], sum(storage.nbytes() for storage in alive))
        return result

    monkeypatch.setattr(Mapped, "tensor", counted)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
    assert 0 < most[0] < 3 * next(x for name, x in model.named_parameters() if "gate_up" in name)[0].nbytes
    assert not alive
    assert torch.equal(loaded(ids).logits, lowbit.optimize_model(model)(ids).logits)


def test_transposing_experts_as_transformers_does_leaves_them_unread():
    values = torch.randn(3, 20, 30)
    stored = torch.stack([Stored.of(matrix, torch.float32) for matrix in values]).transpose(1, 2).contiguous()
    assert isinstance(stored, Stored) and torch.equal(stored[1][5:9], values[1].T[5:9])


def test_converting_in_place_lets_go_of_each_weight_in_turn(monkeypatch):
    model, counts = build(), []
    floats = weakref.WeakSet(x.untyped_storage() for x in model.parameters() if x.ndim == 2)

    def counted(*args, finish=calibrate.Job.finish):
        finish(*args)
        counts.append(len(floats))

    monkeypatch.setattr(calibrate.Job, "finish", counted)
    lowbit.optimize_model(model)
    assert counts == sorted(set(counts), reverse=True) and counts[-1] == 0


@pytest.mark.parametrize(
    ("kind", "has_folder"), [("llama", False), ("llama", True), ("mixtral", True), ("deepseek", False)]
)
def test_weights_on_disk_are_read_in_and_the_hooks_go(kind, has_folder, tmp_path):
    build(kind).save_pretrained(tmp_path)
    options = {"offload_folder": tmp_path / "offload"} if has_folder else {}
    places = {"model.embed_tokens": "disk", "lm_head": "disk", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= {"model.norm": "disk", "model.rotary_emb": "cpu"}
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, **options), prompt(1, 9)
    assert model.model.norm.weight.is_meta
    expected = converted(kind)[0]
    assert torch.equal(lowbit.optimize_model(model)(ids).logits, expected(ids).logits)
    assert lowbit.report(model) == lowbit.report(expected)
    assert not any(name in vars(module) for module in model.modules() for name in ("_hf_hook", "forward", "to"))


def test_a_model_that_accelerate_offloaded_to_memory_converts():
    model, ids = accelerate.cpu_offload(build(), torch.device("cpu")), prompt(1, 9)
    assert torch.equal(lowbit.optimize_model(model)(ids).logits, converted()[0](ids).logits)


@pytest.mark.skipif(sys.platform != "linux" or not Path("/proc/self/pagemap").exists(), reason="needs Linux's page map")
def test_only_pages_that_the_file_still_holds_are_released(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    (tmp_path / "zeros").write_bytes(bytes(1 << 24))
    clean, changed = (Mapped.contiguous(tmp_path / "zeros", 0, (1 << 22,), torch.float32).tensor() for _ in range(2))
    changed[1 << 20] = 5 + clean.sum()
    before = resident()
    residency.release_pages(clean)
    residency.release_pages(changed)
    assert before - resident() > 1 << 23 and changed.sum() == 5


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_float_file_is_named(name, tmp_path):
    model = build()
    model.save_pretrained(tmp_path)
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1000])
    with pytest.raises(ValueError, match=f"{name} is truncated or damaged"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)


def test_an_adapters_folder_loads_on_its_low_bit_base(tmp_path):
    peft = pytest.importorskip("peft")
    build().save_pretrained(tmp_path / "base")
    base, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), prompt(1, 9)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", load_in_low_bit="sym_int8")
    assert error(model(ids).logits, adapted(ids).logits) < 0.06 < error(build()(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize(("stated", "expected"), [(None, "bf16"), ("float16", "fp16")])
def test_weights_take_the_configs_type_or_else_the_files(stated, expected, tmp_path):
    model = build().bfloat16()
    model.save_pretrained(tmp_path)
    model.config.dtype = stated
    model.config.save_pretrained(tmp_path)
    assert set(lowbit.report(AutoModelForCausalLM.from_pretrained(tmp_path)).layers.values()) == {expected}


def test_remote_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, ids = build(auto_map={"AutoModelForCausalLM": "own.Own"}), prompt(1, 9)
    model.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): ...\n")
    for is_trusted, name in ((None, "LlamaForCausalLM"), (True, "Own")):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, trust_remote_code=is_trusted)
        assert type(loaded).__name__ == name and error(loaded(ids).logits, converted()[0](ids).logits) < 0.03
