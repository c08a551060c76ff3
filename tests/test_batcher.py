"""Continuous batching on a tiny model, against `generate`; and the choice of tokens, against transformers' rules."""

import random
from collections import Counter

import pytest
import torch
import transformers
from backends_under_test import HAS_CARD
from tiny import VOCABULARY, converted, fallbacks, prompt

from lowbit import backends
from lowbit.engine import Engine
from lowbit.engine.batcher import Batcher, Job
from lowbit.engine.sampling import Chooser, Sampling, choose
from lowbit.engine.scheduler import Scheduler
from lowbit.hf.speculation import predictor_of

CPU = torch.device("cpu")
DEVICES = [CPU, *[torch.device("cuda:0")] * HAS_CARD]
FEW_WORDS = dict.fromkeys(range(3, 6), 100.0)  # a random model then repeats itself


@pytest.fixture(scope="module")
def model():
    return converted()[0]


@pytest.fixture(params=[False, True], ids=["waiting", "overlapped"])
def predictor(request, model, monkeypatch):
    """On the CPU, also when it is driven as a GPU is."""
    engine = model.model.lowbit_fast_path.engine(model.model)
    if request.param:
        monkeypatch.setattr(engine.backend, "is_asynchronous", True)
        monkeypatch.setattr(Engine, "max_rows", 32)
    return predictor_of(model, engine)


def job(tokens, count, seed=None, device=CPU, **settings):
    chooser = Chooser(Sampling(**settings), tokens, VOCABULARY, device, seed)
    return Job(tokens=list(tokens), limit=len(tokens) + count, chooser=chooser)


def finish(batcher, jobs):
    steps = 0
    for each in jobs:
        batcher.scheduler.add(each)
    while not batcher.is_idle:
        batcher.step()
        steps += 1
    assert batcher.scheduler.ledger.available == batcher.scheduler.ledger.size
    return steps


def test_a_crowded_cache_gives_each_job_what_generate_does(model, predictor):
    stem = prompt(1, 140)[0].tolist()
    prompts = [stem[:length] + prompt(1, 3)[0].tolist() for length in (0, 140, 61, 70, 125, 0)]
    jobs = [job(tokens, 200, repetition_penalty=1 + row % 2 / 2) for row, tokens in enumerate(prompts)]
    batcher = Batcher(predictor, Scheduler(8, 4, 50), lookahead=7)
    finish(batcher, jobs)
    assert batcher.scheduler.preemptions and any(each.reused for each in jobs)
    for tokens, each in zip(prompts, jobs):
        options = {"repetition_penalty": each.chooser.sampling.repetition_penalty, "eos_token_id": None}
        ids = torch.tensor([tokens])
        assert each.tokens == model.generate(ids, attention_mask=ids > 0, max_new_tokens=200, **options)[0].tolist()


def test_a_seed_gives_one_answer_cold_warm_drafted_and_beside_others(predictor):
    tokens, settings = prompt(1, 70)[0].tolist(), {"temperature": 0.2, "top_p": 0.95, "logit_bias": FEW_WORDS}
    cold, warm, drafted, crowded, other = (job(tokens, 150, seed, **settings) for seed in "aaaab")
    plain, drafting = (Batcher(predictor, Scheduler(30, 8, 50), lookahead) for lookahead in (0, 7))
    finish(plain, [cold])
    assert finish(plain, [warm]) > finish(drafting, [drafted])
    finish(drafting, [job([5], 20), other, crowded, job([7, 8], 90, temperature=1, top_k=5)])
    assert warm.reused == 64 and cold.tokens == warm.tokens == drafted.tokens == crowded.tokens != other.tokens


def test_an_accelerator_gets_its_next_step_before_a_token_is_read(model, monkeypatch):
    engine, events = model.model.lowbit_fast_path.engine(model.model), []
    logits = engine.logits
    monkeypatch.setattr(engine.backend, "is_asynchronous", True)
    monkeypatch.setattr(engine, "logits", lambda *call: events.append("step") or logits(*call))
    monkeypatch.setattr(engine.backend, "start_reading", lambda ids: lambda: events.append("read") or ids.tolist())
    finish(Batcher(predictor_of(model, engine), Scheduler(4, 4, 50), 15), [job([5], 4, temperature=9, logprobs=2)])
    assert events == ["step", *["step", "read"] * 3, "read"]
    events.clear()
    model.generate(prompt(1, 5), max_new_tokens=4, min_new_tokens=4)
    assert events == ["step", *["step", "read"] * 3, "read"]


def test_embeddings_stand_in_for_tokens_and_are_not_made_for_a_cached_prefix(predictor):
    tokens, made = prompt(1, 100)[0].tolist(), []
    plain, first, second = job(tokens, 9), *(job([-1] * 60 + tokens[60:], 9) for _ in range(2))
    batcher = Batcher(predictor, Scheduler(9, 4, 25), 7)
    for each in (first, second):
        each.embedded, each.embed = 60, lambda: made.append(1) or predictor.embed(torch.tensor(tokens))
    for each in (plain, first, second):
        finish(batcher, [each])
    assert plain.tokens[100:] == first.tokens[100:] == second.tokens[100:] and len(made) == 1


