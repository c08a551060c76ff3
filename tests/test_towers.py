import copy

import pytest
import torch
import transformers
from tiny import SHAPE, build, error, fallbacks, prompt
from tiny_vision import TOWER, phi3_v, picture, question, smolvlm

import lowbit

SMALL_TOWER = TOWER | {"image_size": 32, "patch_size": 8}
SEEING = transformers.AutoModelForImageTextToText


def siglip():
    return build("siglip_vision_model", transformers.AutoModel, **SMALL_TOWER)


def llava():
    vision = SMALL_TOWER | {"model_type": "clip_vision_model"}
    return build("llava", SEEING, text_config=SHAPE | {"model_type": "llama"}, vision_config=vision, image_token_id=9)


def qwen2_5_vl():
    rotary = {"rope_type": "default", "mrope_section": [4, 4, 4]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 96}
    return build("qwen2_5_vl", SEEING, text_config=SHAPE | {"rope_parameters": rotary}, vision_config=vision)


def clip():
    return build("clip", transformers.AutoModel, text_config=SHAPE, vision_config=SMALL_TOWER)


@pytest.fixture
def stock_layers_run(monkeypatch):
    """Whether torch's attention has been called since the list was cleared."""
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k)
    )
    return calls


@pytest.mark.parametrize("make", [lambda: phi3_v()[0], lambda: smolvlm()[0], llava, qwen2_5_vl, clip, siglip])
def test_made_up_inputs_reach_every_weight(make):
    assert lowbit.report(lowbit.optimize_model(make())).notes == ()


@pytest.mark.parametrize("make", [phi3_v, smolvlm])
@pytest.mark.parametrize("skipped", [[], ["vision"]])
@torch.no_grad()
def test_a_vision_model_matches_its_twin_on_each_image(make, skipped):
    stock, processor = make()
    model = lowbit.optimize_model(copy.deepcopy(stock), modules_to_not_convert=skipped)
    twin = lowbit.dequantize(model)
    first, second = (question(processor, [picture(90, 40, seed)]) for seed in (0, 1))
    logits = [model(**inputs).logits for inputs in (first, second)]
    assert error(logits[1], twin(**second).logits) < 0.04 < error(*logits) / 2 and not fallbacks(model)
    unchanged = [torch.equal(twin.get_parameter(name), x) for name, x in stock.named_parameters() if "fc1.w" in name]
    assert unchanged == [bool(skipped)] * 2


@pytest.mark.parametrize(("low_bit", "tolerance"), [("sym_int4", 0.02), ("fp32", 2e-4)])
@pytest.mark.parametrize("tiles", [1, 65])  # one more than fit in a step
def test_siglip_runs_on_the_kernels_up_to_its_pooling_head(low_bit, tolerance, tiles, stock_layers_run):
    model, pixels = lowbit.optimize_model(siglip(), low_bit), torch.randn(tiles, 3, 32, 32)
    expected = lowbit.dequantize(model)(pixels, output_hidden_states=True)
    result = model(pixels, output_hidden_states=True)
    assert error(result.pooler_output, expected.pooler_output) < tolerance
    assert error(torch.stack(result.hidden_states), torch.stack(expected.hidden_states)) < tolerance
    stock_layers_run.clear()
    model.encoder(result.hidden_states[0])
    assert not stock_layers_run


def test_a_float_tower_keeps_its_type_through_a_cast_and_a_checkpoint(tmp_path):
    stock, processor = phi3_v()
    stock.bfloat16().save_pretrained(tmp_path / "float")
    auto, inputs = lowbit.transformers.AutoModelForCausalLM, question(processor, [picture(9, 9)])
    model = auto.from_pretrained(tmp_path / "float", load_in_low_bit="fp8", modules_to_not_convert=["vision_embed"])
    assert {kind for name, kind in lowbit.report(model).layers.items() if "fc1" in name or "projection" in name} == {
        "bf16"
    }
    expected = model(**inputs).logits
    model.save_low_bit(tmp_path / "saved")
    assert torch.equal(auto.load_low_bit(tmp_path / "saved")(**inputs).logits, expected)
    assert error(model.half()(**inputs).logits, expected) < 0.05 and not fallbacks(model)


def test_calls_that_need_the_stock_layers_get_them_and_are_reported():
    model, x = lowbit.optimize_model(siglip(), "fp32"), torch.randn(2, 16, 32)
    twin, mask = lowbit.dequantize(model), (torch.arange(16) < 9).expand(2, 1, 16, 16)
    assert error(model.encoder(x, mask)[0], twin.encoder(x, mask)[0]) < 1e-5
    assert model.encoder(x.clone().requires_grad_())[0].requires_grad
    with model.encoder.layers[1].mlp.register_forward_hook(lambda *_: torch.zeros(())):
        assert error(model.encoder(x)[0], twin.encoder(x)[0]) > 0.05
    model.set_attn_implementation("eager")
    assert len(model(torch.randn(1, 3, 32, 32), output_attentions=True).attentions) == 2
    notes = "\n".join(fallbacks(model))
    assert all(reason in notes for reason in ("masked", "gradients", "hook", "maps"))


def test_a_layer_that_computes_something_else_is_noticed():
    model, x = lowbit.optimize_model(siglip(), "fp32"), torch.randn(1, 16, 32)
    model.encoder.layers[0].self_attn.scale = 5.0
    assert error(model.encoder(x)[0], lowbit.dequantize(model).encoder(x)[0]) < 1e-3
    assert "does not compute" in fallbacks(model)[0]


@torch.no_grad()
def test_llava_takes_an_inner_layer_s_features():
    model = lowbit.optimize_model(llava())
    inputs = {"input_ids": prompt(1, 20).clamp(min=10).index_fill(1, torch.arange(16), 9)}
    inputs["pixel_values"] = torch.randn(1, 3, 32, 32)
    assert error(model(**inputs).logits, lowbit.dequantize(model)(**inputs).logits) < 0.04 and not fallbacks(model)


def test_qwen2_5_vl_generates_after_an_image_as_its_twin_does(monkeypatch):
    model = lowbit.optimize_model(qwen2_5_vl(), "fp32")
    config, tower = model.config, model.config.vision_config
    config.image_token_id, config.vision_start_token_id = 7, 8
    ids = torch.tensor([[5, 8, *[7] * 6, 9, 11, 12]])
    pixels = torch.randn(24, 3 * tower.temporal_patch_size * tower.patch_size**2)
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 7).int(), "pixel_values": pixels}
    inputs |= {"image_grid_thw": torch.tensor([[1, 4, 6]]), "output_logits": True, "return_dict_in_generate": True}
    expected = lowbit.dequantize(model).generate(**inputs, max_new_tokens=6, min_new_tokens=6)
    monkeypatch.delattr(transformers.GenerationMixin, "_sample")
    result = model.generate(**inputs, max_new_tokens=6, min_new_tokens=6)
    assert error(torch.stack(result.logits), torch.stack(expected.logits)) < 2e-3
