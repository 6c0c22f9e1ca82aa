"""Messages to text, by a model's chat template. A message or a call that the template drops is an error."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from rollout.chat.images import as_parts
from rollout.chat.messages import REASONING_KEYS, Message, ToolSchemas
from rollout.chat.tool_calls import call_id
from rollout.errors import EpisodeError

# These stand in a made-up conversation, so that we can find each part of it in the rendered text.
THOUGHT, REPLY, RESULT, _MARK = (
    f"Saltstream{part}GoesHere" for part in ("Thought", "Reply", "Result", "Mark")
)
QUESTION = {"role": "user", "content": "?"}


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark replies with {% generation %}, which changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return [jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compile(template: str) -> jinja2.Template:
    """Compile with the Jinja options and helpers that Hugging Face's chat templates expect."""
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return jinja.from_string(template)


class Renderer:
    def __init__(
        self,
        template: str,
        variables: dict[str, Any],
        tool_template: str | None = None,
        *,
        images: bool = False,
    ) -> None:
        self._images = images
        self._template = _compile(template)
        self._tool_template = _compile(tool_template) if tool_template else self._template
        self._variables = {"documents": None} | variables
        # The roles that the template has been seen to show in a first message. Those need no further check.
        self._first_roles: set[str] = set()

    def opening(self, messages: list[Message], tools: ToolSchemas) -> str:
        try:
            return self.whole(messages, tools)
        except EpisodeError:
            if _has_calls(messages):
                raise
            return self._render(_alternating(messages), tools)

    def after_reply(self, observations: list[Message], stops: Sequence[str]) -> str:
        """The text between a reply and the next one, found by rendering a placeholder reply.

        If the template gives "<user>?</user><bot>REPLY</bot><user>Higher.</user><bot>", the result is all that follows
        REPLY: "</bot><user>Higher.</user><bot>".

        Templates accept different orders of roles, so three forms are tried: tools' results after made-up
        calls, the observations after a plain reply, and the observations merged into user messages.
        """
        if (
            observations
            and observations[0]["role"] == "tool"
            and (text := self._after_calls(observations, stops))
        ):
            return text
        start = [QUESTION, {"role": "assistant", "content": REPLY}]
        try:
            text = self.whole([*start, *observations])
        except EpisodeError:
            if _has_calls(observations):
                raise
            text = ""
        if not text.partition(REPLY)[2]:
            text = self._render([*start, *(_alternating(observations) or [{"role": "user", "content": ""}])])
        if REPLY not in text:
            raise EpisodeError("The chat template leaves the assistant's replies out")
        return text.partition(REPLY)[2]

    def whole(self, messages: list[Message], tools: ToolSchemas = None, *, next_reply: bool = True) -> str:
        """Templates differ in how they want calls and reasoning given. This uses the first way that loses nothing."""
        errors = []
        for spelling in _spellings(messages):
            try:
                self._check_shown(spelling, tools, next_reply)
                return self._render(spelling, tools, next_reply)
            except EpisodeError as error:
                errors.append(error)
        if _has_calls(messages):
            raise EpisodeError(
                f"{str(errors[0]).rstrip('.')}. Send each tool call with a JSON object as its arguments, "
                "in a message of its own, or write it as text"
            )
        raise errors[0]

    def _after_calls(self, observations: list[Message], stops: Sequence[str]) -> str | None:
        """The text from the stop token that ends a reply's calls. None if the template writes no such token."""
        results = [message for message in observations if message["role"] == "tool"]
        marked = [observations[0] | {"content": RESULT}, *observations[1:]]
        for calls in (calling(results), calling(results[:1])):  # some templates take one call at most
            with suppress(EpisodeError):
                before = self.whole([QUESTION, calls, *marked]).partition(RESULT)[0]
                start = before.rfind(REPLY)
                if (stop := first_of(stops, before[start:])) is not None:
                    return self.whole([QUESTION, calls, *observations])[start + stop :]
        return None

    def _check_shown(self, messages: list[Message], tools: ToolSchemas, next_reply: bool) -> None:
        """Put a mark in each part that templates are known to drop, and look for all of them in the text."""
        parts: dict[str, str] = {}

        def mark(part: str) -> str:
            parts[text := f"{_MARK}{len(parts)}x"] = part
            return text

        def marked_call(call: dict[str, Any]) -> dict[str, Any]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            value = mark(f"the call to {name!r:.80}")
            return _with_arguments(call, {"x": value} if isinstance(arguments, dict) else value)

        marked = [dict(message) for message in messages]
        for index, message in enumerate(marked):
            role = message["role"]
            if role not in ("user", "assistant") and (index or role not in self._first_roles):
                message["content"] = mark(f"a message in the role {role!r}")
            if message.get("tool_calls"):
                message["tool_calls"] = [marked_call(call) for call in message["tool_calls"]]
        text = self._render(marked, tools, next_reply) if parts else ""
        if lost := [part for found, part in parts.items() if found not in text]:
            raise EpisodeError(f"The model's chat template leaves out {lost[0]}")
        self._first_roles.update(message["role"] for message in messages[:1])

    def _render(self, messages: list[Message], tools: ToolSchemas = None, next_reply: bool = True) -> str:
        template = self._tool_template if tools or _has_calls(messages) else self._template
        if self._images:
            messages = [message | {"content": as_parts(message["content"] or "")} for message in messages]
        try:
            return template.render(
                self._variables, messages=messages, tools=tools, add_generation_prompt=next_reply
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise EpisodeError(f"The model's chat template refused the messages: {error}") from None


def first_of(strings: Sequence[str], text: str) -> int | None:
    return min((text.index(string) for string in strings if string in text), default=None)


def calling(results: list[Message], arguments: dict[str, Any] | None = None) -> Message:
    """A made-up reply, with the call that each of `results` answers."""
    calls = [
        {
            "id": result.get("tool_call_id", call_id(number)),
            "type": "function",
            "function": {"name": result.get("name", "unknown"), "arguments": arguments or {"x": REPLY}},
        }
        for number, result in enumerate(results)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _has_calls(messages: list[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The same messages in each of the forms that templates ask for, the commonest first."""
    usual = [_usual(message) for message in messages]
    yield usual
    if _has_calls(messages):
        for respell in (_with_thought_as_content, _with_text_arguments):
            yield [respell(message) if message.get("tool_calls") else message for message in usual]


def _usual(message: Message) -> Message:
    """The message with its reasoning under every name that templates read, and its calls in OpenAI's form."""
    if reasoning := message.get("reasoning_content"):
        message = dict.fromkeys(REASONING_KEYS, reasoning) | message
    if not (calls := message.get("tool_calls")):
        # Some templates take a message for a call if it merely has the key.
        return {key: value for key, value in message.items() if key != "tool_calls"}
    try:
        calls = [{"type": "function", "function": call} | call for call in calls]
        calls = [_with_arguments(call, call["function"].get("arguments") or {}) for call in calls]
        if all(isinstance(call["function"]["name"], str) for call in calls):
            return message | {"tool_calls": calls}
    except (TypeError, KeyError, AttributeError):
        pass
    raise EpisodeError(
        f'tool_calls must be a list of {{"function": {{"name": ..., "arguments": ...}}}}, not {calls!r:.80}'
    )


def _with_thought_as_content(message: Message) -> Message:
    """For templates that take either reasoning or content beside a call."""
    content = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": content}


def _with_text_arguments(message: Message) -> Message:
    """For templates that take a call as OpenAI's API sends it."""
    calls = []
    for call in message["tool_calls"]:
        given = call["function"]["arguments"]
        calls.append(
            _with_arguments(call, given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
        )
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _alternating(messages: list[Message]) -> list[Message]:
    """For templates that know only a user and an assistant, strictly by turns."""
    merged: list[Message] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += "\n\n" + message["content"]
        else:
            merged.append({"role": role, "content": message["content"]})
    return merged
