"""Turn text and images into Phi-3-vision's inputs, with Pillow and torch alone."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature, ProcessorMixin
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from lowbit.images import as_seen

TILE = 336  # pixels a side
TOKENS_PER_SIDE = 12
WHITE = 255
TAG = re.compile(r"<\|image_(\d+)\|>")

# The checkpoint's template takes only strings. This goes before it, and writes a message's parts as one.
FLATTEN_PARTS = r"""
{%- set seen = namespace(messages=[], images=0, text="") -%}
{%- for message in messages -%}
    {%- set seen.text = message.content if message.content is string else "" -%}
    {%- for part in message.content if message.content is not string -%}
        {%- set seen.images = seen.images + (part.type != "text") -%}
        {%- set seen.text = seen.text ~ (part.text if part.type == "text" else "<|image_" ~ seen.images ~ "|>\n") -%}
    {%- endfor -%}
    {%- set seen.messages = seen.messages + [dict(message, content=seen.text)] -%}
{%- endfor -%}
{%- set messages = seen.messages -%}
"""


class Phi3VImageProcessor(BaseImageProcessor):
    model_input_names = ["pixel_values", "image_sizes"]  # noqa: RUF012

    def __init__(
        self,
        num_crops: int = 16,
        image_mean: Sequence[float] = OPENAI_CLIP_MEAN,
        image_std: Sequence[float] = OPENAI_CLIP_STD,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if num_crops < 1:
            raise ValueError(f"num_crops must be at least 1, not {num_crops}.")
        self.num_crops, self.image_mean, self.image_std = num_crops, list(image_mean), list(image_std)

    def preprocess(self, images: Any, return_tensors: str | None = "pt") -> BatchFeature:
        """`pixel_values` holds each image's overview, its tiles row by row, and zeros up to `num_crops`."""
        pictures, sizes = _listed(images), []
        # Numpy's zeros cost nothing until they are written, and come in huge pages.
        pixel_values = torch.from_numpy(np.zeros((len(pictures), 1 + self.num_crops, 3, TILE, TILE), np.float32))
        for picture, tiles in zip(pictures, pixel_values):
            pixels = self._fit(_picture(picture))
            self._cut(pixels, tiles)
            sizes.append(pixels.shape[1:])
        return BatchFeature({"pixel_values": pixel_values, "image_sizes": torch.tensor(sizes)}, return_tensors)

    def _fit(self, image: Image.Image) -> Tensor:
        """[3, height, width]: the long side scaled to as many tiles as `num_crops` allows, the short one padded."""
        if image.width < image.height:
            return self._fit(image.transpose(Image.Transpose.TRANSPOSE)).mT
        aspect = image.width / image.height
        width = TILE * max(n for n in range(1, self.num_crops + 1) if n * math.ceil(n / aspect) <= self.num_crops)
        height = max(1, int(width / aspect))
        margin = -height % TILE
        pixels, top = np.empty((3, height + margin, width), np.float32), margin // 2
        pixels[:, :top] = pixels[:, top + height :] = WHITE

        def scale(channel: Image.Image, plane: np.ndarray) -> None:
            plane[top : top + height] = np.asarray(channel.resize((width, height), Image.Resampling.BILINEAR))

        # Only Pillow rounds as the original did, and it uses one core.
        with ThreadPoolExecutor(min(3, torch.get_num_threads())) as pool:
            list(pool.map(scale, image.split(), pixels))
        return torch.from_numpy(pixels)

    def _cut(self, pixels: Tensor, tiles: Tensor) -> None:
        mean, deviation = torch.tensor([self.image_mean, self.image_std], dtype=torch.float32)[..., None, None]
        overview = torch.nn.functional.interpolate(pixels[None], (TILE, TILE), mode="bicubic")
        grid = pixels.unfold(1, TILE, TILE).unfold(2, TILE, TILE).permute(1, 2, 0, 3, 4)
        for source, out in ((overview, tiles[:1]), (grid, tiles[1 : 1 + len(grid) * grid.shape[1]].view_as(grid))):
            torch.addcmul(-mean / deviation, source, 1 / (WHITE * deviation), out=out)


class Phi3VProcessor(ProcessorMixin):
    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None) -> None:
        if chat_template is None and isinstance(tokenizer.chat_template, str):
            chat_template = FLATTEN_PARTS + tokenizer.chat_template
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(
        self, text: str | Sequence[str], images: Any = None, return_tensors: str | None = "pt", **options: Any
    ) -> BatchFeature:
        """`<|image_k|>` shows a prompt's k-th image. Several prompts take a list of images each.

        `options` are the tokenizer's. With images they may pad, but not truncate.
        """
        if options.pop("videos", None) or options.pop("audio", None):
            raise ValueError("Phi-3-vision takes text and images, but no video or audio.")
        prompts, given = _listed(text), _listed(images)
        is_nested = all(isinstance(item, list | tuple) for item in given)
        albums = (given or [[]] * len(prompts)) if is_nested else [given]
        if len(albums) != len(prompts):
            raise ValueError(f"Give one list of images for each of the {len(prompts)} prompts.")
        for prompt, album in zip(prompts, albums):
            _check_tags(prompt, len(album))
        if not any(albums):
            return BatchFeature(self.tokenizer(prompts, return_tensors=return_tensors, **options))
        if options.pop("truncation", None):
            raise ValueError("A prompt with images cannot be truncated.")

        pixels = self.image_processor([image for album in albums for image in album])
        runs = ([-number] * _token_count(*size) for number, size in enumerate(pixels["image_sizes"].tolist(), 1))
        special = options.pop("add_special_tokens", True)
        rows = [self._encode(prompt, [next(runs) for _ in album], special) for prompt, album in zip(prompts, albums)]
        tokens = self.tokenizer.pad({"input_ids": rows}, **{"padding": False, "verbose": False} | options)
        return BatchFeature({**tokens, **pixels}, return_tensors)

    def _encode(self, prompt: str, runs: list[list[int]], special: bool) -> list[int]:
        """As in training, each piece of text is tokenized alone, and so starts with a BOS of its own."""
        ids: list[int] = []
        for index, piece in enumerate(TAG.split(prompt)):
            ids += runs[int(piece) - 1] if index % 2 else self.tokenizer.encode(piece, add_special_tokens=special)
        return ids


def _token_count(height: int, width: int) -> int:
    """The grid of tiles, a separator, and the overview. Each row of either ends in a separator too."""
    rows, columns = height // TILE * TOKENS_PER_SIDE, width // TILE * TOKENS_PER_SIDE
    return rows * (columns + 1) + 1 + TOKENS_PER_SIDE * (TOKENS_PER_SIDE + 1)


def _check_tags(prompt: str, images: int) -> None:
    shown, given = set(map(int, TAG.findall(prompt))), set(range(1, images + 1))
    if shown - given:
        raise ValueError(
            f"The prompt has <|image_{max(shown - given)}|>, but {images} image{'s' * (images != 1)} came with it. "
            "Tags count from 1."
        )
    if given - shown:
        raise ValueError(f"The prompt does not show image {min(given - shown)}. Add <|image_{min(given - shown)}|>.")


def _listed(items: Any) -> list:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _picture(image: Any) -> Image.Image:
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise TypeError(f"Expected a PIL image, not {type(image).__name__}. lowbit.images.load reads a file or URL.")
    return as_seen(image)
