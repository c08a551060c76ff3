"""Our own model classes, against constructions that share no code with them."""

import gc
import json
import tempfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from tiny import build, error, prompt
from tiny_vision import phi3_v, picture, save
from torch.nn.functional import gelu, interpolate, linear, silu

import lowbit.models

EXPERTS = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}


def point_to_remote_code(file, classes, **more):
    settings = json.loads(file.read_text()) | {"auto_map": dict.fromkeys(classes, "absent.Class")}
    file.write_text(json.dumps(settings | more))


@pytest.mark.parametrize(("renormalise", "shared"), [(False, 2), (True, None)])
def test_deepseek_s_experts_follow_its_checkpoint(tmp_path, renormalise, shared):
    build("deepseek", **EXPERTS, norm_topk_prob=renormalise, n_shared_experts=shared).save_pretrained(tmp_path)
    point_to_remote_code(tmp_path / "config.json", ["AutoModelForCausalLM"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    saved = load_file(tmp_path / "model.safetensors")

    def mlp(name, x):
        gate, up, down = (saved[f"model.layers.{name}.{part}_proj.weight"] for part in ("gate", "up", "down"))
        return down @ (silu(gate @ x) * (up @ x))

    def sparse(x):
        scores, chosen = (saved["model.layers.1.mlp.gate.weight"] @ x).softmax(0).topk(2)
        routed = sum(score * mlp(f"1.mlp.experts.{index}", x) for score, index in zip(scores, chosen))
        return routed / (scores.sum() if renormalise else 1) + (mlp("1.mlp.shared_experts", x) if shared else 0)

    x = torch.randn(1, 9, 96)
    assert error(model.model.layers[0].mlp(x)[0, 0], mlp("0.mlp", x[0, 0])) < 1e-5
    assert error(model.model.layers[1].mlp(x)[0], torch.stack([sparse(token) for token in x[0]])) < 1e-5


def test_deepseek_goes_to_disk_without_being_given_a_folder(tmp_path, monkeypatch):
    stock, ids = build("deepseek", **EXPERTS), prompt(1, 7)
    stock.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places | {"model.layers.1": "disk"}
    )
    assert error(model(ids).logits, stock(ids).logits) < 1e-5 and list(tmp_path.glob("lowbit-*/*"))
    del model
    gc.collect()
    assert not list(tmp_path.glob("lowbit-*"))


@pytest.mark.parametrize("tokens", [1, 64])
def test_deepseek_s_experts_are_converted_and_its_router_is_not(tokens):
    model, ids = lowbit.optimize_model(build("deepseek", **EXPERTS), "sym_int8"), prompt(1, tokens)
    assert error(model(ids).logits, lowbit.dequantize(model)(ids).logits) < 0.05
    assert lowbit.report(model).layers["model.layers.1.mlp.experts.down_proj"] == "sym_int8"
    assert type(model.model.layers[1].mlp.gate.weight) is torch.nn.Parameter


def test_phi3_v_s_tiles():
    image = picture(100, 400)  # two tiles high, and so 168 wide, with 84 of white on either side
    inputs = phi3_v()[1]("w5 <|image_1|> w6", [image])
    canvas = Image.new("RGB", (672, 336), "white")
    canvas.paste(image.transpose(Image.TRANSPOSE).resize((672, 168), Image.BILINEAR), (0, 84))
    mean, deviation = transformers.image_utils.OPENAI_CLIP_MEAN, transformers.image_utils.OPENAI_CLIP_STD
    pixels = torch.tensor((np.array(canvas) / 255 - mean) / deviation).permute(2, 1, 0)
    expected = torch.stack([interpolate(pixels[None], (336, 336), mode="bicubic")[0], pixels[:, :336], pixels[:, 336:]])
    assert error(inputs.pixel_values[0], expected) < 1e-5 and inputs.image_sizes.tolist() == [[672, 336]]
    assert inputs.input_ids.tolist() == [[1, 5, *[-1] * (24 * 13 + 1 + 12 * 13), 1, 6]]


@torch.no_grad()
def test_phi3_v_reads_features_row_by_row_across_the_tiles(tmp_path):
    folder = save(*phi3_v(), tmp_path)
    point_to_remote_code(
        tmp_path / "config.json", ["AutoConfig", "AutoModelForCausalLM"], _attn_implementation="flash_attention_2"
    )
    point_to_remote_code(tmp_path / "processor_config.json", ["AutoProcessor"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    inputs = processor("w5 <|image_2|> w6 <|image_1|>", [picture(90, 40), picture(50, 50, seed=1)])
    vision = model.model.vision_embed_tokens

    def rows(tiles):
        grid = torch.cat([*vision.img_processor(tiles).last_hidden_state[:, 1:].unflatten(1, (24, 24))], dim=1)
        for y in range(0, 24, 2):
            yield from (grid[y : y + 2, x : x + 2].flatten() for x in range(0, grid.shape[1], 2))
            yield vision.sub_GN.flatten()

    def features(tiles):
        x = torch.stack([*rows(tiles[1:]), vision.glb_GN.flatten(), *rows(tiles[:1])])
        first, _, second = vision.img_projection
        return linear(gelu(linear(x, first.weight, first.bias)), second.weight, second.bias)

    table, (wide, square) = model.model.embed_tokens.weight, inputs.pixel_values
    embeddings = torch.cat([table[[1, 5]], features(square[:2]), table[[1, 6]], features(wide), table[[1]]])
    assert error(model(**inputs).logits, model(inputs_embeds=embeddings[None]).logits) < 1e-5


@torch.no_grad()
def test_phi3_v_keeps_its_images_where_longrope_switches():
    factors = {"type": "su", "short_factor": [1.0] * 12, "long_factor": [4.0] * 12}
    model, processor = phi3_v(original_max_position_embeddings=318, rope_scaling=factors)
    inputs = processor("w5 <|image_1|>", picture(50, 50))
    output = model.generate(**inputs, **GREEDY)
    assert inputs.input_ids.shape[1] == 316 and torch.equal(output.sequences[:, :316], inputs.input_ids.clamp(min=0))
    whole = torch.cat([inputs.input_ids, output.sequences[:, 316:-1]], dim=1)
    expected = model(whole, pixel_values=inputs.pixel_values, image_sizes=inputs.image_sizes).logits[:, -1]
    assert error(output.logits[-1], expected) < 1e-4


def test_phi3_v_answers_each_prompt_of_a_batch_as_it_does_alone():
    (model, processor), images = phi3_v(), [picture(90, 40), picture(300, 1, seed=1), picture(9, 9, seed=2)]
    parts = [{"type": "image"}, {"type": "text", "text": "w7"}, {"type": "image"}]
    prompts = [processor.apply_chat_template([{"role": "user", "content": parts}]), "<|image_1|> w8"]
    assert prompts[0] == "w3 <|image_1|>\nw7<|image_2|>\n w4 w3"
    together = model.generate(**processor(prompts, [images[:2], images[2:]], padding=True), **GREEDY)
    alone = model.generate(**processor(prompts[1], images[2:]), **GREEDY)
    assert error(torch.stack(together.logits)[:, 1:], torch.stack(alone.logits)) < 1e-4


@pytest.mark.parametrize(
    ("text", "count", "message"),
    [
        ("<|image_1|><|image_2|>", 1, "image_2.*but 1 image came"),
        ("<|image_1|>", 0, "but 0 images came"),
        ("<|image_0|>", 1, "count from 1"),
        ("<|image_1|>", 2, "does not show image 2"),
    ],
)
def test_phi3_v_s_tags_must_match_its_images(text, count, message):
    with pytest.raises(ValueError, match=message):
        phi3_v()[1](text, [picture(9, 9)] * count)
