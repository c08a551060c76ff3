"""Phi-3-vision: Phi-3, whose prompt may hold the features that CLIP finds in the tiles of some images."""

import functools
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import Cache, CLIPVisionConfig, CLIPVisionModel, Phi3Config, Phi3ForCausalLM

# Checkpoints do not describe their tower, which is CLIP ViT-L/14. Its 24th layer is never used, and is not loaded.
TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 23,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}
LAYOUT = {
    "hd_transform_order": "sub_glb",
    "projection_cls": "mlp",
    "use_hd_transform": True,
    "with_learnable_separator": True,
}


@strict
class Phi3VConfig(Phi3Config):
    model_type = "phi3_v"

    embd_layer: dict | None = None
    tower: dict | None = None  # changes to `TOWER`

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("_attn_implementation", None)  # checkpoints ask for a flash attention that few have installed
        super().__post_init__(**kwargs)
        if self.rope_parameters["rope_type"] == "longrope":  # checkpoints leave these out, and transformers objects
            trained = self.rope_parameters.setdefault(
                "original_max_position_embeddings", self.original_max_position_embeddings
            )
            self.rope_parameters.setdefault("factor", self.max_position_embeddings / trained)


class Phi3VImageEmbedding(nn.Module):
    def __init__(self, config: Phi3VConfig) -> None:
        super().__init__()
        for name, value in (config.embd_layer or {}).items():
            if LAYOUT.get(name, value) != value:
                raise ValueError(f"Phi-3-vision is implemented for {name}={LAYOUT[name]!r}, not {value!r}.")
        self.img_processor = CLIPVisionModel(CLIPVisionConfig(**TOWER | (config.tower or {})))
        merged = 4 * self.img_processor.config.hidden_size
        self.glb_GN = nn.Parameter(torch.zeros(1, 1, merged))  # comes before the overview
        self.sub_GN = nn.Parameter(torch.zeros(1, 1, 1, merged))  # ends each row of features
        self.img_projection = nn.Sequential(
            nn.Linear(merged, config.hidden_size), nn.GELU(), nn.Linear(config.hidden_size, config.hidden_size)
        )

    def forward(self, pixel_values: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        """[images, 1 + tiles, 3, side, side], with blank tiles at the end, to each image's [tokens, width]."""
        grids = (image_sizes // self.img_processor.config.image_size).tolist()
        counts = [1 + rows * columns for rows, columns in grids]
        if pixel_values.ndim != 5 or len(pixel_values) != len(counts) or max(counts) > pixel_values.shape[1]:
            raise ValueError(f"pixel_values of shape {list(pixel_values.shape)} do not fit these image_sizes.")
        tiles = torch.cat([image[:count] for image, count in zip(pixel_values, counts)]).to(self.glb_GN)
        features = self.img_processor(tiles).last_hidden_state[:, 1:]
        images = [
            torch.cat([self._stitch(found[1:], *grid), self.glb_GN[0], self._stitch(found[:1], 1, 1)])
            for found, grid in zip(features.split(counts), grids)
        ]
        return self.img_projection(torch.cat(images)).split([len(image) for image in images])

    def _stitch(self, tiles: Tensor, rows: int, columns: int) -> Tensor:
        """Merge each 2 x 2 patches of [tiles, patches, width], and list them row by row across all the tiles."""
        side = int(tiles.shape[1] ** 0.5) // 2
        grid = tiles.reshape(rows, columns, side, 2, side, 2, -1).permute(0, 2, 1, 4, 3, 5, 6)
        grid = grid.reshape(rows * side, columns * side, -1)
        return torch.cat([grid, self.sub_GN[0].expand(len(grid), 1, -1)], dim=1).flatten(0, 1)


class Phi3VForCausalLM(Phi3ForCausalLM):
    """In `input_ids`, a run of -k stands for the k-th image."""

    config: Phi3VConfig
    config_class = Phi3VConfig
    input_modalities = ("image", "text")
    _no_split_modules = ["Phi3DecoderLayer", "Phi3VImageEmbedding"]  # noqa: RUF012
    _keys_to_ignore_on_load_unexpected = [r"img_processor\..*layers\.23\."]  # noqa: RUF012

    def __init__(self, config: Phi3VConfig) -> None:
        super().__init__(config)
        self.model.vision_embed_tokens = Phi3VImageEmbedding(config)  # where checkpoints have it; only we call it
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        return self.model.vision_embed_tokens(pixel_values, image_sizes)

    def embed(self, input_ids: Tensor, pixel_values: Tensor, image_sizes: Tensor | None) -> Tensor:
        """The decoder's input, with the images' features in place."""
        if image_sizes is None:
            raise ValueError("pixel_values need their image_sizes. Pass everything that the processor returns.")
        embeddings = self.get_input_embeddings()(input_ids.clamp(min=0))
        ids = input_ids.cpu()  # so that nothing below waits for the device
        if -int(ids.min()) > len(pixel_values):
            raise ValueError(f"The prompt shows image {-int(ids.min())}, but only {len(pixel_values)} came with it.")
        places = [(ids == -1 - index).nonzero().to(embeddings.device) for index in range(len(pixel_values))]
        for place, features in zip(places, self.get_image_features(pixel_values, image_sizes)):
            repeats, rest = divmod(len(place), len(features))
            if rest or not repeats:
                raise ValueError(f"An image takes {len(features)} tokens, but the prompt has {len(place)} for it.")
            embeddings = embeddings.index_put(place.unbind(1), features.to(embeddings).repeat(repeats, 1))
        return embeddings

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        if pixel_values is not None:
            if input_ids is None or inputs_embeds is not None:
                raise ValueError("pixel_values go with input_ids, which say where the images stand.")
            inputs_embeds, input_ids = self.embed(input_ids, pixel_values, image_sizes), None
        kwargs |= {"labels": labels, "use_cache": use_cache, "logits_to_keep": logits_to_keep}
        return super().forward(input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds, **kwargs)

    @torch.no_grad()
    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Images are embedded once, here. Logits processors, streamers and the result see id 0 in their place."""
        pixel_values, image_sizes = kwargs.pop("pixel_values", None), kwargs.pop("image_sizes", None)
        if pixel_values is not None:
            ids, inputs = kwargs.pop("input_ids", inputs), None
            kwargs |= {"input_ids": ids.clamp(min=0), "inputs_embeds": self.embed(ids, pixel_values, image_sizes)}
            kwargs.setdefault("attention_mask", torch.ones_like(ids))
        return super().generate(inputs, *args, **kwargs)

    @functools.wraps(Phi3ForCausalLM.prepare_inputs_for_generation)  # transformers inspects its signature
    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        inputs, prompt = super().prepare_inputs_for_generation(input_ids, **kwargs), kwargs.get("inputs_embeds")
        has_cache = any(isinstance(value, Cache) for value in inputs.values())
        if has_cache or prompt is None or input_ids.shape[1] <= prompt.shape[1]:
            return inputs
        # Where LongRoPE switches, Phi-3 drops its cache and reads all its ids again. Those have lost their images.
        inputs = super().prepare_inputs_for_generation(input_ids, **kwargs | {"next_sequence_length": None})
        answer = self.get_input_embeddings()(input_ids[:, prompt.shape[1] :])
        return inputs | {"input_ids": None, "inputs_embeds": torch.cat([prompt, answer], dim=1)}
