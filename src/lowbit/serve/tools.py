"""Tool calls as models write them: JSON with a name and arguments, in `<tool_call>` tags or as the whole answer."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any
from uuid import uuid4

from lowbit.serve.text import settled

OPEN, CLOSE = "<tool_call>", "</tool_call>"
BETWEEN = re.compile(rf"(?:[\s,;]|{OPEN}|{CLOSE})*")


def describe(functions: list[dict[str, Any]]) -> str:
    """For a chat template that has no words of its own for tools."""
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = write_call({"name": "the function's name", "arguments": {"parameter": "value"}})
    return f"You can call these functions:\n{listing}\nTo call one, answer in this form:\n{example}"


def write_call(call: dict[str, Any]) -> str:
    return OPEN + json.dumps(call, ensure_ascii=False) + CLOSE


class CallReader:
    """Passes text on until a call seems to start. What then turns out to be no call is given back as text."""

    def __init__(self, names: Collection[str], is_parallel: bool) -> None:
        self._names, self._most = names, None if is_parallel else 1
        self._held, self._has_spoken = "", False

    def feed(self, text: str) -> str:
        held = self._held + text
        if not self._has_spoken and held.lstrip()[:1] in "{[":  # also while there is only white space
            cut = 0
        else:
            cut = len(held[: held.index(OPEN) if OPEN in held else settled(held, [OPEN])].rstrip())
        self._held, self._has_spoken = held[cut:], self._has_spoken or cut > 0
        return held[:cut]

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        try:
            calls = [self._as_call(value) for value in _values(self._held)]
        except (ValueError, RecursionError):
            calls = []
        return "" if calls else self._held, calls[: self._most]

    def _as_call(self, value: Any) -> dict[str, Any]:
        match value:
            case {"name": str(name), **rest} if name in self._names:
                arguments = rest.get("arguments", rest.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if isinstance(arguments, dict):
                    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
                    # Mistral's templates insist on nine letters and digits.
                    return {"id": uuid4().hex[:9], "type": "function", "function": {"name": name, "arguments": text}}
        raise ValueError("this is no call of a known tool")


def _values(text: str) -> Iterator[Any]:
    place = 0
    while (gap := BETWEEN.match(text, place)) and gap.end() < len(text):
        value, place = json.JSONDecoder().raw_decode(text, gap.end())
        yield from value if isinstance(value, list) else [value]
