"""`lowbit generate` and `lowbit chat`. The model's text goes to standard output, and all else to standard error."""

import sys
from argparse import Namespace
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from PIL.Image import Image
from transformers import AutoProcessor, DynamicCache, TextStreamer

from lowbit import images
from lowbit.bench import Stopwatch
from lowbit.cli.loading import load_model, set_up
from lowbit.hf.forward import CACHE_NAME
from lowbit.hf.inspection import report
from lowbit.hf.limits import check_prompt, context_length
from lowbit.hf.load import load_tokenizer


class Writer:
    def __init__(self, arguments: Namespace, with_images: bool = False) -> None:
        set_up(arguments)
        self.model = load_model(arguments, with_images)
        self.tokenizer = load_tokenizer(arguments.model, trust_remote_code=arguments.trust_remote_code)
        self.system = [{"role": "system", "content": arguments.system}] if arguments.system else []
        self._limit = arguments.max_new_tokens
        self._options = {
            name: value for name in ("temperature", "top_p") if (value := getattr(arguments, name)) is not None
        }
        if self._options:
            self._options = {"do_sample": False} if arguments.temperature == 0 else {**self._options, "do_sample": True}
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        self._keeps_cache = report(self.model).fast_path
        self._cache, self._cached = DynamicCache(), []  # type: ignore[var-annotated]

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.apply_chat_template(
            [*self.system, *messages], add_generation_prompt=True, return_dict=False
        )

    def write(self, ids: list[int], **pixels: Any) -> str:
        """Stream a continuation of `ids`, and then a line of speeds. `pixels` are a processor's other outputs."""
        config = self.model.config.get_text_config()
        check_prompt(config, [len(ids)])
        limit = min(self._limit, (context_length(config) or sys.maxsize) + 1 - len(ids))
        reused = sum(takewhile(bool, map(eq, self._cached, ids[:-1])))
        if reused < self._cache.get_seq_length():
            self._cache.crop(reused - self._cache.get_seq_length())
        self._cached = ids[:reused]
        prompt = torch.tensor([ids], device=self.model.device)
        decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        watch = Stopwatch(TextStreamer(self.tokenizer, skip_prompt=True, **decoding))
        cache = {CACHE_NAME: self._cache} if self._keeps_cache else {}
        (whole,) = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=limit,
            streamer=watch,
            **cache,
            **pixels,
            **self._options,
        ).tolist()
        self._cached = whole[:-1] if self._keeps_cache and not pixels else []
        fresh, decode = len(ids) - reused, f" at {watch.decode_rate:,.1f}/s" if watch.decode_rate else ""
        ending = ", stopped at the limit" if watch.new_tokens == limit else ""
        prefill = f"{fresh} prompt tokens at {fresh / watch.first_token_seconds:,.0f}/s"
        print(f"[{prefill}, {watch.new_tokens} new{decode}{ending}]", file=sys.stderr)
        return self.tokenizer.decode(whole[len(ids) :], **decoding)


def generate(arguments: Namespace) -> None:
    prompt = _standard_input().read() if arguments.prompt == "-" else arguments.prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text, or - to read it from standard input.")
    prompt.encode()  # bytes that are not text fail here, with their place, rather than in the tokenizer
    pictures = [images.load(source) for source in arguments.image]
    if pictures:
        return _generate_from_images(arguments, prompt, pictures)
    writer = Writer(arguments)
    is_raw = _is_raw(arguments, writer.tokenizer)
    writer.write(writer.tokenizer(prompt).input_ids if is_raw else writer.encode([{"role": "user", "content": prompt}]))


def _generate_from_images(arguments: Namespace, prompt: str, pictures: list[Image]) -> None:
    writer = Writer(arguments, with_images=True)
    processor = AutoProcessor.from_pretrained(arguments.model, trust_remote_code=arguments.trust_remote_code)
    if _is_raw(arguments, processor):
        inputs = processor(text=prompt, images=pictures, return_tensors="pt")
    else:
        parts = [*({"type": "image", "image": picture} for picture in pictures), {"type": "text", "text": prompt}]
        system = [{"role": "system", "content": [{"type": "text", "text": arguments.system}]}] * len(writer.system)
        inputs = processor.apply_chat_template(
            [*system, {"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
    (ids,), _ = inputs.pop("input_ids").tolist(), inputs.pop("attention_mask", None)
    writer.write(ids, **inputs.to(writer.model.device, dtype=writer.model.dtype))


def _is_raw(arguments: Namespace, templated: Any) -> bool:
    is_raw = arguments.raw or not getattr(templated, "chat_template", None)
    if is_raw and arguments.system:
        raise ValueError("--system needs a chat template, so it cannot go with --raw or with this model.")
    return is_raw


def chat(arguments: Namespace) -> None:
    writer, lines = Writer(arguments), _standard_input()
    if not writer.tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template. Use an instruct model, or `lowbit generate`.")
    messages: list[dict[str, str]] = []
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = lines.readline()
        if not line or line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line.rstrip("\n")}]
            try:
                messages = [*asked, {"role": "assistant", "content": writer.write(writer.encode(asked))}]
            except KeyboardInterrupt:
                print("\n[stopped; this turn is forgotten]", file=sys.stderr)
            except ValueError as error:
                print(f"{error} /clear starts a new conversation.", file=sys.stderr)


def _standard_input() -> Any:
    sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)  # type: ignore[union-attr]
    return sys.stdin
