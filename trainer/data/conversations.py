"""Rows for supervised training, and their tokens.

A conversation is built as an episode of RL is: the opening is rendered whole, and each reply is followed by what the
template puts before the next. So the model learns its replies in the contexts in which it will later write them.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from buffer.messages import ImageSpan, Span, TokenSequence
from rollout.chat.images import COLUMNS, Album
from rollout.chat.messages import (
    REASONING_KEYS,
    Message,
    Row,
    ToolSchemas,
    as_messages,
    media_in,
    row_messages,
)
from rollout.chat.template import Chat
from rollout.errors import EpisodeError
from rollout.tasks.agent_apis.forms import tool_call
from trainer.data.images import has_images, with_marks
from trainer.data.rows import normalised, with_system_prompt
from trainer.data.source import SourceReader
from trainer.settings import Source


class _Episode(Struct):
    """The fields that a line of `trainer.episodes --jsonl` has beside its messages."""

    replies: list[int]
    cut_off: list[int] = []
    contexts: int = 1
    images: dict[str, Any] = {}


class _Conversation(Struct):
    """A row as it is kept. Its prompt, which ends before the first reply to learn, decides its side of a hold-out."""

    prompt: list[Message]
    rest: list[Message]
    replies: list[int]  # in `rest`
    calling: list[int]  # the replies that call a tool
    tools: ToolSchemas = None
    as_sampled: bool = False  # the replies are a model's own text, with any calls and reasoning in it
    cut_off: list[int] = []  # the replies that ran out of tokens, whose ends must not be learned


class ConversationReader(SourceReader):
    def _shaped(self, row: Row, source: Source, routing: Row, album: Album, is_first: bool) -> Row:
        row, episode = normalised(row, source.prompt_column), None
        if "replies" in row and "turn_rewards" in row:
            episode = _converted(row, _Episode, "It is no episode as trainer.episodes writes it")
            if episode.contexts > 1 or episode.images:
                raise EpisodeError(
                    f"The episode had {'images' if episode.images else 'several contexts'}, which its messages alone "
                    "do not give. Drop such rows in data.transform, by their `contexts` and `images`"
                )
            row = {name: value for name, value in row.items() if name not in COLUMNS}
        others = {name: value for name, value in row.items() if name not in COLUMNS}
        if column := media_in(others) or (row.get("chat_template_kwargs") and "chat_template_kwargs"):
            raise EpisodeError(f"The column {column!r} would not reach the model. Drop it in data.transform")

        given, first = _joined(row, source.prompt_column)
        if has_images(whole := row | {"prompt": given}):
            given = with_marks(whole, album)["prompt"]
        messages = list(map(_with_parsed_calls, as_messages(given, "The conversation")))
        said = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n >= first]
        # OpenAI's files give a turn the weight 0 to keep it as context alone.
        if odd := [one["weight"] for one in messages if one.get("weight") not in (None, 0, 1)]:
            raise EpisodeError(
                f"A turn has the weight {odd[0]!r:.40}. Give the number 0 to leave it out, or 1"
            )
        replies = [n for n in said if (n in episode.replies if episode else messages[n].get("weight") != 0)]
        if not replies:
            raise EpisodeError(
                "It has no assistant turn to learn from. Add one, or drop the row in data.transform"
            )
        if not episode and any(_says_nothing(messages[n]) for n in replies):
            raise EpisodeError("An assistant turn is empty. Fill it in, or drop the row in data.transform")
        start = replies[0]
        opening: Row = {"prompt": row_messages({"prompt": messages[:start]})}
        if source.system_prompt and not episode:  # an episode has had it already
            opening = with_system_prompt(opening, source.system_prompt)
        tools, routed = row.get("tools"), row | routing
        if tools is None and (self._tasks.only or routed.get("env_class")):
            tools = self._tasks.of(routed).tools
        answered = {n - 1 for n, message in enumerate(messages) if message["role"] == "tool"}
        kept = _Conversation(
            prompt=opening["prompt"],
            rest=messages[start : replies[-1] + 1],
            replies=[n - start for n in replies],
            calling=[n - start for n in replies if n in answered or messages[n].get("tool_calls")],
            tools=_converted(tools or None, list[dict[str, Any]] | None, "`tools` must be a list of schemas"),
            as_sampled=bool(episode),
            cut_off=[n - start for n in episode.cut_off] if episode else [],
        )
        # With its id, a row is on the same side of a hold-out as it is in RL.
        return msgspec.structs.asdict(kept) | {"id": row.get("id")}


def _joined(row: Row, prompt_column: str | None) -> tuple[Any, int]:
    """The row's messages, and the index from which the assistant's are learned."""
    if (completion := row.get("completion")) is None:
        # Many data sets repeat their first question in a column `prompt`.
        return row["prompt"] if prompt_column else row.get("messages") or row.get("prompt") or [], 0
    if row.get("prompt") is None:
        raise EpisodeError(
            "It has a completion and no prompt. Name that column prompt, or set data.prompt_column"
        )
    before, after = (
        part if isinstance(part, list) else [{"role": role, "content": _as_text(part)}]
        for role, part in (("user", row["prompt"]), ("assistant", completion))
    )
    return [*before, *after], len(before)


def _says_nothing(message: Message) -> bool:
    return not (message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING_KEYS))))


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _converted(value: Any, kind: Any, problem: str) -> Any:
    """A table's cell may hold the value as JSON."""
    try:
        return (
            msgspec.json.decode(value, type=kind) if isinstance(value, str) else msgspec.convert(value, kind)
        )
    except msgspec.DecodeError as error:
        raise EpisodeError(f"{problem}: {error}") from None


