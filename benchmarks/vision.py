"""SmolVLM-256M on the CPU: the time to describe a photo, or the loss from rounding its tower.

python benchmarks/vision.py speed PHOTO
python benchmarks/vision.py quality PHOTO...
"""

import argparse
import statistics
import time
from unittest import mock

import torch
import transformers

import lowbit
from lowbit import images
from lowbit.hf import samples

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
LANGUAGE_HALF = ["text_model", "lm_head"]
SCORED = 48


def stock():
    return transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)


def ask(processor, photo):
    parts = [{"type": "image"}, {"type": "text", "text": "Describe this image in detail."}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return processor(text=text, images=[photo], return_tensors="pt")


def speed(processor, photos, rounds):
    def seconds(model, photo):
        start = time.perf_counter()
        model.generate(**ask(processor, photo), max_new_tokens=32, min_new_tokens=32)
        return time.perf_counter() - start

    models = {"transformers, float32": stock(), "lowbit, `sym_int4`": lowbit.optimize_model(stock())}
    for photo in photos:
        times = [[seconds(model, photo) for model in models.values()] for _ in range(rounds)]
        for name, column in zip(models, zip(*times)):
            print(f"| {name} | {statistics.median(column):.2f} s |")


def rounded_per_group():
    """As llama.cpp's Q4_0 does it: a float scale per 32 weights."""
    model = stock()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not any(part in name for part in LANGUAGE_HALF):
            groups = module.weight.data.view(-1, 32)
            scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
            groups.copy_((groups / scales).round().clamp(-8, 7) * scales)
    return model


def without_statistics():
    with mock.patch.object(samples, "passes", return_value=()):
        return lowbit.optimize_model(stock(), modules_to_not_convert=LANGUAGE_HALF)


def quality(processor, photos, _):
    """KL from float32 over that model's own answers, with each photo as one tile."""

    def scores(model, inputs):
        return model(**inputs, logits_to_keep=SCORED).logits[0].log_softmax(-1)

    processor.image_processor.do_image_splitting, exact, cases = False, stock(), []
    for photo in photos:
        inputs = ask(processor, photo)
        ids = exact.generate(**inputs, max_new_tokens=SCORED, min_new_tokens=SCORED)[:, :-1]
        inputs = {**inputs, "input_ids": ids, "attention_mask": None}
        cases.append((inputs, scores(exact, inputs)))
    for name, build in {
        "Tower rounded per group, 4.5 bits": rounded_per_group,
        "Tower in `sym_int4`, without statistics": without_statistics,
        "Tower in `sym_int4`": lambda: lowbit.optimize_model(stock(), modules_to_not_convert=LANGUAGE_HALF),
        "Language half in `sym_int4`": lambda: lowbit.optimize_model(
            stock(), modules_to_not_convert=["vision_model", "connector"]
        ),
        "All in `sym_int4`": lambda: lowbit.optimize_model(stock()),
    }.items():
        model = build()
        losses = [(right.exp() * (right - scores(model, inputs))).sum(-1).mean().item() for inputs, right in cases]
        print(f"| {name} | {statistics.mean(losses):.3f} |", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "quality"])
    parser.add_argument("photos", nargs="+", type=images.load, metavar="PHOTO")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    measure = speed if arguments.measure == "speed" else quality
    measure(transformers.AutoProcessor.from_pretrained(NAME), arguments.photos, arguments.rounds)


if __name__ == "__main__":
    main()
