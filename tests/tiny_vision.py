"""Tiny vision-language models with their processors, and pictures to show them."""

import numpy as np
import tokenizers
import transformers
from PIL import Image
from tiny import SHAPE, VOCABULARY, build
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from lowbit.models import Phi3VImageProcessor, Phi3VProcessor

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def picture(width, height, seed=0):
    blobs = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((width, height))


def tokenizer(**options):
    """Token i is the word "wi", and w1 starts each text."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    template = "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}w3"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, padding_side="left", **options
    )


def phi3_v(**changes):
    model = build("phi3_v", tower=TOWER, intermediate_size=128, **{"max_position_embeddings": 2000} | changes)
    return model, Phi3VProcessor(Phi3VImageProcessor(num_crops=2), tokenizer(pad_token="w0"))


def smolvlm():
    words = tokenizer(pad_token="w0")
    pixels = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    template = "{% for p in messages[-1].content %}{{ p.text or '<image>' }} {% endfor %}"
    processor = transformers.Idefics3Processor(pixels, words, image_seq_len=4, chat_template=template)
    model = build(
        "idefics3",
        transformers.AutoModelForImageTextToText,
        text_config=SHAPE | {"vocab_size": len(words)},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        image_token_id=words.convert_tokens_to_ids("<image>"),
    )
    return model, processor


def question(processor, images):
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": "w5"}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return processor(text=text, images=images, return_tensors="pt")


def save(model, processor, folder):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