def test_a_failure_ends_only_the_jobs_that_it_touches(predictor, monkeypatch):
    batcher, (good, unseen, unheard, lost, later) = (
        Batcher(predictor, Scheduler(9, 4, 50), 7),
        [job([4, 5, 6], 9) for _ in range(5)],
    )
    unseen.embedded, unseen.embed, unheard.receive = 1, lambda: 1 / 0, lambda *_: 1 / 0
    finish(batcher, [unseen, good, unheard])
    with monkeypatch.context() as patch:
        patch.setattr(predictor.engine, "logits", lambda *_: 1 / 0)
        finish(batcher, [lost])
    finish(batcher, [later])
    assert all(isinstance(each.error, ZeroDivisionError) for each in (unseen, unheard, lost))
    assert len(good.tokens) == 12 and good.tokens == later.tokens and good.error is later.error is None


@pytest.mark.parametrize("overlaps", [False, True])
def test_longrope_s_switch_is_crossed_as_in_transformers(overlaps, monkeypatch):
    factors = {"short_factor": [1.0] * 12, "long_factor": [4.0] * 12, "original_max_position_embeddings": 80}
    rotary = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model, _ = converted("phi3", rope_parameters=rotary, original_max_position_embeddings=80)
    engine, stem = model.model.lowbit_fast_path.engine(model.model), prompt(1, 90)
    monkeypatch.setattr(engine.backend, "is_asynchronous", overlaps)
    batcher = Batcher(predictor_of(model, engine), Scheduler(9, 4, 50, switch=80), 7)
    for length in (68, 69, 70, 80, 81, 90):
        finish(batcher, [each := job(stem[0, :length].tolist(), 12)])
        ids = stem[:, :length]
        for _ in range(12):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
        assert each.tokens == ids[0].tolist()
        before, answer = fallbacks(model), model.generate(stem[:, :length], max_new_tokens=12, eos_token_id=None)
        if 70 <= length <= 80:  # transformers' own loop does the crossing
            assert fallbacks(model) != before
        else:
            assert torch.equal(answer, ids) and fallbacks(model) == before


@pytest.mark.skipif(not HAS_CARD, reason="needs a GPU")
def test_batching_on_a_gpu():
    model, device = converted()[0].to("cuda"), DEVICES[-1]
    predictor = predictor_of(model, model.model.lowbit_fast_path.engine(model.model))
    kinds = [{}, {"temperature": 0.8, "top_p": 0.9, "logprobs": 3}, {"logit_bias": FEW_WORDS, "frequency_penalty": 0.1}]
    alone, together = ([job([4 + row, 9], 150, "a", device, **kind) for row, kind in enumerate(kinds)] for _ in "ab")
    for each in alone:
        finish(Batcher(predictor, Scheduler(4, 4, 50), 0), [each])
    finish(Batcher(predictor, Scheduler(12, 4, 50), 15), together)
    assert [(each.error, each.tokens) for each in together] == [(None, each.tokens) for each in alone]


WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize("device", DEVICES, ids=["cpu", "gpu"][: len(DEVICES)])
def test_rows_with_different_settings_each_follow_their_distribution(device):
    kinds = [{}, {"top_k": 4}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.6}, {"min_p": 0.2}, {"top_k": 9999}]
    kinds = [{"temperature": 0.7} | kind for kind in kinds]
    logits, draws, backend = 2 * torch.randn(1, 700), 2000, backends.for_device(device)
    choosers = [Chooser(Sampling(**kind), [], 700, device, "a") for kind in [*kinds, {}]]
    tokens = choose(choosers * draws, logits.repeat(len(choosers) * draws, 1).to(device), backend).tokens
    *sampled, greedy = tokens.cpu().view(draws, -1).T
    assert (greedy == logits.argmax()).all()
    for kind, drawn in zip(kinds, sampled):
        warpers = transformers.LogitsProcessorList(WARPERS[name](value) for name, value in kind.items())
        expected, shares = warpers(None, logits).softmax(-1)[0], drawn.bincount(minlength=700) / draws
        assert expected[drawn].all() and (shares.cumsum(0) - expected.cumsum(0)).abs().max() < 0.04
        assert shares[expected > 0.01].all()


def test_penalties_and_bias_follow_openai_s_formula_and_logprobs_stay_raw():
    sampling = Sampling(presence_penalty=0.3, frequency_penalty=0.2, logit_bias={4: 1.5, 5: -1}, logprobs=2)
    chooser, counts, chance = Chooser(sampling, [1, 2], 9, CPU), Counter(), random.Random(0)
    for _ in range(60):
        logits = [chance.gauss(0, 1) for _ in range(9)]
        ((token, logprobs),) = choose([chooser], torch.tensor([logits]), backends.for_device(CPU)).read()
        scores = [
            x + sampling.logit_bias.get(i, 0) - 0.2 * counts[i] - 0.3 * (i in counts) for i, x in enumerate(logits)
        ]
        raw = torch.tensor(logits).log_softmax(0)
        assert token == scores.index(max(scores)) and logprobs.chosen == pytest.approx(raw[token].item())
        assert [best for best, _ in logprobs.best] == raw.topk(2).indices.tolist()
        chooser.accept(token)
        counts[token] += 1
