"""`forward` of converted models against their twins."""

import copy
import io

import pytest
import torch
import transformers
from tiny import FAST, MIXTURES, VOCABULARY, build, cache_of, converted, error, fallbacks, prompt, with_cache

import lowbit
from lowbit.engine import Sequence, Span
from lowbit.hf import families


def check_against_twin(model, twin, most):
    ids = prompt(2, 80)
    expected, output = twin(ids).logits, model(ids[:, :70])
    steps = [model(ids[:, [at]], **with_cache(cache_of(output))).logits for at in range(70, 80)]
    for result, wanted in zip((output.logits, torch.cat(steps, 1)), expected.split(70, 1)):
        misses = ((result - wanted).norm(dim=-1) / wanted.norm(dim=-1)).flatten()
        # Rounding can send a token to another expert, which disturbs the rest of its row.
        is_one_row = "experts" in str(model) and misses.quantile(0.4) < most and misses.mean() < 10 * most
        assert error(result, wanted) < most or is_one_row
    assert lowbit.report(model).reason == "" and not fallbacks(model)
    return ids, expected


@pytest.mark.parametrize("kind", FAST | MIXTURES)
def test_each_family_matches_its_twin(kind):
    model, twin = converted(kind, "fp32")
    ids, expected = check_against_twin(model, twin, 2e-3)
    engine = next(module for module in model.modules() if families.family_of(module)).lowbit_fast_path._engine
    if engine.has_head:  # the step from ids to logits, which only generate uses
        spans = [Span(Sequence(engine.pool), list(range(80)))]
        assert error(engine.logits(spans, ids[0]), expected[:1, -1]) < 2e-3


@pytest.mark.parametrize("low_bit", ["sym_int4", "sym_int8", "nf3", "bf16"])
def test_each_format_matches_its_twin(low_bit):
    check_against_twin(*converted("llama-biased", low_bit), 0.05)
    check_against_twin(*converted("granitemoe", low_bit, num_experts_per_tok=4), 0.05)


def test_an_8_bit_cache_is_half_the_size_and_close():
    model = lowbit.optimize_model(build(head_dim=64), "fp32", kv_cache_bits=8)
    check_against_twin(model, lowbit.dequantize(model), 0.03)
    small, full = (
        cache_of(m(prompt(1, 3))).layers[0].store.sequences[0].table.blocks[0]
        for m in (model, converted(head_dim=64)[0])
    )
    assert small.nbytes < 0.55 * full.nbytes


def test_longrope_switches_as_in_transformers():
    factors = {"short_factor": [1.0] * 12, "long_factor": [4.0] * 12, "original_max_position_embeddings": 40}
    rotary = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    (model, twin), ids = (
        converted("phi3", "fp32", rope_parameters=rotary, original_max_position_embeddings=40),
        prompt(1, 60),
    )
    for length in (40, 41, 60, 30):
        assert error(model(ids[:, :length]).logits, twin(ids[:, :length]).logits) < 2e-3
    assert lowbit.report(model).fast_path and not fallbacks(model)


def test_positions_along_three_axes():
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 5, 3]}
    original = build("qwen2_5_vl_text", transformers.AutoModel, rope_parameters=rotary)
    model, ids, positions = lowbit.optimize_model(original, "fp32"), prompt(2, 20), torch.randint(50, (3, 2, 20))
    results = (
        m(ids, position_ids=positions, use_cache=True).last_hidden_state for m in (model, lowbit.dequantize(model))
    )
    assert error(*results) < 2e-3 and lowbit.report(model).fast_path and not fallbacks(model)


def test_a_square_mask_that_is_only_causal_keeps_the_fast_path():
    model, ids, mask = converted()[0], prompt(2, 9), torch.ones(2, 9, dtype=torch.bool)
    mask[0, :3] = False
    square = mask[:, None, None].expand(2, 1, 9, 9).tril()
    for given in (square, {"full_attention": (~square) * -1e30}):
        assert torch.equal(model(ids, attention_mask=given).logits, model(ids, attention_mask=mask).logits)
    assert not fallbacks(model)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gptj", "phi3"])
def test_8_bits_are_close_to_the_original(kind):
    ids = prompt(1, 40)
    assert error(converted(kind, "sym_int8")[0](ids).logits, build(kind)(ids).logits) < 0.07


