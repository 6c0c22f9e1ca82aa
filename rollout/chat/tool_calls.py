"""Finds the tool calls in a reply, in the forms that the Qwen, Llama 3 and Mistral templates teach."""

import json
import re
from dataclasses import dataclass
from typing import Any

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


def parse_tool_calls(text: str) -> tuple[str, list[ToolCall] | None]:
    """The text before the calls, and the calls. None means a call that cannot be read.

    Calls inside <think> tags are not looked for, since the model is only considering them.
    """
    start = text.rfind("</think>") + len("</think>") if "</think>" in text else 0
    if "<think>" in text[start:]:
        return text, []
    marks = list(_MARK.finditer(text, start))
    if not marks:
        bare = _BARE.match(text, start)
        calls = _calls_at(text, bare.end(), None) if bare else None
        return (text[:start], calls) if calls else (text, [])
    found = [_calls_at(text, mark.end(), mark[1]) for mark in marks]
    if not all(found):
        return text, None
    return text[: marks[0].start()].rstrip(), [call for calls in found for call in calls or ()]


def _calls_at(text: str, position: int, name: str | None) -> list[ToolCall] | None:
    try:
        value, _ = json.JSONDecoder().raw_decode(text, position)
        json.dumps(
            value, ensure_ascii=False
        ).encode()  # fails on half a surrogate pair, such as \ud835, which is no text
    except (ValueError, RecursionError):
        return None
    items = [{"name": name, "arguments": value}] if name else value if isinstance(value, list) else [value]
    calls = []
    for item in items:
        arguments = item.get("arguments", item.get("parameters")) if isinstance(item, dict) else None
        if not isinstance(arguments, dict) or not isinstance(item.get("name"), str):
            return None
        calls.append(ToolCall(item["name"], arguments))
    return calls
