"""Every mode of `generate` against transformers on the same weights. Unrounded inputs keep near-ties from flipping."""

import string
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_vision
import torch
import transformers
from served import byte_tokenizer
from tiny import build, cache_of, converted, error, fallbacks, prompt, with_cache

import lowbit
from lowbit.engine import Engine

OWN_LOOP = {
    "greedy": {},
    "min_new_tokens": {"min_new_tokens": 9, "eos_token_id": list(range(3, 100))},
    "rows stop apart": {"eos_token_id": list(range(3, 40))},
    "penalties": {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "bad_words_ids": [[7]]},
    "sampling": {"do_sample": True},
    "top-k and top-p": {"do_sample": True, "top_k": 20, "top_p": 0.8, "temperature": 0.7},
    "top-p": {"do_sample": True, "top_k": 0, "top_p": 0.9, "num_return_sequences": 2},
    "chunked prefill": {"prefill_chunk_size": 5},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
}
OTHERS = {
    "no cache": {"use_cache": False},
    "beams without cache": {"num_beams": 3, "use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "hidden states": {"output_hidden_states": True},
}


@pytest.fixture(scope="module", params=["llama", "gpt2", "mistral"])
def pair(request):
    return converted(request.param, "fp32")


def padded_prompts():
    ids, mask = prompt(3, 14), torch.ones(3, 14, dtype=torch.long)
    mask[0, :13], mask[1, :4] = 0, 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def run(model, **options):
    torch.manual_seed(5)
    return model.generate(**{"max_new_tokens": 12, "return_dict_in_generate": True} | options)


def mostly_agree(pair, make_options):
    """The cache's rounding flips a rare near-tie, so one of four prompts may differ."""
    agreed = 0
    for seed in range(4):
        torch.manual_seed(seed)
        options = make_options()
        agreed += torch.equal(*(run(model, **options).sequences for model in pair))
    return agreed >= 3


@pytest.mark.parametrize("mode", OWN_LOOP | OTHERS)
def test_modes(pair, mode):
    before = fallbacks(pair[0])
    assert mostly_agree(pair, lambda: padded_prompts() | (OWN_LOOP | OTHERS)[mode])
    assert mode in OTHERS or fallbacks(pair[0]) == before


OTHER_INPUTS = {
    "lookup": lambda: {"input_ids": prompt(1, 6).repeat(1, 3), "prompt_lookup_num_tokens": 3},
    "assistant": lambda: {"input_ids": prompt(1, 9), "assistant_model": converted()[0]},
    "guidance": lambda: {"input_ids": prompt(1, 9), "guidance_scale": 1.5},
    "embeddings": lambda: {"inputs_embeds": torch.randn(2, 5, 96)},
    "right padding": lambda: {"input_ids": prompt(1, 8), "attention_mask": (torch.arange(8) < 6).long()[None]},
}


@pytest.mark.parametrize("mode", OTHER_INPUTS)
def test_modes_with_other_inputs(pair, mode):
    assert mostly_agree(pair, OTHER_INPUTS[mode])


def test_scores_and_logits_are_each_step_s_own(pair):
    options = padded_prompts() | {"output_scores": True, "output_logits": True, "min_new_tokens": 12}
    ours, theirs = (run(model, **options) for model in pair)
    assert error(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-3
    assert torch.equal(torch.stack(ours.scores).isinf(), torch.stack(theirs.scores).isinf())


def test_a_returned_cache_continues_the_conversation(pair):
    more, results = prompt(1, 4), []
    for model in pair:
        first = run(model, input_ids=more)
        assert cache_of(first).get_seq_length() == first.sequences.shape[1] - 1
        results.append(
            run(model, input_ids=torch.cat([first.sequences, more], 1), **with_cache(cache_of(first))).sequences
        )
    assert torch.equal(*results)


def test_quantized_greedy_is_the_same_alone_batched_and_drafted():
    model, options = converted()[0], padded_prompts()
    together = run(model, **options, min_new_tokens=12).sequences[:, 14:]
    for row, (ids, mask) in enumerate(zip(*options.values())):
        for extra in ({}, {"prompt_lookup_num_tokens": 4}):
            alone = run(model, input_ids=ids[mask.bool()][None], eos_token_id=None, suppress_tokens=[2], **extra)
            assert torch.equal(alone.sequences[0, -12:], together[row])


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("extra", [{}, {"min_new_tokens": 5, "repetition_penalty": 1.3}, {"do_sample": True}])
def test_beams_are_exactly_those_of_transformers_loop(extra, has_ties):
    model = converted()[0]
    options = padded_prompts() | {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": [5, 6, 7]} | extra
    options |= {"output_scores": True, "logits_processor": [lambda _, scores: scores.round()] * has_ties}
    ours = run(model, **options)
    assert not fallbacks(model)
    model.register_forward_hook(lambda *_: None)
    theirs = run(model, **options)
    assert fallbacks(model)
    for name in ("sequences", "sequences_scores", "beam_indices"):
        assert torch.equal(ours[name], theirs[name])
    assert torch.equal(cache_of(ours).layers[1].keys, cache_of(theirs).layers[1].keys)


@pytest.mark.parametrize("copies", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_a_repeated_prompt_is_read_once(monkeypatch, copies):
    model, logits, counts = converted()[0], Engine.logits, []
    monkeypatch.setattr(Engine, "logits", lambda *given: counts.append(len(given[2])) or logits(*given))
    run(model, input_ids=prompt(2, 9), max_new_tokens=2, min_new_tokens=2, **copies)
    assert counts == [18, 6]


def test_a_bad_token_in_the_prompt_is_refused():
    with pytest.raises(IndexError, match="Token id 9999 is outside"):
        converted()[0].generate(torch.tensor([[3, 9999]]), max_new_tokens=1)


class Recorder:
    def __init__(self, fail_at=None):
        self.calls, self.fail_at = [], fail_at

    def put(self, tokens):
        self.calls.append(tokens.tolist())
        if len(self.calls) == self.fail_at:
            raise KeyboardInterrupt

    def end(self):
        self.calls.append("end")


def test_streamers_and_stopping_criteria_see_what_they_would(pair):
    ids, streams = prompt(2, 5), [Recorder(), Recorder()]
    criteria = transformers.StoppingCriteriaList([lambda history, _: history[:, -1] % 5 == 0])
    for model, stream in zip(pair, streams):
        run(model, input_ids=ids, streamer=stream, stopping_criteria=criteria)
    assert streams[0].calls == streams[1].calls


def test_an_interruption_arrives_at_once_and_the_next_call_works():
    model, ids, stream = converted()[0], prompt(1, 5), Recorder(fail_at=4)
    expected = run(model, input_ids=ids).sequences
    with pytest.raises(KeyboardInterrupt):
        run(model, input_ids=ids, streamer=stream)
    assert len(stream.calls) == 4
    assert torch.equal(run(model, input_ids=ids).sequences, expected)


def test_four_threads_get_their_serial_results():
    model, prompts = converted()[0], [prompt(1, length) for length in (3, 20, 70, 9)]

    def answer(ids):
        return model.generate(ids, max_new_tokens=30).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == list(map(answer, prompts))


def test_limits_of_the_context():
    model = converted("gpt2")[0]
    assert model.generate(prompt(1, 698), max_new_tokens=3, min_new_tokens=3).shape == (1, 701)
    with pytest.raises(IndexError, match="Position 700 is outside"):
        model.generate(prompt(1, 698), max_new_tokens=4, min_new_tokens=4)
    with pytest.raises(ValueError, match="701 tokens"):
        model.generate(prompt(1, 701), max_new_tokens=1)
    with pytest.raises(ValueError, match="empty"):
        model.generate(prompt(1, 0), max_new_tokens=1)


def test_an_unconverted_model_of_the_same_class_is_untouched():
    converted()
    assert not hasattr(build(), "lowbit_conversion") and not hasattr(type(build().model), "routed_forward")


def test_a_vision_language_model_gets_our_loop(monkeypatch):
    original, processor = tiny_vision.smolvlm()
    model = lowbit.optimize_model(original, "fp32")
    inputs = tiny_vision.question(processor, [tiny_vision.picture(9, 9)])
    expected = [run(lowbit.dequantize(model), **inputs, num_beams=beams).sequences for beams in (1, 2)]
    monkeypatch.delattr(transformers.GenerationMixin, "_sample")
    for beams, sequences in zip((1, 2), expected):
        assert torch.equal(run(model, **inputs, num_beams=beams).sequences, sequences) and not fallbacks(model)


def test_stop_strings_stop_each_row_in_our_loop(pair):
    tokenizer, before = byte_tokenizer(), fallbacks(pair[0])
    options = padded_prompts() | {"tokenizer": tokenizer, "stop_strings": list(string.ascii_lowercase)}
    ours, theirs = (run(model, **options).sequences for model in pair)
    assert torch.equal(ours, theirs) and (ours[:, -1] == 0).any() and fallbacks(pair[0]) == before
