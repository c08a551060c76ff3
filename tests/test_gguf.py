"""GGUF files, written and expanded by the `gguf` library."""

import io
import random

import gguf
import huggingface_hub
import numpy
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from tiny import VOCABULARY, build, error, fallbacks, prompt

import lowbit
from lowbit.hf.imported import gguf_blocks, gguf_file
from lowbit.transformers import AutoModelForCausalLM

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 2, "num_experts_per_tok": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def encode(values, kind):
    """The library cannot round to the other types, so they get random bytes whose scales give small weights."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = torch.randint(256, (values.size // weights, size), dtype=torch.uint8)
        units = {Type.Q4_K: {0: 3e-4, 1: 22e-4}, Type.Q5_K: {0: 2e-4, 1: 3e-3}, Type.Q3_K: {-1: 2e-3}}
        for place, unit in units.get(kind, {-1: 7e-5}).items():
            blocks.view(torch.float16)[:, place] = unit * (1 + torch.rand(len(blocks)) / 10)
        return blocks.view(*values.shape[:-1], -1).numpy()


def write(path, model, kinds, architecture="llama", **options):
    """As llama.cpp's converter lays out a Llama. `model` is left with the weights that the file stands for."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.rope_parameters["rope_type"] == "llama3":
        writer.add_tensor(
            "rope_freqs.weight", (500 ** (-torch.arange(32) / 32) / model.model.rotary_emb.inv_freq).numpy()
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(["a", "b", "ab", "ba", *(f"w{i}" for i in range(4, VOCABULARY))])
    writer.add_token_types([1] * VOCABULARY)
    writer.add_token_merges(["a b", "b a"])
    writer.add_bos_token_id(4)
    writer.add_eos_token_id(5)

    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        block = f"blk.{name.split('.')[2]}" if "layers" in name else ""
        if "experts" in name:
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            tensors |= {f"{block}.ffn_{x}_exps.weight": y for x, y in zip(parts, parameter.data.chunk(len(parts), 1))}
        else:
            is_router = name.endswith("mlp.gate.weight")
            tensors[f"{block}.ffn_gate_inp.weight" if is_router else table.get_name(name, [".weight"])] = parameter.data
    for name, tensor in tensors.items():
        rows = torch.arange(len(tensor))
        if "attn_q" in name or "attn_k" in name:
            rows = rows.view(-1, 2, config.hidden_size // config.num_attention_heads // 2).mT.flatten()
        kind = next(kind for part, kind in kinds.items() if part in name)
        kind = Type.F32 if tensor.ndim == 1 or "gate_inp" in name else kind
        data = encode(tensor[rows].numpy(), kind)
        tensor[rows] = torch.from_numpy(gguf.dequantize(data, kind).copy())
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", gguf_blocks.EXACT, ids=lambda kind: kind.name)
def test_codes_are_held_exactly(kind):
    data = encode(torch.randn(70, 512).numpy(), kind)
    piece, expected = gguf_blocks.quantized(kind, torch.from_numpy(data)), torch.from_numpy(gguf.dequantize(data, kind))
    assert piece.decode(slice(3)).bits == int(kind.name[1])
    assert error(piece[3:69], expected[3:69]) < 1e-6


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", {"token_embd": Type.Q8_0, "ffn_down": Type.Q4_1, "ffn_up": Type.Q5_1, "": Type.Q4_0}),
        ("llama", {"token_embd": Type.Q6_K, "attn_v": Type.Q6_K, "ffn_down": Type.Q3_K, "": Type.Q4_K}),
        ("mixtral", {"output": Type.F16, "": Type.Q4_0}),
    ],
)
def test_a_file_runs_as_its_weights_would_and_saves(family, kinds, tmp_path):
    source, ids = build(family, **SIZES, rope_parameters=LLAMA3), prompt(1, 24)
    model, tokenizer = AutoModelForCausalLM.from_gguf(write(tmp_path / "a.gguf", source, kinds))
    summary, twin = lowbit.report(model), lowbit.dequantize(model).state_dict()
    again = [name for name, weight in source.state_dict().items() if error(twin[name], weight) > 1e-6]
    if Type.Q6_K in kinds.values():
        assert {name.split(".")[-2] for name in again} == {"embed_tokens", "lm_head", "v_proj", "down_proj"}
        assert max(error(twin[name], source.state_dict()[name]) for name in again) < 0.03
        assert ["8 bits" in note and "Q6_K" in note for note in summary.notes] == [True, False]
    else:
        assert not again and not summary.notes
    assert error(model(ids).logits, source(ids).logits) < (0.1 if again else 0.05)
    assert summary.layers["model.layers.0.self_attn.q_proj"].startswith("int4")
    assert summary.fast_path and not fallbacks(model)
    assert tokenizer("abb").input_ids == [2, 1] and model.generation_config.eos_token_id == 5

    model.save_low_bit(tmp_path / "saved")
    reopened = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert torch.equal(reopened(ids).logits, model(ids).logits) and lowbit.report(reopened) == summary
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")("abb").input_ids == [2, 1]


