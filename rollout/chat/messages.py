"""Checks and normalises the messages and rewards that come from rows and from users' code."""

from collections.abc import Callable
from typing import Any

from rollout.chat.image_files import is_pillow
from rollout.chat.images import Album, is_image
from rollout.errors import EpisodeError
from rollout.limits import check_size

Message = dict[str, Any]
Row = dict[str, Any]
ToolSchemas = list[dict[str, Any]] | None

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The names that chat templates and response templates have for a message's reasoning."""

_MEDIA = ("image", "images", "video", "videos", "audio")
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}


def as_messages(
    value: object, what: str, album: Album | None = None, cut: Callable[[str], str] | None = None
) -> list[Message]:
    """Text, or an image, is one user message. Null fields, which Parquet adds, are dropped.

    Images go into the `album`, and leave their marks. `cut` shortens each message's content, and the limit on size
    then holds for what is left.
    """
    if isinstance(value, str) or is_pillow(value):
        value = [{"role": "user", "content": value}]
    if album and isinstance(value, list | tuple):
        value = [_with_marks(message, album) for message in value]
    if not cut:
        check_size(value, what)
    if not isinstance(value, list | tuple) or not all(isinstance(message, dict) for message in value):
        raise _not_messages(value, what)
    messages = [{key: item for key, item in message.items() if item is not None} for message in value]
    for message in messages:
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(_text_of(part, what) for part in content)
        if media := media_in(message):
            raise EpisodeError(
                f"{what} has a message with {media!r}. Its content may hold text and images, as parts"
            )
        if not isinstance(message.get("role"), str) or not isinstance(content, str):
            raise _not_messages(value, what)
        role = message["role"].strip().lower()
        message["role"], message["content"] = _ROLES.get(role, role), cut(content) if cut else content
    if cut:
        check_size(messages, what)
    return messages


def _with_marks(message: Any, album: Album) -> Any:
    content = message.get("content") if isinstance(message, dict) else None
    parts = content if isinstance(content, list) else [content]
    if not any(map(is_image, parts)):
        return message
    texts = [album.add(part) if is_image(part) else part for part in parts]
    return message | {"content": [{"text": part} if isinstance(part, str) else part for part in texts]}


def media_in(fields: dict[str, Any]) -> str | None:
    """The name of a field that holds something other than text for the model."""
    return next((name for name in _MEDIA if fields.get(name)), None)


def _text_of(part: dict[str, Any], what: str) -> str:
    kind = media_in(part) or part.get("type") or "text"
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise EpisodeError(
            f"{what} has a part of the type {kind!r:.40}, and only text and images are supported. Remove it"
        )
    return str(part["text"])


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
        raise EpisodeError(
            "The prompt ends with the assistant's reply. Remove it, or learn from it with trainer.sft"
        )
    return messages
