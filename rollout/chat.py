"""Messages to tokens and back, without torch or transformers.

Only the opening of an episode is rendered whole. Each later turn appends the tokens that the
template puts between a reply and the next one, so nothing that was sampled is tokenised again.
"""

import json
from collections.abc import Sequence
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

from rollout.errors import EpisodeError, WeightsUnreadable
from rollout.step import Message

PLAIN_TEMPLATE = "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}\n{% endfor %}"
_REPLY = "SaltstreamReplyGoesHere"


class ChatFormat(Struct, frozen=True):
    template: str
    variables: dict[str, Any]  # the special tokens, by the names that templates use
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
    """The dialect that chat templates are written for."""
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
        self._template = _compile(form.template)
        self._encode = lru_cache(64)(self.encode)  # the episodes of a group open alike
        closing = [t for t in self._after_reply([], next_reply=False) if self.decode([t]).strip()][:1]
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
                "path as the trainer."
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

    def opening(self, messages: list[Message]) -> tuple[int, ...]:
        """The tokens up to the first reply."""
        return self._encode(self._render(messages, next_reply=True))

    def reply_text(self, reply: list[int]) -> str:
        return self.decode(reply[:-1] if reply[-1] in self.stop_tokens else reply)

    def bridge(self, reply: list[int], observations: list[Message]) -> tuple[int, ...]:
        """The tokens from the end of `reply` to the next one. They close a reply that was cut off."""
        tokens = self._after_reply(observations, next_reply=True)
        if reply[-1] in self.stop_tokens and reply[-1] in tokens:
            end = tokens.index(reply[-1])
            if not self.decode(tokens[:end]).strip():
                return tokens[end + 1 :]
        return tokens

    def _after_reply(self, observations: list[Message], *, next_reply: bool) -> tuple[int, ...]:
        stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        _, found, after = self._render(stand_in + observations, next_reply).partition(_REPLY)
        if not found:
            raise EpisodeError("The chat template leaves the assistant's replies out")
        return self._encode(after)

    def _render(self, messages: list[Message], next_reply: bool) -> str:
        try:
            return self._template.render(
                {"tools": None, "documents": None} | self._form.variables,
                messages=messages,
                add_generation_prompt=next_reply,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise EpisodeError(f"The model's chat template refused the messages: {error}") from None
