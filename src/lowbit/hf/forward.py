"""A decoder stack's `forward`, on the engine."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from lowbit.engine import Engine, Span
from lowbit.hf import cache as paged
from lowbit.hf.families import Unsupported, family_of
from lowbit.hf.limits import check_prompt
from lowbit.hf.positions import read_positions

PREFILL = (
    "lowbit_prefill"  # with this keyword, our loop passes the engine that it has checked, and wants only the last state
)
CACHE_NAME = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "past_key_values", "use_cache"),
    *("return_dict", "num_items_in_batch", "logits_to_keep", PREFILL),
}


def forward(stack: Any, engine: Engine, arguments: dict[str, Any]) -> Any:
    """Raises `Unsupported`, before changing anything, for a call that needs the stock modules."""
    config = stack.config
    wanted = {name: getattr(config, name, False) for name in OUTPUTS}
    for name, value in (wanted | {name: value for name, value in arguments.items() if value is not None}).items():
        if name not in UNDERSTOOD and (value is not False or name == "is_causal"):
            raise Unsupported(f"the call asked for {name}")
    embeddings = _embeddings(stack, engine, arguments.get("input_ids"), arguments.get("inputs_embeds"))
    rows, length = embeddings.shape[:2]

    cache = next((arguments[name] for name in ("cache", "past_key_values") if arguments.get(name) is not None), None)
    use_cache = config.use_cache if arguments.get("use_cache") is None else arguments["use_cache"]
    has_cache = use_cache or cache is not None
    cache = DynamicCache() if cache is None else cache
    paged.check_kind(cache)
    past = cache.get_seq_length()
    mask, family = _mask(arguments.get("attention_mask"), rows, past, length), family_of(stack)
    assert family is not None
    positions = arguments.get("position_ids")
    if positions is None:
        counted = (
            (mask.cumsum(1) - 1).clamp_min(0)
            if family.counts_positions
            else torch.arange(past + length, device="cpu")[None]
        )
        positions = counted[:, past:]
    may_be_packed = not has_cache and arguments.get("attention_mask") is None
    positions, next_positions = read_positions(
        config, engine.decoder, positions, (rows, length), not past, may_be_packed
    )
    started = mask.cummax(1).values  # padding on the left attends to nothing, and is left out
    windows = [layer.attention.window for layer in engine.decoder.layers if layer.attention.window]
    if windows and mask.shape[1] > min(windows) and (started != mask).any():
        raise Unsupported("a sliding window spans padding")

    store = paged.attach(cache, engine.pool, mask[:, :past], embeddings.dtype)
    last_only = PREFILL in arguments
    hidden = _run(engine, store, embeddings, positions, mask[:, past:], started[:, past:], last_only)
    store.mask, store.next_positions = mask, next_positions

    output = family.output(last_hidden_state=hidden, **{CACHE_NAME: cache if has_cache else None})
    return_dict = config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    return output if return_dict else output.to_tuple()


def _embeddings(stack: Any, engine: Engine, ids: Tensor | None, given: Tensor | None) -> Tensor:
    if (ids is None) == (given is None):
        raise ValueError("Pass either input_ids or inputs_embeds.")
    if ids is not None:
        if ids.ndim != 2:
            raise Unsupported("input_ids is not [batch, length]")
        check_prompt(stack.config, ids.shape)
        return stack.get_input_embeddings()(ids)
    assert given is not None
    if given.requires_grad and torch.is_grad_enabled():
        raise Unsupported("the input needs gradients")
    if given.ndim != 3 or given.shape[2] != engine.decoder.width or given.device != engine.backend.device:
        raise ValueError(
            f"inputs_embeds must be [batch, length, {engine.decoder.width}] on {engine.backend.device}, "
            f"not {list(given.shape)} on {given.device}."
        )
    check_prompt(stack.config, given.shape[:2])
    return given.detach().to(stack.dtype)


def _mask(given: Any, rows: int, past: int, length: int) -> Tensor:
    """Which columns hold a token. A caller may have built a square mask, or one for each type of layer."""
    columns = past + length
    if isinstance(given, dict):
        given = given.get("full_attention", given)
    if given is None:
        return torch.ones((rows, columns), dtype=torch.bool, device="cpu")
    if isinstance(given, Tensor) and given.shape == (rows, 1, length, columns):
        allowed = given[:, 0] == 0 if given.is_floating_point() else given[:, 0].bool()
        causal = allowed[:, -1:].expand_as(allowed).tril(past)
        is_blunt = not given.is_floating_point() or (allowed | (given[:, 0] < -1e4)).all()
        if is_blunt and ((allowed == causal) | ~causal.any(-1, keepdim=True)).all():
            given = allowed[:, -1]
    if not isinstance(given, Tensor) or given.shape != (rows, columns):
        raise Unsupported("the attention mask is more than causal attention with padding")
    return given.to("cpu", torch.bool, copy=True)


def _run(
    engine: Engine,
    store: paged.Store,
    embeddings: Tensor,
    positions: Tensor,
    real: Tensor,
    started: Tensor,
    last_only: bool,
) -> Tensor:
    rows, length, width = embeddings.shape
    skipped = (length - started.sum(1)).tolist()
    spans = [
        Span(sequence, places[skip:], None if all(stored[skip:]) else stored[skip:])
        for sequence, places, stored, skip in zip(store.sequences, positions.tolist(), real.tolist(), skipped)
        if skip < length
    ]
    if not any(skipped):
        hidden = engine.hidden_states(spans, embeddings.reshape(-1, width), last_only)
        return hidden.view(rows, -1, width).to(embeddings.dtype)
    kept = started[:, -1:] if last_only else started
    hidden = embeddings.new_zeros((*kept.shape, width))
    if spans:
        hidden[kept] = engine.hidden_states(spans, embeddings[started], last_only).to(hidden.dtype)
    return hidden