def test_a_wrong_description_is_caught_at_load(monkeypatch):
    monkeypatch.setattr(
        families.parts, "Rotary", lambda frequencies, scale, real=families.parts.Rotary: real(frequencies * 0, scale)
    )
    (model, twin), ids = converted(), prompt(1, 20)
    assert "layer 0 does not compute" in lowbit.report(model).reason
    assert error(model(ids).logits, twin(ids).logits) < 0.05


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ({"hidden_act": "tanh"}, "Tanh"),
    ],
)
def test_a_feature_without_a_kernel_means_the_general_tier(changes, reason):
    (model, twin), ids = converted(**changes), prompt(1, 20)
    assert not lowbit.report(model).fast_path and reason in lowbit.report(model).reason
    assert error(model(ids).logits, twin(ids).logits) < 0.05


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64], ids=str)
def test_left_padded_rows_are_exactly_as_alone(dtype):
    model, ids, mask = converted()[0], prompt(2, 40), torch.ones(2, 40, dtype=dtype)
    mask[0, :39] = 0
    logits = model(ids, attention_mask=mask, position_ids=(mask.long().cumsum(1) - 1).clamp_min(0)).logits
    assert torch.equal(logits[0, 39:], model(ids[:1, 39:]).logits[0])
    assert torch.equal(logits[1], model(ids[1:]).logits[0])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_right_padding_and_holes_match_even_at_the_padding(kind):
    (model, twin), ids, mask = converted(kind, "fp32"), prompt(2, 31), torch.ones(2, 31, dtype=torch.long)
    mask[0, 20:30], mask[1, 5:9] = 0, 0
    expected, output = twin(ids, attention_mask=mask).logits, model(ids[:, :30], attention_mask=mask[:, :30])
    last = model(ids[:, 30:], attention_mask=mask, **with_cache(cache_of(output)))
    assert error(torch.cat([output.logits, last.logits], 1), expected) < 1e-3


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_caches_pass_between_stock_and_converted_models(kind):
    (model, twin), ids = converted(kind, "fp32"), prompt(2, 40)
    cache, parts = transformers.DynamicCache(config=twin.config), []
    for runner, piece in zip((twin, model, twin, model), ids.split(10, 1)):
        parts.append(runner(piece, **with_cache(cache)).logits)
    assert cache.get_seq_length() == 40 and not fallbacks(model)
    assert error(torch.cat(parts, 1), twin(ids).logits) < 1e-3


def test_a_cache_can_be_copied_cropped_reordered_and_saved():
    model, ids = converted()[0], prompt(2, 100)
    expected, cache = model(ids).logits, cache_of(model(ids[:, :90]))
    other, file = copy.deepcopy(cache), io.BytesIO()
    other.crop(-40)
    other.reorder_cache(torch.tensor([1, 1, 0]))
    model(prompt(3, 9), **with_cache(copy.deepcopy(other)))
    assert torch.equal(model(ids[[1, 1, 0], 50:], **with_cache(other)).logits, expected[[1, 1, 0], 50:])
    assert torch.equal(model(ids[:, 90:95], **with_cache(cache)).logits, expected[:, 90:95])
    torch.save(cache, file)
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert error(model(ids[:, 95:], **with_cache(restored)).logits, expected[:, 95:]) < 0.03


def test_calls_that_need_the_modules_get_them_and_the_report_says_so():
    (model, twin), ids, seen = converted(low_bit="fp32"), prompt(1, 9), []
    hook = model.model.layers[1].mlp.register_forward_hook(lambda *call: seen.append(call[2].shape))
    model(ids)
    hook.remove()
    states = model(ids, output_hidden_states=True).hidden_states
    assert seen == [(1, 9, 96)]
    assert error(torch.stack(states), torch.stack(twin(ids, output_hidden_states=True).hidden_states)) < 1e-5
    model(ids)
    assert fallbacks(model) == [
        "fell back 1 x: a module has a forward hook",
        "fell back 1 x: the call asked for output_hidden_states",
    ]


def test_packed_sequences_and_4d_masks_are_honoured():
    (model, twin), ids = converted(low_bit="fp32"), prompt(1, 8)
    for call in ({"position_ids": torch.arange(8)[None] % 4}, {"attention_mask": torch.zeros(1, 1, 8, 8)}):
        assert error(model(ids, use_cache=False, **call).logits, twin(ids, use_cache=False, **call).logits) < 1e-5


def test_gradients_reach_the_input():
    model, twin = converted(low_bit="sym_int8")
    x, direction = torch.randn(1, 6, 96, requires_grad=True), torch.randn(1, 6, VOCABULARY)
    gradients = [torch.autograd.grad(m(inputs_embeds=x).logits, x, direction)[0] for m in (model, twin)]
    assert error(*gradients) < 0.06


def test_loss_tuples_and_embeddings():
    (model, twin), ids = converted(low_bit="fp32"), prompt(2, 9)
    assert model(ids, labels=ids).loss.item() == pytest.approx(twin(ids, labels=ids).loss.item(), rel=1e-3)
    assert torch.equal(model(inputs_embeds=model.get_input_embeddings()(ids), return_dict=False)[0], model(ids).logits)
    assert cache_of(model(ids)).get_seq_length() == 9 and len(model(ids, use_cache=False)) == 1


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"input_ids": torch.tensor([[1, VOCABULARY]])}, "Token id 203 is outside"),
        ({"input_ids": torch.tensor([[-1]])}, "Token id -1 is outside"),
        ({"input_ids": torch.tensor([[1.0]])}, "int64"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long)}, "empty"),
        ({"input_ids": torch.zeros(1, 701, dtype=torch.long)}, "701 tokens.*700"),
        ({"input_ids": torch.tensor([[1]]), "position_ids": torch.tensor([[10**12]])}, "Position 1000000000000"),
        ({"input_ids": torch.tensor([[1]]), "position_ids": torch.tensor([[-1]])}, "Position -1"),
        ({"inputs_embeds": torch.zeros(1, 2, 95)}, "inputs_embeds must be"),
        ({}, "input_ids"),
    ],
)
def test_bad_input_is_named(kind, call, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        converted(kind)[0](**call)


def test_a_cache_of_another_shape_is_refused():
    model = converted()[0]
    for cache in (cache_of(model(prompt(2, 5))), cache_of(converted("qwen3")[0](prompt(1, 5)))):
        with pytest.raises(ValueError, match="cache from the same model and batch"):
            model(prompt(1, 1), **with_cache(cache))
