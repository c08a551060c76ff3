"""How long an input a model takes."""

from collections.abc import Sequence
from typing import Any

from lowbit.engine import Decoder

FIX = "Shorten the input, or use a model with a longer context."


def context_length(config: Any) -> int | None:
    stated = getattr(config, "max_position_embeddings", None)
    if not isinstance(stated, int) or stated <= 0:
        return None
    rotary = getattr(config, "rope_parameters", None) or {}
    original = rotary.get("original_max_position_embeddings") or stated
    return (
        max(stated, int(original * rotary["factor"]))
        if rotary.get("rope_type") in ("linear", "dynamic", "yarn") and rotary.get("factor")
        else stated
    )


def check_prompt(config: Any, shape: Sequence[int]) -> None:
    if 0 in shape:
        raise ValueError("The prompt is empty. Give at least one token.")
    limit = context_length(config)
    if limit is not None and shape[-1] > limit:
        raise ValueError(f"The prompt has {shape[-1]} tokens, but the model's context is {limit}. {FIX}")


def check_positions(config: Any, decoder: Decoder, lowest: int, highest: int, is_prompt: bool) -> None:
    """As in transformers, generation may run past a rotary model's context, but not past a table of positions."""
    limit = min(decoder.positions, (is_prompt and context_length(config)) or decoder.positions)
    if lowest < 0 or highest >= limit:
        position = lowest if lowest < 0 else highest
        raise IndexError(f"Position {position} is outside the model's context of {limit}. {FIX}")
