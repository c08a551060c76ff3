"""From a request's messages or text to tokens and pixels."""

import base64
import re
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from PIL.Image import Image

from lowbit import images
from lowbit.serve import tools
from lowbit.serve.protocol import Chat, Message, Refusal, TextPart, read_json
from lowbit.serve.settings import Settings

JOINER = "\N{WORD JOINER}"  # it shows as nothing
QUICK_CHARACTERS = 400_000  # tokenized in a few tenths of a second
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    inputs: dict[str, Any] = field(default_factory=dict)  # the processor's tensors, if there are images
    salt: bytes = b""  # a digest of their pixels


class Prompter:
    def __init__(self, processor: Any, context: int, vocabulary: int, settings: Settings) -> None:
        """`processor` is a tokenizer, or a vision-language model's processor."""
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._processor, self._context, self._vocabulary, self._settings = processor, context, vocabulary, settings
        self._sees = processor is not self.tokenizer
        added = self.tokenizer.added_tokens_decoder.values()
        controls = [re.escape(token.content) for token in added if token.special and len(token.content) > 1]
        self._controls = re.compile("|".join(controls) or "(?!)")
        template = str(processor.chat_template)
        self._lists_tools, self._shows_calls = (bool(re.search(rf"\b{x}\b", template)) for x in ("tools", "tool_calls"))
        self.tokenizer("")  # its first call changes settings, which two threads may not do at once

    def completion(self, prompt: str | list[int]) -> Prompt:
        return Prompt(
            self._encode(prompt, self._lacks_start(prompt)) if isinstance(prompt, str) else self._checked(prompt)
        )

    def chat(self, request: Chat) -> Prompt:
        if not self._processor.chat_template:
            raise Refusal("This model has no chat template. Use /v1/completions, or an instruct model.", "messages")
        pictures = self._pictures(request.image_urls)
        text = self._render(request)
        if not pictures:  # as in transformers, a tokenizer's template is trusted to write its own BOS
            return Prompt(self._encode(text, self._sees and self._lacks_start(text)))
        self._check_length(text)
        options = {"add_special_tokens": self._lacks_start(text), "return_tensors": "pt"}
        try:
            inputs, digest = dict(self._processor(text=text, images=pictures, **options)), sha256()
        except ValueError as error:
            raise Refusal(f"The model's processor refused the images: {error}", "messages") from error
        for picture in pictures:
            digest.update(repr(picture.size).encode() + picture.tobytes())
        return Prompt(inputs["input_ids"][0].tolist(), inputs, digest.digest())

    def _lacks_start(self, text: str) -> bool:
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _encode(self, text: str, adds_specials: bool) -> list[int]:
        self._check_length(text)
        return self._checked(self.tokenizer(text, add_special_tokens=adds_specials, verbose=False).input_ids)

    def _check_length(self, text: str) -> None:
        """Tokenizing many megabytes takes many seconds, so a huge text is judged by ever longer starts of it."""
        size = QUICK_CHARACTERS
        while size < len(text):
            if (least := len(self.tokenizer(text[:size], verbose=False).input_ids)) > self._context + 64:
                message = f"The prompt has over {least - 64} tokens, but the model's context is {self._context}."
                raise Refusal(f"{message} Shorten it.", code="context_length_exceeded")
            size *= 2

    def _checked(self, ids: list[int]) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise Refusal(f"A prompt's token ids must be from 0 to {self._vocabulary - 1}.", "prompt")
        return ids

    def _pictures(self, urls: list[str]) -> list[Image]:
        if urls and not self._sees:
            raise Refusal("This model takes no images.", "messages")
        if len(urls) > self._settings.max_images:
            raise Refusal(f"The request has {len(urls)} images, but the limit is {self._settings.max_images}.")
        pictures, pixels = [], self._settings.max_pixels
        for number, url in enumerate(urls, 1):
            if not (start := DATA_URL.match(url)):
                raise Refusal(f"Image {number} must be a base64 data: URL. The server fetches nothing.", "messages")
            try:
                pictures.append(images.decode(base64.b64decode(url[start.end() :]), pixels))
            except ValueError as error:
                raise Refusal(f"Image {number}: {error}", "messages") from error
            pixels -= pictures[-1].width * pictures[-1].height
        return pictures

    def _render(self, request: Chat) -> str:
        messages, options = list(request.messages), request.chat_template_kwargs.model_dump(exclude_none=True)
        listed = [tool.model_dump(exclude_none=True) for tool in request.tools if request.tool_choice != "none"]
        if listed and self._lists_tools:
            options["tools"] = listed
        elif listed:
            own = messages.pop(0).content if messages[0].role in ("system", "developer") else []
            note = TextPart(type="text", text=tools.describe([tool["function"] for tool in listed]))
            messages.insert(0, Message(role="system", content=[*own, note]))
        conversation = self._defused(list(map(self._turn, messages)))
        try:
            return self._processor.apply_chat_template(
                conversation, add_generation_prompt=True, tokenize=False, **self._defused(options)
            )
        except Exception as error:  # a template is a program, and fails in any way on messages that it does not expect
            raise Refusal(f"The model's chat template refused the messages: {error}", "messages") from error

    def _turn(self, message: Message) -> dict[str, Any]:
        turn = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        turn["role"] = "system" if message.role == "developer" else message.role
        parts = [part.model_dump() if isinstance(part, TextPart) else {"type": "image"} for part in message.content]
        for call in message.tool_calls:
            try:  # templates encode the arguments themselves
                function = {
                    "name": call.function.name,
                    "arguments": read_json(call.function.arguments.encode() or b"{}"),
                }
            except Refusal as error:
                raise Refusal(f"The arguments of the tool call {call.id}: {error}", "messages") from error
            if self._shows_calls:
                turn.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
            else:
                parts.append({"type": "text", "text": tools.write_call(function)})
        if self._sees:
            return turn | {"content": parts or [{"type": "text", "text": ""}]}
        return turn | {"content": "\n".join(part["text"] for part in parts)}

    def _defused(self, value: Any) -> Any:
        """A client's `<|im_end|>` stays text, and does not end its turn."""
        if isinstance(value, str):
            return self._controls.sub(lambda found: found[0][0] + JOINER + found[0][1:], value)
        if isinstance(value, dict):
            return {self._defused(name): self._defused(item) for name, item in value.items()}
        return list(map(self._defused, value)) if isinstance(value, list) else value
