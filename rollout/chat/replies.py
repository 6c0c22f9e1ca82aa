"""Splits a reply into reasoning, answer and tool calls, with transformers' response parser."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Struct

from rollout.chat.arguments import typed
from rollout.chat.messages import REASONING_KEYS, Message, ToolSchemas
from rollout.chat.response_templates import Template
from rollout.chat.time_limit import cpu_time_limit
from rollout.chat.tool_calls import ParsedReply, ToolCall, as_calls, loose_json_calls
from rollout.limits import check_size

PARSE_SECONDS = 1.0  # a response template from a model or a user may have patterns that blow up
_CUT = "\uffff"  # Unicode never assigns this code point, so it can mark the place where a reply was cut off


class ReplyFormat(Struct, frozen=True):
    """How a model's replies are read. It is chosen before training, by `round_trip.py`."""

    template: Template
    sees_stop_token: bool = False  # transformers' own templates expect it at the end of the text
    call_marks: list[str] = []  # tags that the chat template writes only in calls
    refusal: str | None = None  # why this model cannot be given tools


@dataclass(frozen=True)
class ReplyText:
    prompt_end: str  # the parser needs it, since it may have opened the reasoning
    text: str
    stop_token: str = ""
    cut_off: bool = False


def parse_message(template: Template, prompt_end: str, text: str, tools: Any) -> Message | None:
    """A reply exactly as transformers reads it, or None if that fails."""
    from transformers.utils.chat_parsing import parse_response

    with suppress(Exception), cpu_time_limit(PARSE_SECONDS):
        message: Message = parse_response(text, deepcopy(template), prefix=prompt_end, tools=tools)
        check_size(message, "The reply")
        return message
    return None


class ReplyReader:
    def __init__(self, form: ReplyFormat) -> None:
        # Imported late, since that takes a second and many tasks never parse a reply. It loads no torch.
        from transformers.utils.chat_parsing import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._form = form
        self._parser = ResponseParser
        # Some versions of transformers share the default values between replies, so that one leaks into the next.
        template: Template = form.template | {"defaults": {}}
        self._with_calls = load_response_template(template)
        others = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
        self._without_calls = load_response_template(template | {"fields": others or {"content": {}}})

    def read(self, reply: ReplyText, tools: ToolSchemas) -> ParsedReply:
        """Never fails, whatever the model wrote. If `tools` is None, calls are left in the content."""
        parsed = self._attempt(reply, tools)
        if tools is None:
            return parsed or ParsedReply(reply.text, "", [])
        if parsed and parsed.calls:
            return parsed
        broken = parsed is None
        if not (parsed := parsed or self._attempt(reply, None)):
            return ParsedReply(reply.text, "", None)
        content, calls = loose_json_calls(parsed.content)
        unfinished = self._begins_a_call(content) if reply.cut_off else self._only_thinks_a_call(parsed)
        if not calls and (broken or unfinished):
            calls = None
        return ParsedReply(content, parsed.reasoning, calls)

    def parse(self, reply: ReplyText, tools: ToolSchemas) -> ParsedReply:
        """By the response template alone. Raises an exception of any kind if the reply does not fit it."""
        message, _ = self._run(reply, self._without_calls if tools is None else self._with_calls)
        content, found = str(message.get("content", "")), message.get("tool_calls", [])
        reasoning = "".join(str(message.get(key, "")) for key in REASONING_KEYS)
        content, reasoning = (text.removesuffix(reply.stop_token) for text in (content, reasoning))
        if tools is not None and any(mark in content for mark in self._form.call_marks):
            raise ValueError("part of a call is outside the calls")
        parts = found if isinstance(found, list) else [found]
        calls = [self._with_types(call, tools or []) for part in parts for call in as_calls(part)]
        # The parser takes the end of the text for the end of a call. So add a mark, and see whether it lands in a call.
        if calls and reply.cut_off:
            _, events = self._run(replace(reply, text=reply.text + _CUT), self._with_calls)
            if any(event["field"] == "tool_calls" and _CUT in event.get("text", "") for event in events):
                raise ValueError("a call was cut off")
        return ParsedReply(content.strip() if calls or reasoning else content, reasoning.strip(), calls)

    def _attempt(self, reply: ReplyText, tools: ToolSchemas) -> ParsedReply | None:
        with suppress(Exception), cpu_time_limit(PARSE_SECONDS):
            return self.parse(reply, tools)
        return None

    def _run(self, reply: ReplyText, template: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        # Without the anchor that begins a reply, the parser would take the prompt's end for a part of the reply.
        anchored = template.start_anchor_re.search(reply.prompt_end)
        parser = self._parser(template, prefix=reply.prompt_end if anchored else "")
        events = parser.feed(reply.text + (reply.stop_token if self._form.sees_stop_token else ""))
        message, last_events = parser.finalize()
        return message, events + last_events

    def _with_types(self, call: ToolCall, tools: list[dict[str, Any]]) -> ToolCall:
        """Gives bare text the types of the tool's schema. The parser's way follows no $ref, and can change text."""
        if self._with_calls.fields["tool_calls"].content not in ("xml-inline", "kv-lines"):
            return call
        functions = [tool.get("function", tool) for tool in tools]
        parameters = next((f.get("parameters") for f in functions if f.get("name") == call.name), None)
        return as_calls({"name": call.name, "arguments": typed(call.arguments, parameters)})[0]

    def _only_thinks_a_call(self, parsed: ParsedReply) -> bool:
        """Models forget to close their reasoning before a call. Such a reply has no answer to score."""
        return not parsed.content.strip() and parsed.reasoning.endswith(tuple(self._form.call_marks))

    def _begins_a_call(self, content: str) -> bool:
        starts = tuple(mark[:length] for mark in self._form.call_marks for length in range(3, len(mark)))
        bare = not self._form.call_marks and content.lstrip().startswith('{"name"')
        return bare or content.endswith(starts)
