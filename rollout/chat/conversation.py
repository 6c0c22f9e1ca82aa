"""Asks for one episode's replies, and records their exact tokens and their rewards."""

import hashlib
import time
from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from anyio.to_thread import run_sync
from msgspec.structs import replace

from buffer.messages import Finish, ImageSpan, Kept, Span, TokenSequence, Trajectory, Transition
from buffer.text import printable, shortened
from rollout.chat.episode_log import EpisodeLog
from rollout.chat.messages import Message, as_messages
from rollout.chat.observations import cut_around_images
from rollout.chat.template import Chat
from rollout.chat.tool_calls import ParsedReply
from rollout.engines.base import Completion, Images, Request
from rollout.errors import EpisodeError
from rollout.limits import ERROR_CHARS, as_reward
from rollout.salt import WeightVersion
from rollout.settings import WorkerSpec
from rollout.threads import on_main_thread


@dataclass(frozen=True)
class Context:
    """What the model reads before a reply. Different images have the same tokens, so `images` tells them apart."""

    tokens: "array[int]"
    images: tuple[ImageSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Reply:
    context: Context
    tokens: list[int]
    text: str
    stopped: bool  # it ended with a stop token or string, and was not cut off
    number: int = 0  # among its episode's replies, from 1


class _GrowingSequence:
    """A `TokenSequence` to which later turns may still be added."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.tokens, self.logprobs = array("i"), array("f")
        self.spans: list[Span] = []
        self.images: tuple[ImageSpan, ...] = ()
        self.kept_ids, self.kept_counts = array("i"), array("i")

    def finished(self) -> TokenSequence:
        ids, counts = np.asarray(self.kept_ids, np.int32), np.asarray(self.kept_counts, np.int32)
        return TokenSequence(
            np.asarray(self.tokens, np.int32),
            np.asarray(self.logprobs, np.float32),
            self.spans,
            kept=Kept(ids, counts) if len(counts) else None,
            role=self.role,
            images=list(self.images),
        )

    def leads_to(self, context: Context) -> bool:
        same_images = self.images == tuple(span for span in context.images if span.start < len(self.tokens))
        return same_images and context.tokens[: len(self.tokens)].tobytes() == self.tokens.tobytes()


class Conversation:
    """Records an episode as token sequences. A request that extends no earlier sequence starts a new one.

    So each sampled token is recorded once, with exactly the context that the engine saw. With replies in capitals:

        context a        reply B       sequence 1: a B
        context a B c    reply D       sequence 1: a B c D
        context a c e    reply F       sequence 2: a c e F      (an agent has dropped B from its history)

    A sequence has the replies of one role. Another role's replies can be in its context, but are not trained on there.
    """

    def __init__(
        self,
        generate: Callable[[Request], Awaitable[Completion]],
        chat: Chat,
        spec: WorkerSpec,
        temperature: float,
        seed: tuple[int, ...],
        images: Mapping[str, bytes] | None = None,
    ) -> None:
        self.chat = chat
        self.album = chat.album(dict(images or {}))
        self.max_turns = spec.generator.max_turns
        self.log = EpisodeLog()
        self.finish: Finish = "done"
        self.reward: float | None = None  # the sum so far. None until the task gives any
        # Whether `reward` lacks a part, such as that of a reward function which scores only finished episodes.
        self.partly_scored = False
        self.roles: dict[str, float | None] = {}
        self.error = ""
        self.env_seconds = 0.0  # the time during which no request was open
        self._generate = generate
        self._settings = spec.generator
        self._temperature = temperature
        self._top_k = spec.generator.most_kept if temperature else 0  # greedy decoding needs no top-k
        self._limit = spec.max_context_tokens
        self._observation_limit = spec.env.max_observation_tokens
        self._seed = seed
        self._sequences: list[_GrowingSequence] = []
        self._transitions: list[Transition] = []
        self._turns = self._prompt_tokens = self._cached_tokens = 0
        self._open_requests = 0
        self._answered_at = time.monotonic()

    def as_messages(self, value: object, what: str, *, cut: bool = False) -> list[Message]:
        """What the task hands over, with its images kept for this episode. With `cut` it is an observation."""
        return as_messages(value, what, self.album, self.observed if cut else None)

    async def opening(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> Context:
        self.log.note_tools(tools)
        return await self._extended(Context(array("i")), self.chat.opening(messages, tools), messages)

    async def after(self, reply: Reply, observations: list[Message]) -> Context:
        tokens = self.chat.continuation(reply.tokens, await self._with_tool_names(reply, observations))
        # The reply is kept apart, since a placeholder that the model has sampled stands for no image.
        kept = len(reply.tokens) - (tokens[: len(reply.tokens)] != reply.tokens)
        so_far = Context(reply.context.tokens + array("i", tokens[:kept]), reply.context.images)
        return await self._extended(so_far, tokens[kept:], observations)

    async def read(
        self, reply: Reply, tools: list[dict[str, Any]] | None, stop: tuple[str, ...] = ()
    ) -> ParsedReply:
        """The parts of a reply, up to the first of `stop`. Without `tools`, no calls are looked for."""
        text = reply.text
        for string in stop:
            text = text.partition(string)[0]
        return await self._parse(reply, text, tools or None)

    @property
    def scored(self) -> bool:
        return self.reward is not None and not self.partly_scored

    @property
    def called_roles(self) -> list[str]:
        return list(dict.fromkeys(sequence.role for sequence in self._sequences))

    def observed(self, text: str) -> str:
        """What the model is shown of a tool's result or an observation."""
        limit = self._observation_limit
        return cut_around_images(text, limit, self.chat, self.album.files) if limit else text

    def lacks_turns(self, unseen: list[Message]) -> bool:
        """If so, this remarks on it, with the messages that the model was to see next."""
        if lacks := self._turns >= self.max_turns:
            self.log.remark(f"No more replies: generator.max_turns is {self.max_turns}", unseen)
        return lacks

    def lacks_room(self, context: Context, unseen: list[Message]) -> bool:
        """If so, this remarks on it, with the messages that did not fit."""
        if lacks := len(context) >= self._limit:
            self.log.remark(
                f"No room for a reply: the context would have {len(context):,} tokens, and "
                f"generator.max_context_tokens is {self._limit:,}",
                unseen,
            )
        return lacks

    def add_score(
        self, reward: float | None, parts: Mapping[str, float], metrics: Mapping[str, float | None]
    ) -> None:
        """The reward goes to the latest turn. None adds no reward, and leaves an episode that has none unscored."""
        self.log.add_figures(parts, metrics)
        if reward is not None:
            self.reward = as_reward((self.reward or 0.0) + reward)  # the limit holds for the sum too
            if self._transitions:
                last = self._transitions[-1]
                self._transitions[-1] = replace(last, reward=last.reward + reward)

    def fail(self, error: str) -> None:
        """Whatever the task has given the episode so far is void."""
        self.error = self.error or printable(shortened(error, ERROR_CHARS))
        self.reward, self.roles = None, {}
        self.log.forget_figures()
        self._transitions = [replace(turn, reward=0.0) for turn in self._transitions]

    def require_a_reply(self) -> None:
        if not self._sequences:
            raise EpisodeError("The episode ended without a single reply from the model")

    def stop_clock(self) -> None:
        self.env_seconds += time.monotonic() - self._answered_at

    async def ask(
        self,
        context: Context,
        shown: list[Message],
        max_tokens: int | None = None,
        stop: tuple[str, ...] = (),
        role: str = "",
        introduce: Callable[[], None] = lambda: None,
    ) -> Reply:
        """`shown` are the messages in `context` that no earlier turn had.

        Calls may overlap, and each is logged when it ends. `introduce` is called just before, to remark on this one.
        """
        if self.lacks_room(context, shown):
            raise EpisodeError(
                f"The prompt has {len(context)} tokens, and generator.max_context_tokens is {self._limit}"
            )
        # The same turn gets the same seed, whichever worker plays it.
        seed = hashlib.blake2b(repr((*self._seed, self._turns)).encode(), digest_size=7).digest()
        room = self._limit - len(context)
        request = Request(
            tokens=context.tokens,
            images=self._images_of(context),
            max_tokens=min(self._settings.max_new_tokens, max_tokens or self._limit, room),
            temperature=self._temperature,
            stop_tokens=self.chat.stop_tokens,
            stop_strings=(*self._settings.stop, *stop),
            seed=int.from_bytes(seed),
            top_k=self._top_k,
            top_p=self._settings.top_p if self._top_k else 1.0,
        )
        self._turns += 1
        self.env_seconds += 0 if self._open_requests else time.monotonic() - self._answered_at
        self._open_requests += 1
        try:
            completion = await self._generate(request)
        finally:
            self._open_requests, self._answered_at = self._open_requests - 1, time.monotonic()
        text = self.chat.reply_text(completion.tokens)
        stopped = completion.tokens[-1] in request.stop_tokens or any(s in text for s in request.stop_strings)
        self._record(context, completion, role, cut_off=not stopped)
        introduce()
        self.log.add_turn(shown, text)
        if not stopped:
            limits = {
                self._settings.max_new_tokens: "generator.max_new_tokens",
                room: "generator.max_context_tokens",
            }
            cause = limits.get(request.max_tokens, "the agent's own limit")
            self.log.remark(f"The reply was cut off after {len(completion.tokens):,} tokens, by {cause}")
        return Reply(context, completion.tokens, text, stopped, len(self._transitions))

    def trajectory(self) -> Trajectory:
        return Trajectory(
            sequences=[growing.finished() for growing in self._sequences],
            reward=self.reward or 0.0,
            scored=self.scored,
            error=self.error,
            finish=self.finish if self._sequences else "done",
            turns=self._turns,
            cut_turns=sum(turn.cut_off for turn in self._transitions),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            transitions=self._transitions,
            messages=self.log.messages,
            rewards=self.log.rewards,
            metrics=self.log.metrics,
            env_seconds=self.env_seconds,
            roles=self.roles,
            replies=self.log.replies,
            notes=self.log.notes,
            remarks=self.log.remarks,
            tools=self.log.tools,
        )

    async def _extended(self, context: Context, tokens: Sequence[int], messages: list[Message]) -> Context:
        """`tokens` are what the chat template made of `messages`."""
        spans: list[ImageSpan] = []
        if names := self.chat.names_in(messages):
            tokens, spans = await run_sync(self.chat.expanded, tokens, names, self.album.files, len(context))
        return Context(context.tokens + array("i", tokens), (*context.images, *spans))

    def _images_of(self, context: Context) -> Images | None:
        if not (context.images and self.chat.processor):
            return None
        files = {span.name: self.album.files[span.name] for span in context.images}
        return Images(list(context.images), files, self.chat.processor.placeholder)

    async def _parse(self, reply: Reply, text: str, tools: list[dict[str, Any]] | None) -> ParsedReply:
        """The parser's time limit works only on the main thread."""
        return await on_main_thread(
            self.chat.read, reply.context.tokens, reply.tokens, text, tools, cut_off=not reply.stopped
        )

    async def _with_tool_names(self, reply: Reply, observations: list[Message]) -> list[Message]:
        """Some templates name the tool above its result. Results without a name answer the calls in order."""
        results = [index for index, message in enumerate(observations) if message["role"] == "tool"]
        named = list(observations)
        if any("name" not in observations[index] for index in results):
            parsed = await self._parse(reply, reply.text, [])
            for index, call in zip(results, parsed.calls or (), strict=False):
                named[index] = {"name": call.name} | named[index]
        return named

    def _record(self, context: Context, reply: Completion, role: str, *, cut_off: bool) -> None:
        spans, end = [], len(context)
        for text, count in reply.versions:
            version = WeightVersion.parse(text)
            assert version is not None  # the worker has checked the reply
            spans.append(Span(end, end := end + count, version.number))

        own = (sequence for sequence in reversed(self._sequences) if sequence.role == role)
        sequence = next((s for s in own if s.leads_to(context)), None)
        if sequence is None:
            self._sequences.append(sequence := _GrowingSequence(role))
        sequence.tokens, sequence.images = context.tokens + array("i", reply.tokens), context.images
        sequence.logprobs.extend(reply.logprobs)
        sequence.spans += spans
        sequence.kept_ids.extend(chain.from_iterable(reply.kept))
        sequence.kept_counts.extend(map(len, reply.kept))
        self._transitions.append(
            Transition(self._sequences.index(sequence), len(context), end, cut_off=cut_off)
        )
        self._prompt_tokens += len(context)
        self._cached_tokens += reply.cached_tokens
