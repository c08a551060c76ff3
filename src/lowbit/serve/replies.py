"""Answers in OpenAI's form, whole or in chunks."""

import time
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from lowbit.serve.choice import Choice, Delta
from lowbit.serve.protocol import Chat, Completion

Json = dict[str, Any]
LOWEST = -9999.0  # stands for a logprob that JSON cannot hold


class Reply:
    def __init__(
        self, request: Chat | Completion, model: str, choices: list[Choice], token_bytes: Callable[[int], bytes]
    ) -> None:
        self._is_chat, self._n = isinstance(request, Chat), request.n
        self._choices, self._token_bytes = choices, token_bytes
        identity = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._offsets = [0] * len(choices)

    def whole(self, totals: list[Delta]) -> Json:
        choices = [self._choice(total, is_chunk=False) for total in totals]
        return self._wrap(choices, is_chunk=False) | {"usage": self._usage()}

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._wrap([{"index": choice.index, **role}]) for choice in self._choices if self._is_chat]

    def chunk(self, delta: Delta) -> Json:
        return self._wrap([self._choice(delta, is_chunk=True)])

    def usage_chunk(self) -> Json:
        return self._wrap([]) | {"usage": self._usage()}

    def _wrap(self, choices: list[Json], is_chunk: bool = True) -> Json:
        kind = "chat.completion" + ".chunk" * is_chunk if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        firsts, written = self._choices[:: self._n], sum(choice.written for choice in self._choices)
        prompt = sum(len(choice.prompt.ids) for choice in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(choice.reused or 0 for choice in firsts)},
        }

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._choices[delta.index].chooser.sampling.logprobs is not None:
            choice["logprobs"] = self._logprobs(delta)
        if not self._is_chat:
            return choice | {"text": delta.text}
        message: Json = {"content": delta.text or (None if delta.tool_calls else "")}
        if delta.tool_calls:
            numbered = [call | {"index": index} for index, call in enumerate(delta.tool_calls)]
            message["tool_calls"] = numbered if is_chunk else delta.tool_calls
        return choice | ({"delta": message} if is_chunk else {"message": {"role": "assistant", **message}})

    def _logprobs(self, delta: Delta) -> Json:
        entries: list[Json] = [
            self._entry(token, own) | {"top_logprobs": [self._entry(*other) for other in best]}
            for token, (own, best) in delta.logprobs
        ]
        if self._is_chat:
            return {"content": entries}
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # characters that start
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        spelt = self._token_bytes(token)
        return {"token": spelt.decode(errors="backslashreplace"), "bytes": list(spelt), "logprob": max(LOWEST, logprob)}
