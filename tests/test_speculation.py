"""Drafts change how many steps `generate` takes, and nothing else."""

import copy
import random

import pytest
import torch
from tiny import VOCABULARY, build, cache_of, converted, fallbacks, prompt, with_cache

import lowbit
from lowbit.engine import Engine
from lowbit.engine.drafts import Lookup
from lowbit.hf.generation import attach_draft

LENGTH = 90


@pytest.fixture(scope="module")
def model():
    return converted()[0]


@pytest.fixture(params=[False, True], ids=["waiting", "overlapped"])
def backend(request, model, monkeypatch):
    """The CPU's, also when it is driven as a GPU is."""
    backend = engine_of(model).backend
    monkeypatch.setattr(backend, "is_asynchronous", request.param)
    return backend


@pytest.fixture
def steps(monkeypatch):
    """The engine and the token count of each step that gives logits, after the prompt's."""
    seen, logits = [], Engine.logits

    def spy(engine, spans, inputs, *rest):
        if spans[0].sequence.length:
            seen.append((engine, len(inputs)))
        return logits(engine, spans, inputs, *rest)

    monkeypatch.setattr(Engine, "logits", spy)
    return seen


def engine_of(model):
    return model.base_model.lowbit_fast_path.engine(model.base_model)


def few_words(history, scores):
    """Makes a random model repeat itself, though not always."""
    return scores.index_fill(1, torch.arange(6, VOCABULARY), -torch.inf)


def run(model, ids, **options):
    torch.manual_seed(3)
    lengths = {"max_new_tokens": LENGTH, "min_new_tokens": LENGTH}
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **lengths | options)


def assert_same(result, expected):
    assert torch.equal(result.sequences, expected.sequences)
    assert torch.equal(torch.cat(result.logits), torch.cat(expected.logits))
    assert cache_of(result).get_seq_length() == cache_of(expected).get_seq_length()


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.3}], ids=["greedy", "sampled"])
def test_lookup_is_on_by_default_and_changes_nothing(model, backend, steps, sampling):
    ids, options = prompt(1, 50), sampling | {"logits_processor": [few_words]}
    plain = run(model, ids, lookahead=0, **options)
    assert [count for _, count in steps] == [1] * (LENGTH - 1)
    steps.clear()
    drafted = run(model, ids, **options)
    assert_same(drafted, plain)
    assert len(steps) < LENGTH - 1 < sum(count for _, count in steps)  # some guesses came true, and some did not
    steps.clear()
    assert_same(run(model, ids, lookahead=2, **options), plain)
    assert max(count for _, count in steps) == 3
    assert_same(*(run(model, out.sequences, **with_cache(cache_of(out))) for out in (drafted, plain)))


def test_an_end_inside_a_draft_leaves_the_cache_as_without(model, backend):
    ids = prompt(1, 9)
    for length in range(40, 48):
        options = {"logits_processor": [few_words], "stopping_criteria": [ends_at(length)]}
        assert_same(run(model, ids, **options), run(model, ids, lookahead=0, **options))


def ends_at(length):
    return lambda history, _: torch.tensor([history.shape[1] >= length])


def test_drafts_stay_inside_a_table_of_positions():
    model, ids = converted("gpt2")[0], prompt(1, 701 - LENGTH)
    assert_same(*(run(model, ids, logits_processor=[few_words], lookahead=count) for count in (7, 0)))


def test_a_good_assistant_saves_steps_and_a_bad_one_is_rested(model, backend, steps):
    ids, good, bad = prompt(1, 20), copy.deepcopy(model), converted("qwen3")[0]
    plain = run(model, ids, lookahead=0)
    for assistant, engine, most in ((good, engine_of(model), LENGTH // 4), (bad, engine_of(bad), LENGTH // 5)):
        steps.clear()
        assert_same(run(model, ids, assistant_model=assistant), plain)
        assert 0 < sum(used is engine for used, _ in steps) <= most
    assert not fallbacks(model)


def test_an_attached_draft_is_used_and_moved_but_is_no_part_of_the_model(steps):
    model, draft, ids = converted(low_bit="fp32")[0], converted(low_bit="sym_int8")[0], prompt(1, 20)
    plain, names = run(model, ids), set(model.state_dict())
    attach_draft(model, draft)
    steps.clear()
    assert_same(run(model, ids), plain)
    assert sum(used is engine_of(model) for used, _ in steps) < LENGTH // 2
    assert set(model.state_dict()) == names and not hasattr(lowbit.dequantize(model), "lowbit_draft")
    model.generate(prompt(2, 4), max_new_tokens=2)
    assert "several rows" in fallbacks(model)[0]
    assert model.bfloat16().lowbit_draft.dtype == torch.bfloat16


def test_without_the_fast_path_transformers_checks_the_drafts():
    model, ids, calls = lowbit.optimize_model(build(), "fp32", optimize_llm=False), prompt(1, 20), []
    model.register_forward_hook(lambda *_: calls.append(1))
    options = {"max_new_tokens": 30, "logits_processor": [few_words], "eos_token_id": None}
    plain = model.generate(ids, **options)
    for draft in (None, converted(low_bit="fp32")[0]):
        attach_draft(model, draft)
        calls.clear()
        assert torch.equal(model.generate(ids, lookahead=None if draft else 3, **options), plain)
        assert len(calls) < 30


@pytest.mark.parametrize("options", [{"lookahead": -1}, {"lookahead": 2.5}, {"lookahead": 3, "num_beams": 2}])
def test_a_lookahead_that_cannot_work_is_refused(model, options):
    with pytest.raises(ValueError, match="lookahead"):
        model.generate(prompt(1, 4), **options)


def test_lookup_backs_off_on_noise_and_recovers_on_a_quote(backend):
    noise = random.Random(0).choices(range(20), k=2000)
    lookup = Lookup([-1, *noise[:1000]], 7, 20, backend)

    def guesses(tokens):
        drafted = right = 0
        is_inside = False
        for token in tokens:
            drafted += 0 if is_inside else len(lookup.propose(7))
            right += (is_inside := lookup.append(token))
        return drafted, right

    assert guesses(noise[1000:])[0] < 50
    assert guesses(noise[100:300])[1] > 150