@pytest.mark.parametrize(
    ("kind", "low_bit", "expected", "note"),
    [
        (Type.Q4_0, "sym_int4", "int4_g32_f16", "kept in the checkpoint's codes"),
        (Type.Q8_0, "sym_int4", "sym_int4", "rounded twice"),
        (Type.Q8_0, "auto", "int8_g32_f16", None),
        (Type.Q8_0, "bf16", "bf16", None),
        (Type.BF16, "auto", "sym_int4", None),
        (Type.F16, None, "fp16", None),
    ],
)
def test_codes_are_rounded_again_only_for_a_narrower_format(kind, low_bit, expected, note, tmp_path):
    source, ids = build(intermediate_size=128), prompt(1, 9)
    write(tmp_path / "a.gguf", source, {"": kind}, split_max_tensors=12)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="a-00001-of-00002.gguf", load_in_low_bit=low_bit)
    summary = lowbit.report(model)
    assert summary.layers["model.layers.1.mlp.up_proj"] == expected and summary.fast_path
    assert [note in text for text in summary.notes] == [True] * bool(note)
    assert error(model(ids).logits, source(ids).logits) < (0.35 if expected == "sym_int4" else 0.05)


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a.gguf", build(intermediate_size=128), {"": Type.Q4_0})


def with_nan(data, file):
    start = next(tensor.data_offset for tensor in gguf.GGUFReader(file).tensors if "ffn_up" in tensor.name)
    return data[:start] + numpy.float16("nan").tobytes() + data[start + 2 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, _: data[:-500], "truncated or damaged"),
        (lambda data, _: data[:700], "truncated or damaged"),
        (lambda data, _: b"version https://git-lfs", "not a GGUF file"),
        (lambda data, _: data.replace(b"llama", b"other"), "architecture 'other'"),
        (lambda data, _: data.replace(b"block_count", b"block_other"), "lacks a usable 'block_count'"),
        (lambda data, _: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "nothing for model.layers.1.mlp.up_proj"),
        (lambda data, _: data.replace(b"block_count\4\0\0\0\2", b"block_count\4\0\0\0\1"), "no place for blk.1"),
        (lambda data, _: data.replace(b"_kv\4\0\0\0\2", b"_kv\4\0\0\0\4"), r"attn_k.weight is \[48, 96\]"),
        (lambda data, _: data.replace(b"block_count\4\0\0\0\2\0", b"block_count\4\0\0\0\2\1"), "counts 258 layers"),
        (with_nan, "up_proj.weight holds NaN"),
    ],
)
def test_a_damaged_file_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes(), file))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(file)


def test_a_damaged_table_of_contents_never_gives_an_obscure_error(file, monkeypatch):
    monkeypatch.setattr(gguf_file, "LONG_LIST", 100)
    data, generator, size = file.read_bytes(), random.Random(0), gguf.GGUFReader(file).data_offset
    for _ in range(200):
        damaged = bytearray(data)
        damaged[generator.randrange(size)] = generator.randrange(256)
        file.write_bytes(damaged)
        try:
            tensors = gguf_file.GgufFile.open(lowbit.hf.origin.Origin(str(file.parent)), file.name).tensors
        except ValueError as refusal:
            assert file.name in str(refusal)
        else:
            assert all(tensor[...].shape == tensor.shape for tensor in tensors.values())


def test_an_unknown_architecture_is_refused_before_the_download(file, monkeypatch, tmp_path):
    class Hub:
        def __init__(self, token): ...

        def open(self, path, **options):
            assert path == "owner/model/a.gguf"
            return io.BytesIO(file.read_bytes().replace(b"llama", b"other"))

    monkeypatch.setattr(huggingface_hub, "HfFileSystem", Hub)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(lowbit.hf.origin, "cached_file", lambda *args, **options: pytest.fail("It downloaded."))
    with pytest.raises(ValueError, match="architecture 'other'"):
        AutoModelForCausalLM.from_pretrained("owner/model", gguf_file="a.gguf", cache_dir=tmp_path)
    with pytest.raises(FileNotFoundError, match="There is no file"):
        AutoModelForCausalLM.from_gguf(tmp_path / "absent.gguf")
