"""Other libraries' calls take a converted model as they would a stock one."""

import threading

import pytest
import torch
import transformers
from tiny import build, fallbacks, save_with_tokenizer

import lowbit
from lowbit.transformers import AutoModelForCausalLM


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = save_with_tokenizer(build(), tmp_path_factory.mktemp("float"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="w0", eos_token="w2", padding_side="left")
    return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int8"), tokenizer


def continuation(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]).split()


def test_a_pipeline_generates(loaded):
    (model, tokenizer), texts = loaded, ["w5 w6 w7", "w9"]
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    results = pipeline(texts, max_new_tokens=6, do_sample=False, batch_size=2, return_full_text=False)
    assert [x[0]["generated_text"].split() for x in results] == [continuation(*loaded, text) for text in texts]
    assert not fallbacks(model)


def test_an_iterator_streams_from_another_thread(loaded):
    model, tokenizer = loaded
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 6, "streamer": streamer}
    threading.Thread(target=model.generate, kwargs=inputs).start()
    assert "".join(streamer).split() == continuation(*loaded, "w5 w6 w7") and not fallbacks(model)


def test_lm_eval_scores_and_generates(loaded):
    harness, (model, tokenizer) = pytest.importorskip("lm_eval.models.huggingface"), loaded

    def request(*arguments):
        return pytest.importorskip("lm_eval.api.instance").Instance("loglikelihood", {}, arguments, 0)

    ours, twin = (harness.HFLM(x, tokenizer=tokenizer, batch_size=2) for x in (model, lowbit.dequantize(model)))
    requests = [request("w5 w6 w7", " w8 w9"), request("w9", " w4")]
    scores, expected = ([score for score, _ in x.loglikelihood(requests)] for x in (ours, twin))
    assert scores == pytest.approx(expected, rel=0.02)
    (text,) = ours.generate_until([request("w5 w6 w7", {"until": ["w1 "], "max_gen_toks": 6})])
    assert text.split() == continuation(*loaded, "w5 w6 w7") and not fallbacks(model)
