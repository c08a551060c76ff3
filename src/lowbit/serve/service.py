"""Turn requests into choices for the worker, and hand back what it writes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any

from lowbit.engine.batcher import Batcher
from lowbit.engine.sampling import Chooser, Sampling
from lowbit.hf.families import Unsupported
from lowbit.hf.limits import context_length
from lowbit.hf.serving import embed_prompt, embedded_length, predictor_for
from lowbit.serve.capacity import batcher_for
from lowbit.serve.choice import Choice, Delta
from lowbit.serve.grammar import Grammar, Grammars
from lowbit.serve.metrics import Metrics
from lowbit.serve.prompts import Prompt, Prompter
from lowbit.serve.protocol import Chat, Completion, Refusal
from lowbit.serve.replies import Reply
from lowbit.serve.settings import Settings
from lowbit.serve.text import Text
from lowbit.serve.tools import CallReader
from lowbit.serve.worker import Worker, log

UNSTATED_CONTEXT = 32_768
IMAGE_PLACES = 4  # in the queue: an image's tiles wait there as tens of megabytes


@dataclass(frozen=True)
class Call:
    """A request that has been accepted."""

    reply: Reply
    choices: list[Choice]

    async def deltas(self) -> AsyncIterator[Delta]:
        left = len(self.choices)
        while left:
            news = await self.choices[0].news.get()
            if isinstance(news, Exception):
                raise refusal_for(news)
            left -= news.finish_reason is not None
            yield news

    async def whole(self) -> dict[str, Any]:
        totals = [Delta(choice.index) for choice in self.choices]
        async for delta in self.deltas():
            totals[delta.index] += delta
        return self.reply.whole(totals)


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    log.error("A request failed.", exc_info=error)
    return Refusal(f"The server failed on this request ({type(error).__name__}). Its log says more.", status=500)


class Service:
    """One model, for the requests of one event loop."""

    shortens_answers = False  # whether a `max_tokens` that overruns the context is cut to fit, rather than refused

    def __init__(self, model: Any, processor: Any, name: str, settings: Settings) -> None:
        """`processor` is the model's tokenizer, or its processor if it takes images."""
        self.model, self.name, self.settings = model, name, settings
        self.context = context_length(model.config.get_text_config()) or UNSTATED_CONTEXT
        self.batcher: Batcher | None = None
        try:
            predictor = predictor_for(model)
        except Unsupported as reason:
            log.warning("Requests will run one at a time through model.generate, with no fast path: %s.", reason)
        else:
            self.batcher = batcher_for(predictor, self.context, settings)
            self.context = min(self.context, predictor.positions)
            if (capacity := self.batcher.scheduler.capacity) < self.context:
                log.warning(
                    "The context is %d tokens, not %d, as the cache holds no more. See --cache-gb.",
                    capacity,
                    self.context,
                )
                self.context = capacity
        self._vocabulary = model.get_output_embeddings().weight.shape[0]
        self._prompter = Prompter(processor, self.context, self._vocabulary, settings)
        tokenizer, config = self._prompter.tokenizer, model.generation_config
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        self._ends = {end for end in (*ends, tokenizer.eos_token_id) if end is not None and end < self._vocabulary}
        self._decode = partial(getattr(tokenizer, "backend_tokenizer", tokenizer).decode, skip_special_tokens=True)
        self._grammars = Grammars(tokenizer, self._vocabulary, self._ends)
        names = ["repetition_penalty", *(["temperature", "top_k", "top_p", "min_p"] if config.do_sample else [])]
        own = {name: value for name in names if (value := getattr(config, name)) is not None}
        self._defaults = replace(Sampling(temperature=1.0), **own)
        self._device, self._taken, self.can_chat = model.device, 0, bool(processor.chat_template)
        self.worker = Worker(model, self.batcher)
        self.metrics = Metrics(self.worker, self.batcher)

    def close(self) -> None:
        self.worker.close()

    def check_health(self) -> None:
        if not self.worker.is_alive:
            raise Refusal("The model's thread has stopped.", status=503)

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name):
            raise Refusal(f"This server has only the model {self.name}.", "model", 404, "model_not_found")

    def check_room(self, places: int = 1) -> None:
        limit = self.settings.max_running + self.settings.max_queue
        if places > limit:
            raise Refusal(f"The request needs {places} places, but the server has {limit}. Ask for less at once.", "n")
        if self._taken + places > limit:
            raise Refusal(f"The server's {limit} places are taken. Try again shortly.", status=429, code="queue_full")

    @asynccontextmanager
    async def call(self, request: Chat | Completion) -> AsyncIterator[Call]:
        """Any refusal that can be foreseen comes on entry. Leaving stops whatever work remains."""
        self.check_health()
        self.check_name(request.model)
        if isinstance(request, Chat):
            places = request.n + IMAGE_PLACES * len(request.image_urls)
        else:
            places = request.n * len(request.prompt)
        self.check_room(places)
        self._taken, choices, start = self._taken + places, [], time.monotonic()
        try:
            try:
                choices = await asyncio.to_thread(self._prepare, request, asyncio.get_running_loop(), asyncio.Queue())
            except Exception as error:
                raise refusal_for(error) from None
            self.worker.submit(choices)
            yield Call(Reply(request, self.name, choices, self._grammars.token_bytes), choices)
        finally:
            self._taken -= places
            self.worker.cancel(choices)
            self.metrics.count(choices[:: request.n], start)

    def _prepare(
        self, request: Chat | Completion, loop: asyncio.AbstractEventLoop, news: asyncio.Queue
    ) -> list[Choice]:
        chat = request if isinstance(request, Chat) else None
        sampling, grammar = self._sampling(request), self._grammar(request)
        names = [function.name for function in chat.callable] if chat else []
        choices: list[Choice] = []
        for prompt in self._prompts(request):
            limit = self._limit(len(prompt.ids), request.max_tokens)
            embed = cache(partial(embed_prompt, self.model, prompt.inputs))
            for number in range(request.n):
                seed = None if request.seed is None else f"{request.seed} {number}"
                constraint = grammar and grammar.copy()
                choice = Choice(
                    tokens=list(prompt.ids),
                    limit=limit,
                    salt=prompt.salt,
                    chooser=Chooser(sampling, prompt.ids, self._vocabulary, self._device, seed, constraint),
                    embedded=embedded_length(self.model.config, prompt.ids) if prompt.inputs else 0,
                    embed=embed,
                    index=len(choices),
                    prompt=prompt,
                    ends=() if request.ignore_eos and not grammar else self._ends,
                    text=Text(self._decode, [] if chat else prompt.ids[-4:], request.stop),
                    calls=CallReader(names, chat.parallel_tool_calls) if chat and names else None,
                    loop=loop,
                    news=news,
                )
                choices.append(choice)
        return choices

    def _prompts(self, request: Chat | Completion) -> list[Prompt]:
        if isinstance(request, Chat):
            return [self._prompter.chat(request)]
        return list(map(self._prompter.completion, request.prompt))

    def _limit(self, length: int, most: int | None) -> int:
        if length == 0:
            raise Refusal("The prompt is empty. Give at least one token.", "prompt")
        if length >= self.context or (most and length + most > self.context and not self.shortens_answers):
            wanted = f" and asks for {most} more" if length < self.context else ""
            message = f"The prompt has {length} tokens{wanted}, but the model's context is {self.context}."
            raise Refusal(f"{message} Leave room for the answer.", code="context_length_exceeded")
        return min(length + (most or self.context), self.context)

    def _sampling(self, request: Chat | Completion) -> Sampling:
        given = request.model_dump(include={field.name for field in fields(Sampling)}, exclude_none=True)
        if isinstance(request, Chat):
            given["logprobs"] = request.top_logprobs if request.logprobs else None
        if any(not 0 <= token < self._vocabulary for token in request.logit_bias or ()):
            raise Refusal(f"logit_bias takes token ids from 0 to {self._vocabulary - 1}.", "logit_bias")
        if given.get("logprobs") is not None:
            self._grammars.token_bytes(0)  # the first call is slow, and is better made here than in the event loop
        return replace(self._defaults, **given)

    def _grammar(self, request: Chat | Completion) -> Grammar | None:
        schema, functions = request.response_format.shape, request.callable if isinstance(request, Chat) else []
        if isinstance(request, Chat) and request.must_call:
            return self._grammars.compile(None, functions)
        return None if schema is None else self._grammars.compile(schema, functions)
