"""A sample of the sweep, one for each way of holding or using weights, and the models that are not decoders."""

import pytest
import sweep
import torch
import transformers
from tiny import error, prompt

import lowbit
from lowbit.hf import view


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "jetmoe", "mamba", "olmo", "bloom", "qwen3_next"])
def test_an_architecture_is_wholly_converted_and_right(kind):
    outcome = sweep.check(kind)
    assert outcome.verdict in ("fast", "general"), outcome.detail


def test_the_sweep_notices_a_wrong_product_and_a_missing_kernel(monkeypatch):
    product = view.KERNELS["bmm"]
    monkeypatch.setitem(view.KERNELS, "bmm", lambda *operands: 1.02 * product(*operands))
    assert sweep.check("llama4_text").verdict == "wrong"
    monkeypatch.delitem(view.KERNELS, "bmm")
    assert sweep.check("llama4_text").verdict == "partly"


def ids():
    return {"input_ids": prompt(2, 9)}


@pytest.mark.parametrize(
    ("kind", "task", "make_inputs"),
    [
        ("t5", "ForSeq2SeqLM", lambda: ids() | {"decoder_input_ids": prompt(2, 4)}),
        (
            "whisper",
            "ForSpeechSeq2Seq",
            lambda: {"input_features": torch.randn(2, 80, 40), "decoder_input_ids": prompt(2, 4)},
        ),
        ("bert", "", ids),
        ("bert", "ForMaskedLM", ids),
        ("bert", "ForQuestionAnswering", ids),
        ("bert", "ForSequenceClassification", ids),
        ("bert", "ForTokenClassification", ids),
        ("bert", "ForNextSentencePrediction", ids),
        ("bert", "ForMultipleChoice", lambda: {"input_ids": prompt(6, 9).view(2, 3, 9)}),
    ],
)
@torch.no_grad()
def test_an_auto_class_converts_its_model(kind, task, make_inputs, tmp_path):
    changes = {"is_decoder": False, "decoder_start_token_id": 1, "max_source_positions": 20}
    config = sweep.small_config(transformers.AutoConfig.for_model(kind), changes | {"begin_suppress_tokens": None})
    getattr(transformers, f"AutoModel{task}").from_config(config).save_pretrained(tmp_path)
    model = getattr(lowbit.transformers, f"AutoModel{task}").from_pretrained(tmp_path, load_in_4bit=True)
    twin, inputs = lowbit.dequantize(model), make_inputs()
    assert error(model(**inputs)[0], twin(**inputs)[0]) < 0.05
    if inputs.pop("decoder_input_ids", None) is not None:
        options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        assert error(*(torch.cat(each.generate(**inputs, **options).logits) for each in (model, twin))) < 0.05
    assert not lowbit.report(model).notes and not sweep.unconverted(model)
