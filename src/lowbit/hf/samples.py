"""Show a model seeded, made-up inputs, from which its layers' input statistics are taken."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

SEQUENCES, LENGTH, HIGHEST_ID = 2, 128, 5000
SIDE, LARGEST_SIDE = 448, 1024  # pixels; the first is for towers that take any size
RECTANGLES = 400


def passes(model: Any) -> Iterator[Callable[[Any, torch.device], None]]:
    """Calls that each reach a part of the model."""
    if model.main_input_name != "pixel_values":
        yield _show_text
    if model.main_input_name == "pixel_values" or hasattr(model, "get_image_features"):
        yield _show_picture


def _call(function: Callable, **inputs: object) -> None:
    accepted = inspect.signature(function).parameters
    function(**{name: value for name, value in inputs.items() if name in accepted})


def _show_text(model: Any, device: torch.device) -> None:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", LENGTH)
    shape = (SEQUENCES, min(LENGTH, positions) if positions > 0 else LENGTH)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(min(HIGHEST_ID, config.vocab_size), shape, generator=generator, device="cpu")
    # The first position's activations are by far the largest, and they depend on its token.
    start = getattr(config, "bos_token_id", None)
    if isinstance(start, int) and 0 <= start < config.vocab_size:
        ids[0, 0] = start
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), ids.to(device))
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        spectrum = picture(max(frames, config.num_mel_bins))[:1, : config.num_mel_bins, :frames]
        inputs = {"input_features": spectrum.to(device, model.dtype), "decoder_input_ids": ids[:1].to(device)}
    is_dual_encoder = hasattr(model, "get_text_features") and not model.can_generate()
    _call(model.get_text_features if is_dual_encoder else model.forward, **inputs, use_cache=False)


def _show_picture(model: Any, device: torch.device) -> None:
    """Models take their pixels in a few layouts, and refuse a wrong one before any weight has seen it."""
    function = getattr(model, "get_image_features", model.forward)
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    tower = next((config for config in configs if hasattr(config, "patch_size")), None)
    side = getattr(tower, "image_size", None)
    side = side if isinstance(side, int) and side <= LARGEST_SIDE else SIDE
    pixels = picture(side).to(device, model.dtype)
    if tower and "image_grid_thw" in inspect.signature(function).parameters:
        size, frames = tower.patch_size, getattr(tower, "temporal_patch_size", 1)
        patches = pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)
        flat = patches[:, :, :, None].expand(-1, -1, -1, frames, -1, -1).flatten(2).flatten(0, 1)
        return _call(function, pixel_values=flat, image_grid_thw=torch.tensor([[1, *patches.shape[:2]]], device=device))
    layouts = [pixels[None], pixels[None, None], pixels.expand(1, 2, -1, -1, -1).contiguous()]
    for layout in layouts:  # an image; its one tile; an overview and a tile
        try:
            return _call(function, pixel_values=layout, image_sizes=torch.tensor([[side, side]], device=device))
        except (ValueError, RuntimeError, IndexError):
            if layout is layouts[-1]:
                raise


def picture(side: int) -> Tensor:
    """[3, side, side], mostly within -1 to 1: ever smaller rectangles on each other, under 1/f noise.

    It has a photograph's edges, flat areas and texture, and calibrated SmolVLM's tower as well as a photograph did.
    """
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        noise = torch.randn((4, side, side), generator=generator, dtype=torch.float32)
        frequencies = torch.fft.fftfreq(side, dtype=torch.float32)
        radius = frequencies[:, None].hypot(frequencies).clamp(min=1 / side)
        texture = torch.fft.ifft2(torch.fft.fft2(0.4 * noise[:3] + noise[3]) / radius).real
        pixels = torch.zeros_like(texture)
        for index, draws in enumerate(torch.rand((RECTANGLES, 8), generator=generator), 1):
            height, width = (draws[:2] * side / index**0.5).ceil().int().tolist()
            top, left = int(draws[2] * (side - height)), int(draws[3] * (side - width))
            colour = 0.8 * (draws[4:7] - 0.5) + 1.2 * (draws[7] - 0.5)
            pixels[:, top : top + height, left : left + width] = colour[:, None, None]
    return pixels + 0.15 * (texture - texture.mean()) / texture.std()
