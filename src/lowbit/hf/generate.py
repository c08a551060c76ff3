"""The greedy and sampling loop of `generate`, on the engine.

Transformers prepares the call and the prompt. From the first token on, its Python would cost more than a small
model's whole step, so this loop takes over.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from lowbit.backends.operations import LONG
from lowbit.engine import Engine, Span
from lowbit.engine.drafts import Drafter
from lowbit.hf import cache as paged
from lowbit.hf.families import Unsupported
from lowbit.hf.forward import CACHE_NAME
from lowbit.hf.limits import check_positions
from lowbit.hf.prompt import FOR_TEXT, run_prompt
from lowbit.hf.sampling import Sampler
from lowbit.hf.speculation import own_stack, predictor_of

# These matter only to the prompt, which transformers runs.
FOR_IMAGES = {"pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw", "mm_token_type_ids"}
FOR_IMAGES |= {"mm_encoder_outputs", "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"}


def check_call(
    model: Any, stack: Any, engine: Engine, new_tokens: int, config: GenerationConfig, arguments: dict[str, Any]
) -> None:
    """Raise if this call needs transformers' own loop. That still reaches the engine through `forward`, if it can."""
    if not engine.has_head:
        raise Unsupported("the head is outside the recorded step")
    for module in (model, model.base_model, stack):
        if module._forward_hooks or module._forward_pre_hooks:
            raise Unsupported("the model has a forward hook")
        if "forward" in vars(module):
            raise Unsupported("the model's forward has been replaced")
    switch = engine.decoder.switch
    if switch and 0 <= switch - 1 - int(arguments["position_ids"].max()) < new_tokens - 1:
        raise Unsupported(f"the sequence may grow past {switch} tokens, where LongRoPE reads it again")
    extra = [name for name, value in arguments.items() if name not in FOR_TEXT | FOR_IMAGES and value is not None]
    extra += [name for name in ("output_attentions", "output_hidden_states") if getattr(config, name)]
    if extra or not config.use_cache:
        raise Unsupported(f"the call asked for {extra[0] if extra else 'no cache'}")
    paged.check_kind(arguments.get(CACHE_NAME))
    mask = arguments.get("attention_mask")
    if mask is not None and (
        mask.ndim != 2 or (mask[:, :-1].bool() & ~mask[:, 1:].bool()).any() or not mask[:, -1].all()
    ):
        raise Unsupported("the prompts are not padded on the left only")


class Stopper:
    """Which rows have finished. The two usual criteria need no tensors."""

    def __init__(self, criteria: StoppingCriteriaList, rows: int) -> None:
        self.finished = [False] * rows
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.max_length = min((c.max_length for c in criteria if type(c) is MaxLengthCriteria), default=torch.inf)
        self._ends = {
            token for c in criteria if type(c) is EosTokenCriteria for token in c.eos_token_id.flatten().tolist()
        }
        self.others = StoppingCriteriaList(c for c in criteria if type(c) not in (MaxLengthCriteria, EosTokenCriteria))

    def all_finished(self, tokens: list[int], length: int, history: Tensor, scores: object) -> bool:
        stops = self.others(history, scores).tolist() if self.others else self.finished
        self.finished = [done or stop or token in self._ends for done, stop, token in zip(self.finished, stops, tokens)]
        return length >= self.max_length or all(self.finished)


def generate(
    model: Any,
    engine: Engine,
    drafter: Drafter | None,
    input_ids: Tensor,
    processors: Any,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    streamer: Any,
    arguments: dict[str, Any],
) -> Any:
    # These read settings from tensors, and so come before there is work on the device to wait for.
    sampler = Sampler(processors, config.do_sample, engine.backend, engine.decoder.vocabulary)
    stopper = Stopper(criteria, len(input_ids))
    pad = int(config._pad_token_tensor) if stopper.pads else 0
    logits, cache = run_prompt(model, engine, input_ids, config, arguments)
    decoding = Decoding(model, engine, cache, drafter, stopper.max_length - input_ids.shape[1] - 1)
    all_scores: tuple | None = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: tuple | None = () if config.return_dict_in_generate and config.output_logits else None
    tracks_history = sampler.needs_history or bool(stopper.others)
    history, length, chosen = input_ids, input_ids.shape[1], []

    def choose(logits: Tensor) -> Tensor:
        nonlocal all_scores, all_logits
        if all_logits is not None:
            all_logits += (logits.to(input_ids.device, copy=True),)
        if all_scores is None:
            tokens = sampler.pick(logits, length, history)
        else:
            all_scores += (sampler.scores(logits, length, history).to(input_ids.device),)
            tokens = sampler.choose(all_scores[-1])
        if stopper.pads and any(stopper.finished):
            tokens = tokens.masked_fill(tokens.new_tensor(stopper.finished, dtype=torch.bool), pad)
        return tokens

    # Where no caller's code sees the logits, they are read where the step left them.
    reads_in_place = not tracks_history and all_scores is None and len(input_ids) <= engine.max_rows
    try:
        tokens = choose(logits)
        while True:
            length += 1
            if tracks_history:
                history = torch.cat([history, tokens[:, None].to(history.device)], dim=1)
            read = engine.backend.start_reading(tokens)
            # An accelerator starts on the next token while this one is looked at.
            is_ahead = engine.backend.is_asynchronous and decoding.can_step_blind
            ahead = decoding.step(tokens) if is_ahead else None
            chosen.append(read())
            if streamer is not None:
                streamer.put(torch.tensor(chosen[-1], device="cpu"))
            if stopper.all_finished(chosen[-1], length, history, all_scores):
                break
            decoding.observe(chosen[-1][0])
            if ahead is None and reads_in_place:
                tokens = decoding.step(tokens, choose)
            else:
                tokens = choose(decoding.step(tokens) if ahead is None else ahead)
    finally:
        decoding.close(max(0, len(chosen) - 1))
    if streamer is not None:
        streamer.end()
    sequences = torch.cat([input_ids, torch.tensor(chosen, device=input_ids.device).T], dim=1)
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=all_scores, logits=all_logits, **{CACHE_NAME: cache})


