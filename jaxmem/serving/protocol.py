"""OpenAI's chat completions on the wire: requests, replies, chunks and errors."""

import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from jaxmem.data.records import Message
from jaxmem.sampling.sampler import Sampler

_Positive = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(max_length=1000)]
_ROLES = {"developer": "system", "function": "tool"}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    # The model may always choose to call no tool, and it does.
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
}
"""Parameters that are not supported, with the values at which they ask for nothing."""


class ApiError(Exception):
    """A request's failure, as the client is told it."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _ContentPart(msgspec.Struct):
    type: str
    text: str = ""


class _SentMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_ContentPart] | None = None
    name: Annotated[str, Meta(max_length=256)] | None = None

    def parsed(self) -> Message:
        parts = (
            self.content
            if isinstance(self.content, list)
            else [_ContentPart("text", self.content or "")]
        )
        for kind in {part.type for part in parts} - {"text", "refusal"}:
            raise ApiError(400, f"The model reads only text, not {kind}.", param="messages")
        text = "\n".join(part.text for part in parts)
        return Message(_ROLES.get(self.role, self.role), text, self.name or "")


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = False


class ChatRequest(msgspec.Struct):
    """The parameters that are acted on."""

    model: str
    messages: Annotated[list[_SentMessage], Meta(min_length=1)]
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=4)] | None = None
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    """OpenAI's newer name for `user`."""

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def sampler(self, usual: Sampler) -> Sampler:
        if self.temperature is not None:
            usual = replace(usual, temperature=self.temperature)
        return usual if self.top_p is None else replace(usual, top_p=max(self.top_p, 1e-6))


def parse_request(body: bytes) -> ChatRequest:
    try:
        request = msgspec.convert(fields := msgspec.json.decode(body), ChatRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The request is not valid: {error}") from None
    for name, neutral in _NEUTRAL.items():
        if fields.get(name) not in (None, *neutral):
            raise ApiError(400, f"{name} is not supported.", "unsupported_parameter", name)
    return request


@dataclass(frozen=True)
class Completion:
    """What all parts of one reply share."""

    model: str
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def _object(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        numbered = [{"index": 0, "logprobs": None} | choice for choice in choices]
        return vars(self) | {"object": kind, "choices": numbered}

    def whole(self, text: str, finish: str, usage: dict[str, int]) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"message": message, "finish_reason": finish}
        return self._object("chat.completion", [choice]) | {"usage": usage}

    def chunk(self, delta: dict[str, str], finish: str | None = None) -> dict[str, Any]:
        return self._object("chat.completion.chunk", [{"delta": delta, "finish_reason": finish}])

    def usage_chunk(self, usage: dict[str, int]) -> dict[str, Any]:
        return self._object("chat.completion.chunk", []) | {"usage": usage}


def token_usage(prompt: int, reply: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


def event(value: Any) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
