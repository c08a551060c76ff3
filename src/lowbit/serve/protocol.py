"""The requests of OpenAI's API, as far as they are served, and its form for errors."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

MOST_ITEMS = 10_000  # in a list of objects; checking millions would hold up every other request


class Refusal(ValueError):
    """A request that gets an error in place of an answer."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def read_json(data: bytes) -> Any:
    try:
        return from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"This is not JSON in UTF-8: {str(error).replace('line 1 column', 'column')}.") from error


class Part(BaseModel):
    """As in OpenAI's API, a null is the same as leaving the field out."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class TextPart(Part):
    type: Literal["text"]
    text: str


class ImageUrl(Part):
    url: str


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: ImageUrl


Parts = Annotated[list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], Field(max_length=MOST_ITEMS)]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _as_prompts(given: Any) -> Any:
    return [given] if isinstance(given, list) and given and isinstance(given[0], int) else _listed(given)


class Invocation(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str
    function: Invocation


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Parts, BeforeValidator(_as_parts)] = []
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=128)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.content and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class Function(Part):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class JsonSchema(Part):
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def shape(self) -> dict[str, Any] | None:
        return self.json_schema.body if self.json_schema else {"type": "object"} if self.type != "text" else None


class StreamOptions(Part):
    include_usage: bool = False


class TemplateOptions(Part, extra="forbid"):
    enable_thinking: bool | None = None


class Ask(Part, extra="forbid"):
    """What both endpoints take. Where a sampling setting is left out, the model's own holds."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_listed)] = Field(
        [], max_length=32
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=MOST_ITEMS)
    response_format: ResponseFormat = ResponseFormat()
    # Not OpenAI's, but usual among local servers:
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    # Labels for OpenAI's own books, which change no answer:
    user: str | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] = False

    @classmethod
    def read(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise Refusal("A request must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = max(error.errors(include_url=False, include_input=False), key=lambda fault: len(fault["loc"]))
            param = ".".join(map(str, fault["loc"]))[:200]
            cause = "This parameter is not supported" if fault["type"] == "extra_forbidden" else fault["msg"][:300]
            raise Refusal(f"{param or 'request'}: {cause.removeprefix('Value error, ')}.", param or None) from None


class Chat(Ask):
    messages: list[Message] = Field(min_length=1, max_length=MOST_ITEMS, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.must_call and not self.callable:
            raise ValueError("tool_choice asks for a tool that is not among the tools")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable(self) -> list[Function]:
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        if isinstance(choice, Tool):
            return [function for function in functions if function.name == choice.function.name]
        return [] if choice == "none" else functions

    @property
    def image_urls(self) -> list[str]:
        parts = (part for message in self.messages for part in message.content)
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]


class Completion(Ask):
    prompt: Annotated[list[str | Annotated[list[int], Field(fail_fast=True)]], BeforeValidator(_as_prompts)] = Field(
        min_length=1, fail_fast=True
    )
    max_tokens: int = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: Literal[False] = False
    best_of: Literal[1] = 1
