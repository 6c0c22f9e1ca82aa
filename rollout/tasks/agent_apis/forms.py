"""A call to the model and its answer, in one form for all the APIs."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from rollout.chat.messages import Message

Json = dict[str, Any]
TokenLimit = Annotated[int, Meta(ge=1)]

MODEL = "policy"


class ApiError(Exception):
    """A refused call. Clients retry after the statuses 408, 409, 429 and 5xx, so it must have none of those."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


def constrained(field: str) -> ApiError:
    return ApiError(
        f"{field} is refused. Forced tools and response formats would change the distribution that is trained. "
        "Ask for them in the prompt."
    )


@dataclass(frozen=True, kw_only=True)
class Call:
    """Messages and tools are in the form of chat completions, which is the one that chat templates expect."""

    model: str
    messages: list[Message]
    tools: list[Json] | None
    may_call_tools: bool  # if not, the model still sees the tools, but its reply is returned as text
    max_tokens: int | None
    stream: bool
    stop: tuple[str, ...] = ()
    follows: str | None = None  # the id of an earlier answer, whose history comes before `messages`
    inherits_tools: bool = False  # from the call that it follows, if it has none of its own
    instructions: str = ""  # a system message that a call which follows this one does not inherit
    wants_usage: bool = True
    wants_reasoning: bool = True
    think_tags_in_text: bool = False  # reasoning between <think> tags stays in the answer's text


@dataclass(frozen=True)
class ToolUse:
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True, kw_only=True)
class Answer:
    id: str
    text: str
    reasoning: str
    tool_uses: list[ToolUse]
    cut_off: bool  # by a limit on tokens
    stop_string: str | None  # which of the call's stop strings ended it
    prompt_tokens: int
    reply_tokens: int
    reasoning_tokens: int


def tool_schema(name: str, description: str | None, parameters: Json | None) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def tool_call(call_id: str | None, name: str, arguments: Any) -> Json:
    """An entry of a message's `tool_calls`. Arguments become an object, unless they do not spell one."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            arguments = parsed
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id} | call


def assistant_message(text: str, reasoning: str, tool_calls: list[Json]) -> Message:
    """Empty parts are left out, since templates test whether a key is there."""
    parts = {"reasoning_content": reasoning, "tool_calls": tool_calls}
    return {"role": "assistant", "content": text} | {key: part for key, part in parts.items() if part}


def server_sent(event: Json) -> str:
    """One event of a stream, named after its type if it has one."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
