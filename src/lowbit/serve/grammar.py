"""Hold an answer to a JSON schema or a tool's parameters, through llguidance."""

import json
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from lowbit.serve.protocol import Function, Refusal

# Given free white space, a small model can write nothing else until it runs out of tokens.
LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Grammar:
    """The state of one answer."""

    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocabulary)

    def allowed(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._vocabulary] > 0)

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise Refusal(f"The schema could not be followed: {_cause(self._matcher)}")


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, ends: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._ends = tokenizer, vocabulary, sorted(ends)

    @cached_property
    def _spelling(self) -> LLTokenizer | str:
        """Each token's bytes, or why they cannot be known. It takes up to a second."""
        try:
            return from_tokenizer(self._tokenizer, max(self._vocabulary, len(self._tokenizer)), self._ends or None)
        except ValueError as error:
            return str(error)

    def token_bytes(self, token: int) -> bytes:
        if isinstance(self._spelling, str) or self._spelling.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._spelling.decode_bytes([token])

    def compile(self, schema: dict[str, Any] | None, functions: list[Function]) -> Grammar:
        """An answer that fits the schema, or else is a call of one of the functions."""
        if isinstance(self._spelling, str):
            raise Refusal(f"This model's tokenizer cannot be held to a schema: {self._spelling}")
        forms = [] if schema is None else [_rule(schema)]
        for function in functions:
            start = f'{{"name": {json.dumps(function.name)}, "arguments": '
            forms.append(
                f'{json.dumps(start)} {_rule({"type": "object"} | (function.parameters or NO_PARAMETERS))} "}}"'
            )
        matcher = LLMatcher(self._spelling, LLMatcher.grammar_from_lark("start: " + " | ".join(forms)), log_level=0)
        if matcher.is_error():
            raise Refusal(f"The schema cannot be used: {_cause(matcher)}", "tools" if functions else "response_format")
        return Grammar(matcher, self._vocabulary)


def _rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | LAYOUT)}"


def _cause(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]
