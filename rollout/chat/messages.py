"""Checks and normalises the messages and rewards that come from rows and from users' code."""

import math
from typing import Any

from rollout.errors import EpisodeError

Message = dict[str, Any]
Row = dict[str, Any]
ToolSchemas = list[dict[str, Any]] | None

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The names that chat templates and response templates have for a message's reasoning."""

MAX_TEXT = 2**20
"""The most characters in a row, or in the messages of one step."""

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}


def as_messages(value: object, what: str) -> list[Message]:
    """Text is one user message. Null fields, which Parquet adds, are dropped."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list | tuple) or not all(isinstance(message, dict) for message in value):
        raise _not_messages(value, what)
    messages = [{key: item for key, item in message.items() if item is not None} for message in value]
    for message in messages:
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(message.get("role"), str) or not isinstance(content, str):
            raise _not_messages(value, what)
        role = message["role"].strip().lower()
        message["role"], message["content"] = _ROLES.get(role, role), content
    if (size := sum(len(message["content"]) for message in messages)) > MAX_TEXT:
        raise EpisodeError(f"{what} has {size} characters, and the limit is {MAX_TEXT}. Shorten it")
    return messages


def _not_messages(value: object, what: str) -> EpisodeError:
    return EpisodeError(
        f'{what} must be text or a list of {{"role": ..., "content": ...}}, not {value!r:.80}'
    )


def row_messages(row: Row) -> list[Message]:
    """The opening messages that a row holds."""
    if row.get("prompt") is None:
        raise EpisodeError(
            "It has no prompt. Name a column prompt, messages or question, or set data.prompt_column"
        )
    messages = as_messages(row["prompt"], "The prompt")
    if not any(message["content"].strip() for message in messages):
        raise EpisodeError("The prompt is empty")
    if messages[-1]["role"] == "assistant":
        raise EpisodeError("The prompt ends with the assistant's reply. Remove that message")
    return messages


def as_reward(value: Any) -> float:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise EpisodeError(f"A reward must be a finite number, not {value!r:.80}")
