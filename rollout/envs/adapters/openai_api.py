"""The part of OpenAI's chat API that agents use, as plain data."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rollout.chat.messages import as_messages
from rollout.chat.tool_calls import ToolCall, call_id
from rollout.errors import EpisodeError


class ApiError(Exception):
    """Becomes a 400, which clients do not retry."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        self.body = {
            "error": {"type": "invalid_request_error", "code": code, "message": message, "param": None}
        }


class ChatRequest(Struct):
    """Sampling settings are left out: the run's own apply, since the trainer must know the distribution."""

    messages: list[dict[str, Any]]
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    response_format: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))


def parse_request(body: bytes) -> ChatRequest:
    try:
        request = msgspec.json.decode(body, type=ChatRequest)
        given = [{**message, "content": message.get("content") or ""} for message in request.messages]
        request.messages = as_messages(given, "messages")
        for message in request.messages:
            if not message.get("tool_calls"):
                message.pop("tool_calls", None)  # templates test for the key
            for call in message.get("tool_calls", ()):
                function = call["function"] = {key: call["function"][key] for key in ("name", "arguments")}
                with suppress(ValueError, TypeError):  # templates expect an object
                    function["arguments"] = json.loads(function["arguments"])
    except (msgspec.DecodeError, EpisodeError, KeyError, TypeError) as error:
        raise ApiError(f"The request is not valid: {error}") from None
    if not request.messages:
        raise ApiError("messages is empty.")
    if (request.n or 1) != 1:
        raise ApiError("n must be 1. Make a call for each sample.")
    if (
        request.tool_choice not in (None, "auto", "none")
        or (request.response_format or {}).get("type", "text") != "text"
    ):
        raise ApiError(
            "Forced tools and response formats would change the distribution that is trained. Drop them."
        )
    request.tools = request.tools or None
    return request


@dataclass(frozen=True)
class Answer:
    text: str
    calls: list[ToolCall]
    calls_so_far: int
    stopped: bool
    prompt_tokens: int
    completion_tokens: int

    def whole(self, request: ChatRequest) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message(), "finish_reason": self._finish_reason()}
        return _head(request, "chat.completion") | {"choices": [choice], "usage": self._usage()}

    def chunks(self, request: ChatRequest) -> Iterator[dict[str, Any]]:
        head, message = _head(request, "chat.completion.chunk"), self._message()
        deltas: list[dict[str, Any]] = [{"role": "assistant", "content": message["content"]}]
        deltas += [
            {"tool_calls": [call | {"index": n}]} for n, call in enumerate(message.get("tool_calls", ()))
        ]
        for delta in deltas:
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self._finish_reason()}]}
        if (request.stream_options or {}).get("include_usage"):
            yield head | {"choices": [], "usage": self._usage()}

    def _message(self) -> dict[str, Any]:
        if not self.calls:
            return {"role": "assistant", "content": self.text}
        calls = [
            {
                "id": call_id(n),
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for n, call in enumerate(self.calls, self.calls_so_far - len(self.calls))
        ]
        return {"role": "assistant", "content": self.text or None, "tool_calls": calls}

    def _finish_reason(self) -> str:
        return "tool_calls" if self.calls else "stop" if self.stopped else "length"

    def _usage(self) -> dict[str, int]:
        total = self.prompt_tokens + self.completion_tokens
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": total,
        }


def _head(request: ChatRequest, kind: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
    }
