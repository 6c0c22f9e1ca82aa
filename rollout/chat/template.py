"""Messages to tokens and back, without torch.

Only the opening of an episode is rendered whole. Each later turn appends the tokens that the
template puts between a reply and the next one, so nothing that was sampled is tokenised again.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from buffer.messages import ImageSpan
from rollout.chat.images import MARK, NOT_ASKED_FOR, Album
from rollout.chat.messages import REASONING_KEYS, Message, ToolSchemas
from rollout.chat.rendering import QUESTION, REPLY, RESULT, THOUGHT, Renderer, calling, first_of
from rollout.chat.replies import ReplyFormat, ReplyReader, ReplyText, parse_message
from rollout.chat.response_templates import Template
from rollout.chat.round_trip import NO_TOOLS, choose_format, results_of
from rollout.chat.tool_calls import ParsedReply
from rollout.errors import EpisodeError, WeightsUnreadable
from rollout.model.processor import Processor

PLAIN_TEMPLATE = "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}\n{% endfor %}"
AS_WRITTEN = (
    "{{ bos_token if not messages[0].content.startswith(bos_token) }}"
    "{% for message in messages %}{{ message.content }}{% endfor %}"
)
PROMPT_END_TOKENS = 64  # the reply parser sees this much of the prompt, which may have opened the reasoning


class ChatFormat(Struct, frozen=True):
    template: str
    variables: dict[str, Any]  # the special tokens by name, and `generator.chat_template_kwargs`
    eos_tokens: list[int]
    replies: ReplyFormat | None = None  # None: not chosen yet
    response_template: Template | None = None  # the tokenizer's own
    tool_template: str | None = None  # takes the place of `template` where there are tools
    processor: dict[
        str, str
    ] = {}  # the configs of the model's processor by file name, if the run takes images
    no_images: str = NOT_ASKED_FOR  # if it does not, why


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        form: ChatFormat,
        response_template: Template | None = None,
        models_own: Template | None = None,
    ) -> None:
        """The two response templates, the user's and the model's, are tried if `form` has none yet."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._added = {number for number, token in added.items() if token.content.strip()}
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._renderer = Renderer(
            form.template, form.variables, form.tool_template, images=bool(form.processor)
        )
        self._encode = lru_cache(64)(self.encode)  # the episodes of a group have the same opening
        self.stop_tokens = self._find_stop_tokens(form.eos_tokens)
        self._stops = [self.decode([token]) for token in self.stop_tokens]
        replies = form.replies or choose_format(self._renderer, self._stops, response_template, models_own)
        self._form = msgspec.structs.replace(
            form, replies=replies, response_template=models_own or form.response_template
        )
        self._replies = replies
        self.no_images = "" if form.processor else form.no_images
        self._reader: ReplyReader | None = None
        self._call_stops = self._find_call_stops()

    @classmethod
    def load(cls, folder: Path) -> "Chat":
        try:
            return cls.from_files(
                {name: (folder / name).read_bytes() for name in ("chat.json", "tokenizer.json")}
            )
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise WeightsUnreadable(
                f"Cannot read the run's tokenizer ({error}). Workers must see the run folder at the same "
                "path as the trainer, or else set weights.url."
            ) from None

    @classmethod
    def from_files(cls, files: dict[str, bytes]) -> "Chat":
        form = msgspec.json.decode(files["chat.json"], type=ChatFormat)
        return cls(Tokenizer.from_buffer(files["tokenizer.json"]), form)

    def files(self) -> dict[str, bytes]:
        return {
            "chat.json": msgspec.json.encode(self._form),
            "tokenizer.json": self._tokenizer.to_str().encode(),
        }

    def save(self, folder: Path) -> None:
        for name, content in self.files().items():
            (folder / name).write_bytes(content)

    @cached_property
    def processor(self) -> Processor | None:
        files = self._form.processor
        return Processor(files | {"tokenizer.json": self._tokenizer.to_str()}) if files else None

    def album(self, files: dict[str, bytes]) -> Album:
        return Album(files, self.no_images)

    def names_in(self, messages: list[Message]) -> list[str]:
        """The messages' images, in order. In a run that takes none, a mark is only text."""
        return [name for one in messages for name in MARK.findall(one["content"])] if self.processor else []

    def expanded(
        self, tokens: Sequence[int], names: list[str], files: Mapping[str, bytes], offset: int = 0
    ) -> tuple[list[int], list[ImageSpan]]:
        """`tokens` with each placeholder replaced by its image's tokens, and their places, counted from `offset`."""
        assert self.processor is not None
        placeholder = self.processor.placeholder
        if (found := tokens.count(placeholder)) != len(names):
            cause = (
                f"their text holds {self.decode([placeholder])}"
                if found > len(names)
                else "it leaves some out"
            )
            raise EpisodeError(
                f"The chat template shows {found} images for messages with {len(names)}, so {cause}"
            )
        if unknown := [name for name in names if name not in files]:
            raise EpisodeError(f"A message names [image:{unknown[0]}], which this episode does not have")
        result: list[int] = []
        spans: list[ImageSpan] = []
        for token in tokens:
            if token != placeholder:
                result.append(token)
                continue
            name, start = names[len(spans)], offset + len(result)
            result += self.processor.tokens(files[name])
            spans.append(ImageSpan(name, start, offset + len(result)))
        return result, spans

    def load_parser(self) -> ReplyReader:
        """The first call takes about a second."""
        self._reader = self._reader or ReplyReader(self._replies)
        return self._reader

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

    def overflow(
        self,
        messages: list[Message],
        tools: ToolSchemas,
        limit: int,
        files: Mapping[str, bytes] | None = None,
    ) -> int | None:
        """The opening's length in tokens if it reaches `limit`, else None. `files` are those of its images."""
        if names := self.names_in(messages):
            length = len(self.expanded(self.opening(messages, tools), names, files or {})[0])
            return length if length >= limit else None
        text = self._opening_text(messages, tools)
        # Tokenising every prompt would be slow, and no ASCII character takes more than two tokens.
        length = 0 if text.isascii() and 2 * len(text) < limit else len(self.encode(text))
        return length if length >= limit else None

    def check_prompt(self, messages: list[Message]) -> None:
        """Refuses a prompt that is already in a model's format, which the template would wrap a second time."""
        if self._form.template == AS_WRITTEN:
            return
        found = self.control_token_in(messages)
        if found or messages[-1]["content"].rstrip().endswith("<think>"):
            raise EpisodeError(
                f"The prompt has the control token {found or '<think>'}, and would be formatted again. "
                "To send text prompts as written, set generator.chat_template = none. Otherwise remove the token"
            )

    def control_token_in(self, messages: list[Message]) -> str | None:
        marks = [] if self._form.template == AS_WRITTEN else self._control_tokens
        return next((mark for message in messages for mark in marks if mark in message["content"]), None)

    @cached_property
    def _control_tokens(self) -> list[str]:
        """The special tokens that frame turns, such as <|im_start|>. A prompt may mention others, such as <think>."""
        if self._form.template == PLAIN_TEMPLATE:
            frames = " ".join(self._special.values())
        else:
            frames = self._renderer.opening(
                [QUESTION, {"role": "assistant", "content": REPLY}, QUESTION], None
            )
        framing = {text for text in self._special.values() if text in frames} - {"<think>", "</think>"}
        return sorted(text for text in framing.union(self._stops) if text.strip())

    def check_shown(self, messages: list[Message], tools: ToolSchemas) -> None:
        """Refuses a conversation of which the template leaves a message or a call out."""
        self._renderer.whole(messages, tools, next_reply=False)

    def reply_tokens(
        self, message: Message, tools: ToolSchemas, *, calls: bool, as_sampled: bool = False
    ) -> list[int]:
        """What the model must sample, up to its stop token, to give an assistant's message.

        Some models end a reply that `calls` a tool with another token. With `as_sampled`, the content is a model's
        own text already, and lacks only the stop token.
        """
        reasoning = str(next(filter(None, map(message.get, REASONING_KEYS)), ""))
        text = message["content"] if as_sampled else self._written(message, reasoning, tools)
        # A template may set reasoning apart that the content has between tags.
        parts = [reasoning, *message["content"].replace("<think>", "</think>").split("</think>")]
        if text is None or not all(part.strip() in text for part in parts):
            raise EpisodeError(
                "The model's chat template leaves out part of an assistant turn, such as its reasoning. Write the turn "
                "in `content`, as the model should"
            )
        if self._stops and first_of(self._stops, "".join(parts)) is not None:
            raise EpisodeError("An assistant turn holds a stop token, at which a reply would end. Remove it")
        tokens = self.encode(text)
        if stops := [n for n, token in enumerate(tokens) if token in self.stop_tokens]:
            return list(tokens[: stops[0] + 1])
        return [
            *self.encode(text if as_sampled else text.removesuffix(self._after_answer)),
            self._stop_token(calls),
        ]

    def _stop_token(self, calls: bool) -> int:
        """The one that ends an answer, or calls. Some templates, such as GLM's, write it with the next message."""
        after = self._renderer.after_reply(results_of(1), self._stops) if calls else self._after_answer
        after += self._renderer.after_reply([QUESTION], self._stops)
        for token in (*self._encode(after), *self._form.eos_tokens):
            if token in self.stop_tokens:
                return token
        raise EpisodeError(
            "The model has no end token, so it could not learn to stop. Give its tokenizer one"
        )

    def _written(self, message: Message, reasoning: str, tools: ToolSchemas) -> str | None:
        """An assistant's message as the template writes it, from where a reply begins. None if that is unknown."""
        before, content = self._opening_text([QUESTION], tools), str(message["content"])
        said = message | ({"reasoning_content": reasoning} if reasoning else {})
        text = self._renderer.whole([QUESTION, said], tools, next_reply=False)
        if text.startswith(before):
            return text.removeprefix(before)
        # The template writes a finished turn otherwise than it begins a new one.
        if message.get("tool_calls"):
            return None
        if tag := self.opened_reasoning():
            end = tag.replace("<", "</")
            content = (
                content.removeprefix(tag) if end in content else f"{reasoning}\n{end}\n\n{content}"
            ).lstrip()
        return content + self._after_answer

    @cached_property
    def _after_answer(self) -> str:
        ended = self._renderer.whole([QUESTION, {"role": "assistant", "content": REPLY}], next_reply=False)
        return ended.partition(REPLY)[2]

    def reply_text(self, reply: list[int]) -> str:
        return self.decode(reply[:-1] if reply[-1] in self.stop_tokens else reply)

    def read(
        self, context: Sequence[int], reply: list[int], text: str, tools: ToolSchemas, *, cut_off: bool
    ) -> ParsedReply:
        """Splits `text` into reasoning, answer and calls. It is the reply's text, perhaps cut at a stop string."""
        stop_token = self.decode(reply[-1:]) if reply[-1] in self.stop_tokens else ""
        prompt_end = self.decode(context[-PROMPT_END_TOKENS:])
        parsed = self.load_parser().read(ReplyText(prompt_end, text, stop_token, cut_off), tools)
        if tools is not None and parsed.calls == [] and reply[-1] in self._call_stops:
            return replace(parsed, calls=None)
        return parsed

    def read_as_its_tokenizer_would(
        self, context: Sequence[int], reply: list[int], tools: ToolSchemas
    ) -> Message | None:
        """None if the tokenizer has no response template, or if the reply does not fit it."""
        if not (template := self._form.response_template):
            return None
        message = parse_message(
            template, self.decode(context[-PROMPT_END_TOKENS:]), self.decode(reply), tools
        )
        if message is None:
            return None
        content = str(message.get("content") or "")
        return message | {"content": content.removesuffix(self._form.variables.get("eos_token") or "")}

    @cached_property
    def reasons_in_think_tags(self) -> bool:
        return self.load_parser().read(ReplyText("", f"<think>{THOUGHT}</think>"), None).reasoning == THOUGHT

    def opened_reasoning(self) -> str | None:
        """The tag, such as <think>, with which the template begins the model's reasoning for it."""
        with suppress(EpisodeError):
            prompt = self._opening_text([QUESTION], None)
            tag = prompt[prompt.rfind("<") :].strip()
            if THOUGHT in self.load_parser().read(ReplyText(prompt[-200:], THOUGHT), None).reasoning:
                return tag
        return None

    def continuation(self, reply: list[int], observations: list[Message]) -> list[int]:
        """`reply`, followed by the tokens that lead to the next reply.

        A reply ends as the template ends an earlier turn, whatever stopped it:

            sampled          the template's turn    result
            Hi<|im_end|>     Hi<|im_end|>           Hi<|im_end|>...
            Hi (cut off)     Hi<|im_end|>           Hi<|im_end|>...
            Hi<|return|>     Hi<|end|>              Hi<|end|>...         (gpt-oss)
        """
        boundary = self._encode(self._renderer.after_reply(observations, self._stops))
        if reply[-1] not in self.stop_tokens:
            return [*reply, *boundary]
        marks = list(
            takewhile(lambda token: token in self._added or not self.decode([token]).strip(), boundary)
        )
        stop = next((n for n, token in enumerate(marks) if token in self.stop_tokens), None)
        if stop is not None:
            return [*reply[:-1], *boundary[stop:]]
        return [*(reply[:-1] if self._added.intersection(marks) else reply), *boundary]

    def _opening_text(self, messages: list[Message], tools: ToolSchemas) -> str:
        if tools and self._replies.refusal:
            raise EpisodeError(self._replies.refusal)
        if self._form.template == AS_WRITTEN and len(messages) > 1:
            raise EpisodeError(
                "With generator.chat_template = none a prompt must be one text, and this has several messages. Write "
                "them, and any data.system_prompt, into that text"
            )
        text = self._renderer.opening(messages, tools)
        if tools and str(tools[0].get("function", tools[0]).get("name")) not in text:
            raise EpisodeError(NO_TOOLS)
        return text

    def _find_stop_tokens(self, eos_tokens: list[int]) -> tuple[int, ...]:
        """The model's end tokens, and the special tokens with which the template ends an answer or a call."""
        answer = {"role": "assistant", "content": REPLY, "reasoning_content": THOUGHT}
        text = self._renderer.whole([QUESTION, answer], next_reply=False)
        stops = {*eos_tokens, *self._closing_tokens(text, THOUGHT)[:1]}
        for results in (results_of(2), results_of(1)):
            with suppress(EpisodeError):  # the template may take one call at most, or none
                text = self._renderer.whole([QUESTION, calling(results), *results])
                closing = self._closing_tokens(text.partition(RESULT)[0], REPLY)
                return tuple(sorted(stops if stops.intersection(closing) else stops.union(closing[:1])))
        return tuple(sorted(stops))

    def _find_call_stops(self) -> set[int]:
        """The stop tokens that end calls and never answers, such as gpt-oss's <|call|>."""
        results, answer = results_of(1), {"role": "assistant", "content": REPLY}
        with suppress(EpisodeError):
            called = self._renderer.whole([QUESTION, calling(results), *results]).partition(RESULT)[0]
            answered = self._renderer.whole([QUESTION, answer, QUESTION, answer], next_reply=False)
            closing = set(self.encode(called.rpartition(REPLY)[2])) - set(self.encode(answered))
            return closing.intersection(self.stop_tokens)
        return set()

    def _closing_tokens(self, text: str, first_part: str) -> list[int]:
        """The special tokens after the placeholder reply. One that also ends its reasoning cannot be a stop token."""
        before, _, after = text.rpartition(REPLY)
        inner = self.encode(before.partition(first_part)[2])
        return [token for token in self.encode(after) if token in self._special and token not in inner]
