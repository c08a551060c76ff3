"""Answer the lines of a file of prompts."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lowbit.serve.protocol import Chat, Completion, Refusal, read_json
from lowbit.serve.results import Line
from lowbit.serve.service import Service

Row = dict[str, Any]
KNOWN = {*Chat.model_fields, *Completion.model_fields}
NAMES = ("id", "custom_id")


@dataclass(frozen=True)
class Defaults:
    """What the command line says for every line. A line's own fields win."""

    fields: dict[str, Any]
    system: str | None = None
    is_raw: bool = False


async def answer_all(service: Service, lines: Iterable[Line], defaults: Defaults, write: Callable[[Row], None]) -> None:
    remaining, service.shortens_answers = iter(lines), True  # one limit has to serve prompts of all lengths

    async def work() -> None:
        for line in remaining:
            write(await _answer(service, line, defaults))

    await asyncio.gather(*(work() for _ in range(service.settings.max_running + 4)))  # a few are always ready to start


async def _answer(service: Service, line: Line, defaults: Defaults) -> Row:
    row = line.label
    try:
        given = read_json(line.data)
        given = {"prompt": given} if isinstance(given, str) else given
        if not isinstance(given, dict):
            raise Refusal("A line must be a JSON object or a string.")
        row |= {name: given.pop(name) for name in NAMES if name in given}
        is_wrapped = isinstance(given.get("body"), dict) and "url" in given  # as for OpenAI's Batch API
        if extra := {} if is_wrapped else {name: given.pop(name) for name in list(given) if name not in KNOWN}:
            row["extra"] = extra
        async with service.call(
            _request(service, given["body"] if is_wrapped else given, defaults, is_wrapped)
        ) as call:
            response = await call.whole()
    except Refusal as refusal:
        return row | refusal.body
    first = response["choices"][0]
    return row | {"text": first["message"]["content"] if "message" in first else first["text"], "response": response}


def _request(service: Service, given: dict[str, Any], defaults: Defaults, is_wrapped: bool) -> Chat | Completion:
    fields = defaults.fields | {name: value for name, value in given.items() if value is not None and name != "model"}
    if ("prompt" in fields) == ("messages" in fields):
        raise Refusal('A line needs either "prompt" or "messages".')
    if not service.model.generation_config.do_sample and not {"top_p", "top_k", "min_p"} & fields.keys():
        fields.setdefault("temperature", 0)  # as in `lowbit generate`
    if "prompt" in fields:
        if not isinstance(fields["prompt"], str) or not fields["prompt"].strip():
            raise Refusal('"prompt" must be a string with some text in it.', "prompt")
        if is_wrapped or defaults.is_raw or not service.can_chat:
            if defaults.system:
                raise Refusal("--system needs a chat template, and this prompt is continued without one.")
            return Completion.read(fields)
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    request = Chat.read(fields)
    if defaults.system and request.messages[0].role not in ("system", "developer"):
        return Chat.read(fields | {"messages": [{"role": "system", "content": defaults.system}, *fields["messages"]]})
    return request
