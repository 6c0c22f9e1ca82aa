"""A reply's parts, and the checks that turn what a parser found into tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rollout.chat.arguments import python_calls
from rollout.limits import MAX_DEPTH

_MARK = re.compile(r"(?:<tool_call>|\[TOOL_CALLS\])\s*(?:([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*)?")
_BARE = re.compile(r"\s*(?:<\|python_tag\|>)?\s*(?=\{)")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ParsedReply:
    content: str
    reasoning: str
    calls: list[ToolCall] | None  # None: it holds a call that cannot be read


def call_id(number: int) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return f"call{number:05d}"


def as_calls(found: Any) -> list[ToolCall]:
    """The calls in one marked part of a reply: an object, a list of them, or Python's call syntax.

    Raises ValueError unless each has a name and arguments that can be passed on as JSON.
    """
    items = python_calls(found) if isinstance(found, str) else found if isinstance(found, list) else [found]
    _check_depth(items)
    # This fails on NaN and 1e999, and on half a surrogate pair, such as \ud835.
    json.dumps(items, ensure_ascii=False, allow_nan=False).encode()
    calls = []
    for item in items:
        item = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise ValueError("a call has no name")
        arguments = item.get("arguments", item.get("parameters", item.get("args")))
        if not isinstance(arguments, dict) or "" in arguments:
            raise ValueError("a call's arguments have no names")
        calls.append(ToolCall(item["name"], arguments))
    if not calls:
        raise ValueError("the marks hold no call")
    return calls


def _check_depth(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        inner = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        if not (level := [item for items in inner for item in items]):
            return
    raise ValueError("a call is nested too deeply")


def loose_json_calls(text: str) -> tuple[str, list[ToolCall] | None]:
    """The text before the calls, and the calls, in JSON forms that models stray into whatever their template.

    Those are JSON that opens the reply, or follows <tool_call> or [TOOL_CALLS]. What comes after it is ignored.
    """
    marks = list(_MARK.finditer(text))
    try:
        if marks:
            calls = [call for mark in marks for call in _calls_at(text, mark.end(), mark[1])]
            return text[: marks[0].start()].rstrip(), calls
        bare = _BARE.match(text)
        return ("", _calls_at(text, bare.end(), None)) if bare else (text, [])
    except (ValueError, RecursionError):
        return text, None if marks else []


def _calls_at(text: str, position: int, name: str | None) -> list[ToolCall]:
    value, _ = json.JSONDecoder().raw_decode(text, position)
    return as_calls(
        {"name": name, "arguments": value} if name else value if isinstance(value, list) else [value]
    )