def rehearse(model: Any) -> None:
    """Generate two tokens, so that kernels are compiled and loaded before a caller waits for them."""
    if own_stack(model) is None or model._forward_hooks or model._forward_pre_hooks:
        return
    own, lengths = model.generation_config, [1]
    if model.device.type != "cpu":  # a long prompt reaches the table and the head by other kernels
        lengths.append(max(1, min(512, model.config.get_text_config().max_position_embeddings - 2)))
    model.generation_config = GenerationConfig(max_new_tokens=2, min_new_tokens=2, eos_token_id=1, pad_token_id=1)
    try:
        for length in lengths:
            ids = torch.zeros((1, length), dtype=torch.int64, device=model.device)
            model.generate(ids, attention_mask=torch.ones_like(ids))
    finally:
        model.generation_config = own


class Decoding:
    """One token a row at a time, on the sequences behind a cache. A draft gives the logits of later steps early."""

    def __init__(
        self, model: Any, engine: Engine, cache: Any, drafter: Drafter | None = None, most_steps: float = torch.inf
    ) -> None:
        store = paged.paged_store(cache)
        if store is None:
            raise ValueError(
                "The attention mask and position_ids must have one column per token, cached ones included."
            )
        self._model, self._predictor, self._store = model, predictor_of(model, engine), store
        self.steps, self._columns = 0, store.mask.shape[1]
        self._positions = store.next_positions
        self._highest = max(self._positions) % LONG if engine.decoder.switch else max(self._positions)
        self._room = self._predictor.positions - self._highest
        self._most_steps = min(self._room, most_steps)
        self._drafter, self._token = drafter, 0
        self._early: list[Tensor] = []  # the logits after each drafted token that is still to come

    @property
    def can_step_blind(self) -> bool:
        """Whether the next step may start before its token has been read."""
        return self.steps < self._most_steps and not self._early and not (self._drafter and self._drafter.confidence)

    def observe(self, token: int) -> None:
        """The first row's token, once it has been read."""
        self._token = token
        if self._drafter and not self._drafter.append(token) and self._early:
            self._store.sequences[0].crop(self._store.sequences[0].length - len(self._early))
            self._early = []

    def step(self, tokens: Tensor, take: Any = Tensor.clone) -> Tensor:
        predictor, step = self._predictor, self.steps
        if step >= self._room:
            config = self._model.config.get_text_config()
            check_positions(config, predictor.engine.decoder, 0, self._highest + step, is_prompt=False)
        self.steps += 1
        if self._early:
            return take(self._early.pop(0))
        if self._drafter and (draft := self._drafter.propose(int(self._most_steps - self.steps))):
            first = self._positions[0] + step
            span = Span(self._store.sequences[0], list(range(first, first + 1 + len(draft))), drafted=len(draft))
            logits, *self._early = predictor.logits(
                [span], predictor.engine.backend.upload([self._token, *draft])
            ).split(1)
            return take(logits)
        spans = [Span(sequence, [start + step]) for sequence, start in zip(self._store.sequences, self._positions)]
        return predictor.logits(spans, tokens, take)

    def close(self, steps: int) -> None:
        """Leave the cache holding the tokens of the first `steps` steps."""
        if self.steps:
            self._store.mask = torch.nn.functional.pad(self._store.mask, (0, steps), value=True)
            self._store.crop(self._columns + steps)
