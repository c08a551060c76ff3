"""Converted models on a real card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from backends_under_test import HAS_CARD
from tiny import build, cache_of, converted, error, fallbacks, prompt, with_cache

import lowbit
from lowbit.transformers import AutoModelForCausalLM

pytestmark = pytest.mark.skipif(not HAS_CARD, reason="needs an NVIDIA card")


@pytest.mark.parametrize(
    ("kind", "low_bit", "most"),
    [(kind, "fp16", 5e-3) for kind in ("llama-biased", "qwen3", "gpt2", "gptj", "gpt_neox", "gemma2", "olmo2")]
    + [
        ("llama", "sym_int4", 0.05),
        ("mistral", "nf3", 0.05),
        ("gptj", "bf16", 0.02),
        ("qwen2_moe", "fp16", 0.05),
        ("granitemoe", "sym_int4", 0.08),
    ],
)
def test_padded_prefill_and_decode_match_the_twin(kind, low_bit, most):
    model = lowbit.optimize_model(build(kind, sliding_window=500).cuda(), low_bit)
    ids, mask = prompt(3, 400).cuda(), torch.ones(3, 400, dtype=torch.long, device="cuda")
    mask[0, :390], mask[1, :37] = 0, 0
    expected = lowbit.dequantize(model)(ids, attention_mask=mask).logits
    output = model(ids[:, :395], attention_mask=mask[:, :395])
    steps = [
        model(ids[:, [at]], attention_mask=mask[:, : at + 1], **with_cache(cache_of(output))).logits
        for at in range(395, 400)
    ]
    assert error(output.logits[mask[:, :395] > 0], expected[:, :395][mask[:, :395] > 0]) < most
    assert error(torch.cat(steps, 1), expected[:, 395:]) < most
    assert lowbit.report(model).backend.startswith("gpu") and lowbit.report(model).fast_path and not fallbacks(model)


@pytest.mark.parametrize(("low_bit", "most"), [("sym_int4", 0.05), ("fp6", 0.05), ("sym_int8", 0.05), ("bf16", 0.02)])
def test_a_layer_of_llama_3_8b_with_a_long_context(low_bit, most):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        **shape, num_hidden_layers=2, vocab_size=4000, max_position_embeddings=8192, initializer_range=0.015
    )
    with torch.device("cuda"):
        model = lowbit.optimize_model(transformers.LlamaForCausalLM(config), low_bit)
    ids, cache, sizes = (
        prompt(1, 7000).cuda(),
        transformers.DynamicCache(),
        [5000, 1, 7, 30, 64, 100, 200, 300, 512, 785, 1],
    )
    with torch.no_grad():
        expected = lowbit.dequantize(model)(ids).logits
    for piece, wanted in zip(ids.split(sizes, 1), expected.split(sizes, 1)):
        assert error(model(piece, **with_cache(cache)).logits, wanted) < most


def test_a_narrow_model_s_long_steps_with_a_window():
    model = lowbit.optimize_model(build("mistral", sliding_window=700, max_position_embeddings=8192).cuda(), "fp16")
    ids = prompt(1, 6000).cuda()
    with torch.no_grad():
        assert error(model(ids).logits, lowbit.dequantize(model)(ids).logits) < 5e-3 and not fallbacks(model)


def test_threads_and_streams_share_the_general_tier():
    model, ids = converted("bloom")[0].cuda(), [prompt(1, length).cuda() for length in (1, 7, 7, 90)]
    expected = [model(row).logits for row in ids]
    torch.cuda.synchronize()

    def repeat(index):
        with torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
            return all(torch.equal(model(ids[index]).logits, expected[index]) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))


def test_batched_decoding_and_drafts_give_a_row_s_own_logits():
    model, ids = converted()[0].cuda(), prompt(20, 30).cuda()

    def decode(rows, sizes):
        cache = transformers.DynamicCache()
        return torch.cat([model(piece, **with_cache(cache)).logits[0] for piece in ids[:rows].split(sizes, 1)])

    assert torch.equal(decode(1, 1), decode(20, 1)) and torch.equal(decode(1, 1), decode(1, 6))


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_p": 0.9}, {"eos_token_id": list(range(3, 30))}, {"num_beams": 2}]
)
def test_generate_gives_what_transformers_own_loop_gives(options):
    model, ids, results = converted()[0].cuda(), prompt(3, 9).cuda(), []
    for _ in range(2):
        torch.manual_seed(1)
        output = model.generate(ids, max_new_tokens=70, return_dict_in_generate=True, **options)
        results.append((output.sequences.tolist(), cache_of(output).get_seq_length()))
        model.register_forward_hook(lambda *_: None)
    assert results[0] == results[1]


def test_moving_there_and_back_loses_nothing():
    model, ids = converted()[0], prompt(1, 20)
    expected = model(ids).logits
    assert error(model.to("cuda")(ids.cuda()).logits, expected) < 0.05
    assert torch.equal(model.cpu()(ids).logits, expected)
    assert model.half().cuda().generate(ids.cuda(), max_new_tokens=3, min_new_tokens=3).shape == (1, 23)


def test_the_embedding_can_stay_on_the_host(tmp_path):
    build("mistral").save_pretrained(tmp_path)
    ids, options = prompt(1, 9).cuda(), {"load_in_4bit": True, "device_map": "cuda"}
    whole, split = (
        AutoModelForCausalLM.from_pretrained(tmp_path, **options, cpu_embedding=flag) for flag in (False, True)
    )
    assert split.model.embed_tokens.weight_packed.storage.matrix.device.type == "cpu"
    assert error(split(ids).logits, whole(ids).logits) < 0.03
    assert split.generate(ids, max_new_tokens=4, min_new_tokens=4).shape == (1, 13) and not fallbacks(split)


@pytest.mark.parametrize(
    "spread", [{"device_map": {"": 0, "model.layers.1": "cpu"}}, {"device_map": "auto", "max_memory": {0: 60_000}}]
)
def test_a_model_spread_over_devices_runs_on_the_general_tier(spread, tmp_path):
    build().save_pretrained(tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int8", **spread), prompt(1, 9)
    assert "several devices" in lowbit.report(model).reason and "cpu" in lowbit.report(model).backend
    assert error(model(ids.cuda()).logits, build()(ids).logits) < 0.07
    assert model.generate(ids.cuda(), max_new_tokens=4, min_new_tokens=4).shape == (1, 13)


def test_experts_run_on_the_general_tier_too():
    model = lowbit.optimize_model(build("mixtral", num_local_experts=2, intermediate_size=40).cuda())
    ids = prompt(2, 40).cuda()
    for _ in range(2):  # the second call is a replay
        assert error(model(ids).logits, lowbit.dequantize(model)(ids).logits) < 0.06


def test_a_move_that_does_not_fit_leaves_the_model_working():
    model, ids = converted(vocab_size=400_000)[0], prompt(1, 9)
    expected = model(ids).logits
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (8 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(torch.OutOfMemoryError, match="still on cpu"):
            model.cuda()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(model(ids).logits, expected)


def test_the_model_survives_running_out_of_memory():
    model, ids = converted(head_dim=128)[0].cuda(), prompt(1, 9).cuda()
    expected, many = model.generate(ids, max_new_tokens=5), prompt(4000, 2).cuda()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (64 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(torch.OutOfMemoryError, match="no room for more of the KV cache"):
            model.generate(many, max_new_tokens=5)
        assert torch.equal(model.generate(ids, max_new_tokens=5), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
