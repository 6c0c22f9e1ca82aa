"""Chooses how to read a model's replies: its chat template writes calls, and a parser must read them back."""

import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from buffer.errors import ConfigError
from rollout.chat.messages import Message, ToolSchemas
from rollout.chat.rendering import QUESTION, REPLY, RESULT, THOUGHT, Renderer, calling, first_of
from rollout.chat.replies import ReplyFormat, ReplyReader, ReplyText
from rollout.chat.response_templates import CANDIDATES, Template
from rollout.chat.tool_calls import ToolCall, call_id
from rollout.errors import EpisodeError

log = logging.getLogger(__name__)

NO_TOOLS = (
    "The model's chat template has no place for tools. Use a model that was trained with them, or give a "
    "template that shows them in generator.chat_template"
)
NO_CALLS = (
    "The model's chat template shows tools but writes no tool calls, so their form is unknown. Describe it in "
    "generator.response_template"
)

_NAME = "saltstream_tool"
# We look for the end of a reply after the placeholder REPLY. So that is in the argument that comes last, even if the
# template sorts them by name.
_ARGUMENTS = {"count": 7, "digits": "12", "flag": True, "items": ["a", "b"], "text": f"Say, {REPLY}"}
_TYPES = {"count": "integer", "digits": "string", "flag": "boolean", "items": "array", "text": "string"}
_PROPERTIES = {name: {"type": kind, "description": name} for name, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_TYPES)}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A test.", "parameters": _PARAMETERS}}
]
_TAG = re.compile(r"<[^<>\n]+>|\[[A-Z_/]+\]")


@dataclass(frozen=True)
class _Example:
    """A reply as the chat template writes it, and what must be read from it."""

    reply: ReplyText
    calls: list[ToolCall]


def results_of(count: int) -> list[Message]:
    return [
        {"role": "tool", "tool_call_id": call_id(n), "name": _NAME, "content": RESULT} for n in range(count)
    ]


def choose_format(
    renderer: Renderer, stops: Sequence[str], setting: Template | None, models_own: Template | None
) -> ReplyFormat:
    """Uses the user's response template, or else the model's own, or else the first of ours that reads the examples.

    A model that cannot be given tools can still play other tasks. So that is no error, and is noted in `refusal`.
    """
    answers, calls, refusal = [], [], None
    with suppress(EpisodeError):
        answers.append(_example(renderer, stops, {"role": "assistant", "content": REPLY}, None))
    try:
        calls = _call_examples(renderer, stops)
    except EpisodeError as error:
        refusal = str(error)
    # A tag that occurs in calls and never in answers tells us later that a reply was trying to make a call.
    marks = sorted(tag for tag in _tags(calls) - _tags(answers) if _NAME not in tag)

    if setting:
        form = ReplyFormat(setting, True, marks, None if refusal == NO_CALLS else refusal)
        if fault := _fault(form, answers + calls):
            raise ConfigError(f"generator.response_template {fault}. Correct it, or leave it unset.")
        return form
    forms = [ReplyFormat(template, False, marks, refusal) for template in CANDIDATES]
    if models_own:
        own = ReplyFormat(models_own, True, marks, refusal)
        if not (fault := _fault(own, answers + calls)):
            return own
        log.info(f"The tokenizer's response_template is not used, since it {fault}")
    for form in forms:
        if not _fault(form, answers + calls):
            return form
    refusal = refusal or (
        f"The model's chat template writes a tool call as {calls[0].reply.text!r:.400}, which no known "
        "response template reads back. Describe that form in generator.response_template"
    )
    return replace(next((form for form in forms if not _fault(form, answers)), forms[0]), refusal=refusal)


def _call_examples(renderer: Renderer, stops: Sequence[str]) -> list[_Example]:
    """A reply with one call, and one with two if the template takes several."""
    if _NAME not in (prompt := renderer.opening([QUESTION], _TOOLS)):
        raise EpisodeError(NO_TOOLS)
    try:
        examples = [_example(renderer, stops, calling(results_of(1), _ARGUMENTS), _TOOLS)]
    except EpisodeError:
        if "<tool_call>" not in prompt or '"arguments"' not in prompt:
            raise EpisodeError(NO_CALLS) from None
        # The template writes no calls, but its prompt tells the model to write them in the commonest form.
        text = f"<tool_call>{json.dumps({'name': _NAME, 'arguments': _ARGUMENTS})}</tool_call>"
        return [_Example(ReplyText("", text), [ToolCall(_NAME, _ARGUMENTS)])]
    with suppress(EpisodeError):
        examples.append(_example(renderer, stops, calling(results_of(2), _ARGUMENTS), _TOOLS))
    return examples


def _example(renderer: Renderer, stops: Sequence[str], message: Message, tools: ToolSchemas) -> _Example:
    prompt = renderer.whole([QUESTION], tools)
    whole = renderer.whole([QUESTION, message | {"reasoning_content": THOUGHT}], tools, next_reply=False)
    # The reply begins where the two texts part. If that is inside a tag, as with </think> against <think>, it begins
    # at the start of the tag.
    shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    text, mark, rest = whole[len(shared) :].rpartition(REPLY)
    end = first_of(stops, rest)
    stop = "" if end is None else next(stop for stop in stops if rest.startswith(stop, end))
    calls = [ToolCall(_NAME, _ARGUMENTS)] * len(message.get("tool_calls", ()))
    return _Example(ReplyText(shared[-200:], text + mark + rest[:end], stop), calls)


def _tags(examples: list[_Example]) -> set[str]:
    """The tags in the replies, apart from those around the reasoning."""
    tags: set[str] = set()
    for example in examples:
        before, thought, after = example.reply.text.rpartition(THOUGHT)
        found = _TAG.findall(after)
        tags |= set(found[1:] if thought else found) - set(_TAG.findall(before))
    return tags


def _fault(form: ReplyFormat, examples: list[_Example]) -> str | None:
    """How the response template fails on the examples, if it does."""
    try:
        reader = ReplyReader(form)
    except Exception as error:  # a template is data from outside, and can be wrong in any way
        return f"is not valid ({error})"
    for example in examples:
        text = example.reply.text
        try:
            parsed = reader.parse(example.reply, _TOOLS)
        except Exception as error:
            return f"cannot read {text!r:.400} ({error!r:.100})"
        lost = not example.calls and REPLY not in parsed.content
        if lost or parsed.calls != example.calls or THOUGHT in parsed.content:
            return f"reads {text!r:.400} as {parsed!r:.400}"
    return None