class _Function(Struct):
    name: str
    arguments: dict[str, Any] | str | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


def _with_parsed_calls(message: Message) -> Message:
    """Arguments may be JSON text. In an object the null ones are dropped, since Parquet adds every other call's."""
    if message.get("function_call"):
        raise EpisodeError(
            "A turn has a `function_call`, which templates do not show. Give it in `tool_calls`"
        )
    calls = []
    for call in _converted(
        message.get("tool_calls") or [], list[_Call], "`tool_calls` is not as in OpenAI's API"
    ):
        calls.append(parsed := tool_call(call.id, call.function.name, call.function.arguments or {}))
        if not isinstance(arguments := parsed["function"]["arguments"], dict):
            raise EpisodeError(
                f"The arguments of a call to {call.function.name!r} are no JSON object. Correct them"
            )
        if isinstance(call.function.arguments, dict):
            parsed["function"]["arguments"] = {
                name: one for name, one in arguments.items() if one is not None
            }
    return message | {"tool_calls": calls} if calls else message


def sequence_of(row: str | bytes, files: Mapping[str, bytes], chat: Chat) -> TokenSequence:
    """The tokens of a row that `ConversationReader` has read. Its replies count as sampled."""
    kept = msgspec.json.decode(row, type=_Conversation)
    tokens: list[int] = []
    images: list[ImageSpan] = []
    spans = []

    def extend(new: list[int], messages: list[Message]) -> None:
        if names := chat.names_in(messages):
            new, placed = chat.expanded(new, names, files, len(tokens))
            images.extend(placed)
        tokens.extend(new)

    if not kept.as_sampled:
        chat.check_prompt(kept.prompt)
        if token := chat.control_token_in(kept.rest):
            raise EpisodeError(
                f"A turn has the control token {token}, which the template adds itself. Remove it"
            )
        chat.check_shown([*kept.prompt, *kept.rest], kept.tools)
    extend(list(chat.opening(kept.prompt, kept.tools)), kept.prompt)
    for index, following in zip(kept.replies, [*kept.replies[1:], None], strict=True):
        message, start = kept.rest[index], len(tokens)
        if chat.names_in([message]):
            raise EpisodeError("An assistant turn has an image, which the model cannot write. Remove it")
        reply = chat.reply_tokens(
            message, kept.tools, calls=index in kept.calling, as_sampled=kept.as_sampled
        )
        reply = reply[:-1] if index in kept.cut_off and reply[1:] else reply
        spans.append(Span(start, start + len(reply), 0))
        if following is None:
            tokens += reply
            break
        results = _named(kept.rest[index + 1 : following], message)
        continued = chat.continuation(reply, results)
        if continued[: len(reply)] != reply:
            # The template ends an earlier turn with another token. RL would start a new sequence here.
            spans[-1] = Span(start, start + len(reply) - 1, 0)
        extend(continued, results)
    count = sum(span.end - span.start for span in spans)
    return TokenSequence(np.array(tokens, np.int32), np.zeros(count, np.float32), spans, images=images)


def _named(messages: list[Message], reply: Message) -> list[Message]:
    """Some templates name the tool above its result. A result with no id answers the calls in order."""
    calls = reply.get("tool_calls", [])
    by_id, in_order = {call["id"]: call for call in calls if "id" in call}, iter(calls)
    named = []
    for message in messages:
        call = message["role"] == "tool" and (by_id.get(message.get("tool_call_id")) or next(in_order, None))
        named.append({"name": call["function"]["name"]} | message if call else message)
    return named
