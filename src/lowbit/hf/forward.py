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
from lowbit.hf.view import check_ids

# With this keyword, our loop passes the engine that it has checked, and wants only the last state.
PREFILL = "lowbit_prefill"
CACHE_NAME = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "past_key_values", "use_cache"),
    *("return_dict", "num_items_in_batch", "logits_to_keep", PREFILL),
}


def forward(stack: Any, engine: Engine, arguments: dict[str, Any]) -> Any:
    """Raises `Unsupported`, before changing anything, for a call that needs the stock modules."""
    _check(stack, arguments)
    embeddings = _embeddings(stack, engine, arguments.get("input_ids"), arguments.get("inputs_embeds"))
    (rows, length, width), last_only = embeddings.shape, PREFILL in arguments
    feed = Feed(stack, engine, arguments, (rows, length), embeddings.dtype)
    if feed.started is None:
        hidden = engine.hidden_states(feed.spans, feed.flat(embeddings), last_only)
        hidden = hidden.view(rows, -1, width).to(embeddings.dtype)
    else:
        kept = feed.started[:, -1:] if last_only else feed.started
        hidden = embeddings.new_zeros((*kept.shape, width))
        if feed.spans:
            hidden[kept] = engine.hidden_states(feed.spans, feed.flat(embeddings), last_only).to(hidden.dtype)
    output = feed.family.output(last_hidden_state=hidden, **{CACHE_NAME: feed.finish()})
    return_dict = stack.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    return output if return_dict else output.to_tuple()


def last_logits(stack: Any, engine: Engine, arguments: dict[str, Any]) -> tuple[Tensor, Any]:
    """The logits after each row and the cache, from the step that holds the table and the head. Raises as `forward`."""
    _check(stack, arguments)
    ids, table = arguments.get("input_ids"), engine.decoder.embedding
    if ids is None or ids.ndim != 2 or table is None or arguments.get("inputs_embeds") is not None:
        raise Unsupported("the step cannot look up the input")
    if not engine.suits_logits(ids.numel()):
        raise Unsupported("the head would shorten the prompt's steps")
    check_prompt(stack.config, ids.shape)
    check_ids(ids, table.parts[0])
    feed = Feed(stack, engine, arguments, ids.shape, stack.dtype)
    if len(feed.spans) < len(ids):
        raise Unsupported("a row has no token")
    return engine.logits(feed.spans, feed.flat(ids).to(engine.backend.device, torch.int64)), feed.finish()


def _check(stack: Any, arguments: dict[str, Any]) -> None:
    wanted = {name: getattr(stack.config, name, False) for name in OUTPUTS}
    for name, value in (wanted | {name: value for name, value in arguments.items() if value is not None}).items():
        if name not in UNDERSTOOD and (value is not False or name == "is_causal"):
            raise Unsupported(f"the call asked for {name}")


class Feed:
    """A call's new tokens, as spans of the sequences behind its cache."""

    def __init__(
        self, stack: Any, engine: Engine, arguments: dict[str, Any], shape: tuple[int, int], dtype: torch.dtype
    ) -> None:
        config, (rows, length), family = stack.config, shape, family_of(stack)
        assert family is not None
        cache = next(
            (arguments[name] for name in ("cache", "past_key_values") if arguments.get(name) is not None), None
        )
        use_cache = config.use_cache if arguments.get("use_cache") is None else arguments["use_cache"]
        has_cache = use_cache or cache is not None
        cache = DynamicCache() if cache is None else cache
        paged.check_kind(cache)
        past, given = cache.get_seq_length(), arguments.get("attention_mask")
        mask, positions = _mask(given, rows, past, length), arguments.get("position_ids")
        if positions is None:
            counted = (
                (mask.cumsum(1) - 1).clamp_min(0)
                if family.counts_positions
                else torch.arange(past + length, device="cpu")[None]
            )
            positions = counted[:, past:]
        positions, self._next_positions = read_positions(
            config, engine.decoder, positions, (rows, length), not past, not has_cache and given is None
        )
        self.started: Tensor | None = None  # which new columns run, unless all do
        skipped, stored = [0] * rows, [[True]] * rows
        if given is not None and not mask.all():
            started = mask.cummax(1).values  # padding on the left attends to nothing, and is left out
            windows = [layer.attention.window for layer in engine.decoder.layers if layer.attention.window]
            if windows and mask.shape[1] > min(windows) and (started != mask).any():
                raise Unsupported("a sliding window spans padding")
            skipped, stored = (length - started[:, past:].sum(1)).tolist(), mask[:, past:].tolist()
            self.started = started[:, past:] if any(skipped) else None

        self.family, self._cache, self._mask = family, cache if has_cache else None, mask
        self._store = paged.attach(cache, engine.pool, mask[:, :past], dtype)
        self.spans = [
            Span(sequence, places[skip:], None if all(real[skip:]) else real[skip:])
            for sequence, places, real, skip in zip(self._store.sequences, positions.tolist(), stored, skipped)
            if skip < length
        ]

    def flat(self, inputs: Tensor) -> Tensor:
        """[rows, length, ...] to the spans' tokens."""
        return inputs.flatten(0, 1) if self.started is None else inputs[self.started]

    def finish(self) -> Any:
        """Once the spans have run. Gives the cache, if the call is to have one."""
        self._store.mask, self._store.next_positions = self._mask, self._next_positions
        return self._cache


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
