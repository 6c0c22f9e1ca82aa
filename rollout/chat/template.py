"""Messages to tokens and back, without torch or transformers.

Only the opening of an episode is rendered whole. Each later turn appends the tokens that the
template puts between a reply and the next one, so nothing that was sampled is tokenised again.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from rollout.chat.messages import Message
from rollout.chat.tool_calls import call_id
from rollout.errors import EpisodeError, WeightsUnreadable

PLAIN_TEMPLATE = "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}\n{% endfor %}"
ToolSchemas = list[dict[str, Any]] | None
_REPLY, _MARK = "SaltstreamReplyGoesHere", "SaltstreamMessageGoesHere"


class ChatFormat(Struct, frozen=True):
    template: str
    variables: dict[str, Any]  # the special tokens by name, and `generator.chat_template_kwargs`
    eos_tokens: list[int]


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


class Chat:
    def __init__(self, tokenizer: Tokenizer, form: ChatFormat) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._form = form
        self._shown_roles = {"user", "assistant"}
        self._template = _compile(form.template)
        self._encode = lru_cache(64)(self.encode)  # the episodes of a group have the same opening
        # The special token with which the template closes a reply is a stop token too.
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        closing = self.encode(self._render(exchange, next_reply=False).partition(_REPLY)[2].lstrip())[:1]
        added = tokenizer.get_added_tokens_decoder()
        self.stop_tokens = tuple(sorted({*form.eos_tokens, *(t for t in closing if t in added)}))

    @classmethod
    def load(cls, folder: Path) -> "Chat":
        try:
            form = msgspec.json.decode((folder / "chat.json").read_bytes(), type=ChatFormat)
            return cls(Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes()), form)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise WeightsUnreadable(
                f"Cannot read the run's tokenizer ({error}). Workers must see the run folder at the same "
                "path as the trainer, or else set weights.url."
            ) from None

    def save(self, folder: Path) -> None:
        (folder / "chat.json").write_bytes(msgspec.json.encode(self._form))
        (folder / "tokenizer.json").write_bytes(self._tokenizer.to_str().encode())

    def encode(self, text: str) -> tuple[int, ...]:
        try:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)
        except (TypeError, UnicodeError):
            raise EpisodeError("A message holds text that is not valid Unicode") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def plain_text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def opening(self, messages: list[Message], tools: ToolSchemas = None) -> tuple[int, ...]:
        """The tokens up to the first reply."""
        return self._encode(self._opening_text(messages, tools))

    def overflow(self, messages: list[Message], tools: ToolSchemas, limit: int) -> int | None:
        """The opening's length in tokens if it reaches `limit`, else None. Short ASCII text is not tokenised."""
        text = self._opening_text(messages, tools)
        length = 0 if text.isascii() and 2 * len(text) < limit else len(self.encode(text))
        return length if length >= limit else None

    def reply_text(self, reply: list[int]) -> str:
        return self.decode(reply[:-1] if reply[-1] in self.stop_tokens else reply)

    def bridge(self, reply: list[int], observations: list[Message]) -> tuple[int, ...]:
        """The tokens from the end of `reply` to the next one. They close a reply that was cut off."""
        tokens = self._encode(self._after_reply(observations))
        if reply[-1] in self.stop_tokens:
            first = next((index for index, token in enumerate(tokens) if self.decode([token]).strip()), None)
            if first is not None and tokens[first] in self.stop_tokens:
                return tokens[first + 1 :]
        return tokens

    def _opening_text(self, messages: list[Message], tools: ToolSchemas) -> str:
        try:
            text = self._render_all([], messages, tools)
        except EpisodeError:
            text = self._render(_alternating(messages), tools)
        if tools and str(tools[0].get("function", tools[0]).get("name")) not in text:
            raise EpisodeError(
                "The model's chat template has no place for tools. Use a model that was trained with them"
            )
        return text

    def _after_reply(self, observations: list[Message]) -> str:
        """The text between a reply and the next one, found by rendering a placeholder reply.

        Templates accept different orders of roles, so three forms are tried: the observations as they are,
        the same after made-up tool calls, and the observations merged into user messages.
        """
        question, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}
        with suppress(EpisodeError):
            if after := self._render_all([question, reply], observations).partition(_REPLY)[2]:
                return after
        results = [message for message in observations if message["role"] == "tool"]
        calls = [
            {
                "id": m.get("tool_call_id", call_id(n)),
                "type": "function",
                "function": {"name": _REPLY, "arguments": {}},
            }
            for n, m in enumerate(results)
        ]
        with suppress(EpisodeError, ValueError):  # some templates refuse a tool result without its call
            after = self._render_all([question, {**reply, "content": "", "tool_calls": calls}], observations)
            after = after.rpartition(_REPLY)[2]
            stops = [self.decode([token]) for token in self.stop_tokens]
            after = after[min(after.index(stop) for stop in stops if stop in after) :]
            if calls:
                return after
        merged = _alternating(observations) or [{"role": "user", "content": ""}]
        _, found, after = self._render([question, reply, *merged]).partition(_REPLY)
        if not found:
            raise EpisodeError("The chat template leaves the assistant's replies out")
        return after

    def _render_all(self, before: list[Message], messages: list[Message], tools: ToolSchemas = None) -> str:
        """Render, and fail if the template drops a message, as many do with a role that they do not know."""
        for index, message in enumerate(messages):
            if message["role"] not in self._shown_roles:
                marked = [*messages[:index], message | {"content": _MARK}, *messages[index + 1 :]]
                if _MARK not in self._render(before + marked, tools):
                    raise EpisodeError(f"The model's chat template has no role {message['role']!r}")
                self._shown_roles.add(message["role"])
        return self._render(before + messages, tools)

    def _render(self, messages: list[Message], tools: ToolSchemas = None, *, next_reply: bool = True) -> str:
        variables = {"documents": None} | self._form.variables
        try:
            return self._template.render(
                variables, messages=messages, tools=tools, add_generation_prompt=next_reply
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise EpisodeError(f"The model's chat template refused the messages: {error}") from None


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
