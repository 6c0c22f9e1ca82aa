"""The data that crosses Redis. All of it is plain data, so nothing executable does.

An episode is one play of one prompt. Its `Trajectory` has its tokens, which are what the trainer learns from.
An `Episode` leaves the tokens out, and is what evaluation counts and people read.
"""

import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

FORMAT = 2
"""Version of everything stored in Redis, packed groups included. A process refuses a run of a later format.

Format 2 only adds fields, so the data of format 1 is read as it is.
"""

INITIAL = "initial"
"""The lineage that `Position.history` gives to version 0, from whose weights every real lineage starts."""


def new_lineage(after: str = "") -> str:
    """A new lineage id, which sorts after the id `after` even if the clock has been set back.

    An id is the time in milliseconds, as 11 hex digits, followed by 4 random ones.
    """
    millis = max(time.time_ns() // 10**6, int(after[:11] or "0", 16) + 1)
    return f"{millis:011x}{secrets.token_hex(2)}"


class Prompt(Struct, frozen=True):
    """One row in one epoch. Its ticket is its place in the run's order of prompts."""

    ticket: int
    prompt_id: str
    epoch: int
    row: str  # JSON
    task: str = ""  # the name of its source or route. Redis does not pass it on to workers
    # The files of the row's images, by name. Redis keeps those apart, so in a script's call they are empty.
    images: dict[str, bytes] = {}

    @property
    def is_evaluation(self) -> bool:
        """Training's tickets count up from 0, and evaluation's count down from -1."""
        return self.ticket < 0


class Lease(Struct, frozen=True):
    """A worker's right to produce the group for one prompt."""

    id: str
    prompt: Prompt
    lineage: str
    start_version: int
    attempt: int  # how many earlier attempts at this prompt failed or were rejected
    # How many earlier attempts ended because a task's process died while it was playing other prompts too.
    interruptions: int = 0


class Probe(Struct, frozen=True):
    """A short text, and the logprobs that a version gives to each token after the first."""

    tokens: list[int]
    logprobs: list[float]


class Weights(Struct, frozen=True):
    """A published version, and the folder or URL that holds it."""

    lineage: str
    version: int
    path: str
    probe: Probe | None = None


class Span(Struct, frozen=True, array_like=True):
    """`tokens[start:end]` were sampled by `version`."""

    start: int
    end: int
    version: int


class ImageSpan(Struct, frozen=True, array_like=True):
    """`tokens[start:end]` stand for an image. Its name is a hash of its file."""

    name: str
    start: int
    end: int


class Kept(Struct, frozen=True):
    """The tokens that top-k and top-p left the sampler to choose from, at each sampled token.

    If the first token was drawn from {5, 9} and the second from {7}, `ids` is [5, 9, 7] and `counts` is [2, 1].
    """

    ids: NDArray[np.int32]  # [sum of counts]
    counts: NDArray[np.int32]  # [sampled tokens]

    @staticmethod
    def joined(parts: "list[Kept]") -> "Kept":
        return Kept(np.concatenate([p.ids for p in parts]), np.concatenate([p.counts for p in parts]))

    def of(self, chosen: NDArray[np.bool_]) -> "Kept":
        """Only the sampled tokens where `chosen` is true."""
        return Kept(self.ids[np.repeat(chosen, self.counts)], self.counts[chosen])

    def table(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """[rows, most kept]: the ids of the sampled tokens with these indices, padded with -1."""
        starts, counts = (self.counts.cumsum() - self.counts)[rows, None], self.counts[rows, None]
        columns = np.arange(counts.max())
        return np.where(columns < counts, self.ids.take(starts + columns, mode="clip"), -1).astype(np.int64)


class TokenSequence(Struct, frozen=True):
    """Ids exactly as an engine saw them. `logprobs` has one entry for each token in `spans`."""

    tokens: NDArray[np.int32]  # [tokens]
    logprobs: NDArray[np.float32]  # [sampled tokens]
    spans: list[Span]
    arrays: dict[str, NDArray[Any]] = {}  # further values by name, each [sampled tokens, ...]
    kept: Kept | None = None  # what `logprobs` are normalised over. None: the whole vocabulary
    role: str = ""  # the name by which an agent called the model for these replies
    images: list[ImageSpan] = []

    def sampled(self) -> NDArray[np.int64]:
        """The index in `tokens` of each sampled token."""
        return np.concatenate([np.arange(span.start, span.end) for span in self.spans])

    def versions(self) -> NDArray[np.int64]:
        """The version behind each sampled token."""
        return np.repeat([s.version for s in self.spans], [s.end - s.start for s in self.spans])


class Transition(Struct, frozen=True, array_like=True):
    """One turn: the reply is `tokens[start:end]` of one of the trajectory's sequences."""

    sequence: int
    start: int
    end: int
    reward: float = 0.0
    cut_off: bool = False  # it ran out of tokens


Finish = Literal["done", "max_turns", "length"]


class Remark(Struct, frozen=True, omit_defaults=True):
    """Something that happened in an episode and that its messages do not show, such as the limit that ended it."""

    after: int  # how many of the episode's messages come before it
    text: str
    unseen: list[dict[str, Any]] = []  # messages that the model was never shown


class Trajectory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An episode with its tokens. It has one sequence, unless a turn's prompt did not extend the turn before."""

    sequences: list[TokenSequence]
    reward: float
    finish: Finish = "done"
    turns: int = 1
    cut_turns: int = 0  # turns that ran out of tokens
    prompt_tokens: int = 0  # summed over the turns' requests
    cached_tokens: int = 0  # the part of them that the engine did not compute again
    # The next four fields are empty in groups that the first release stored.
    transitions: list[Transition] = []
    messages: list[dict[str, Any]] = []
    rewards: dict[str, float] = {}  # the parts of `reward` by name, before weighting
    metrics: dict[str, float] = {}
    env_seconds: float = 0.0  # the part of the episode that was not spent waiting for the engine
    scored: bool = True  # whether `reward` is the task's
    preset: bool = False  # whether `reward` is `env.unfinished_reward`
    error: str = ""  # why the task failed on it
    roles: dict[
        str, float | None
    ] = {}  # each role's own reward, if it has roles. One with None is not trained
    replies: list[int] = []  # the index in `messages` of each turn's reply
    notes: dict[str, str] = {}
    remarks: list[Remark] = []
    tools: list[dict[str, Any]] = []  # the schemas that its opening showed

    @property
    def role_rewards(self) -> dict[str, float | None]:
        """The reward of each role that made a call. In an episode with no `roles`, that is the episode's own."""
        return {one.role: self.roles.get(one.role, self.reward) for one in self.sequences}

    def of_role(self, role: str, reward: float) -> "Trajectory":
        """The role's replies alone, as an episode whose only reward comes at its end."""
        own = [index for index, sequence in enumerate(self.sequences) if sequence.role == role]
        turns = [
            replace(turn, sequence=own.index(turn.sequence), reward=0.0)
            for turn in self.transitions
            if turn.sequence in own
        ]
        return replace(
            self,
            sequences=[self.sequences[index] for index in own],
            reward=reward,
            transitions=turns,
            turns=len(turns),
            cut_turns=sum(turn.cut_off for turn in turns),
        )

    @property
    def unfinished(self) -> bool:
        return self.finish != "done"

    @property
    def truncated(self) -> bool:
        return self.cut_turns > 0 or self.finish == "length"


class Group(Struct, frozen=True, kw_only=True):
    """The trajectories of one prompt, from one engine, under one salt."""

    ticket: int
    prompt_id: str
    epoch: int
    lineage: str
    start_version: int
    salt: str | None
    worker: str
    trajectories: list[Trajectory]
    dtype: str = "float32"  # the less precise of the published weights' dtype and the engine's
    started_at: float = 0.0  # Unix time on the worker
    seconds: float = 0.0
    # Whether each version that sampled the group was first read back from the engine.
    weights_proved: bool = False
    # Whether the engine's counts of cached tokens showed that the group began on no KV from earlier versions.
    cache_proved: bool = False
    # Episodes that failed, or on which the task abstained. Their `reward` means nothing, and they are not trained on.
    unscored: list[Trajectory] = []
    # The files of its sequences' images, by name. Redis keeps those apart, so there they are empty.
    images: dict[str, bytes] = {}

    @property
    def played(self) -> list[Trajectory]:
        return [*self.trajectories, *self.unscored]

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for trajectory in self.trajectories for sequence in trajectory.sequences]

    def by_role(self) -> dict[str, list[Trajectory]]:
        """What is trained on. Each list has a baseline of its own. A group with no roles has one list."""
        if not any(one.roles for one in self.trajectories):
            return {"": self.trajectories}
        parts = defaultdict(list)
        for one in self.trajectories:
            for role, reward in one.role_rewards.items():
                if reward is not None:
                    parts[role].append(one.of_role(role, reward))
        return parts

    @property
    def salt_text(self) -> str:
        return self.salt or "none"

    @property
    def end_version(self) -> int:
        versions = (sequence.spans[-1].version for one in self.played for sequence in one.sequences)
        return max(versions, default=self.start_version)


class Episode(Struct, frozen=True, kw_only=True):
    """An episode's messages and rewards, without its tokens. It is a line of the run folder's `episodes/`."""

    step: int  # the step that trained on it, or after which it was evaluated
    prompt_id: str
    task: str  # the name of the prompt's source or route
    messages: list[dict[str, Any]]
    reward: float | None  # None if it has no score, and so was not trained on
    rewards: dict[str, float]  # unweighted, by function. A function that abstained is absent
    turn_rewards: list[float]  # one for each reply. They add up to `reward`
    metrics: dict[str, float]
    finish: str
    sample: int = 0  # its place in its group
    scored: bool = True  # whether `reward` is the task's. It is not if a limit ended the episode first
    preset: bool = False  # whether `reward` is `env.unfinished_reward`
    error: str = ""  # why the task failed on it
    truncated: bool = False  # whether it ran out of tokens
    row: dict[str, Any] = {}
    notes: dict[str, str] = {}  # text from the task, such as a test's log
    remarks: list[Remark] = []
    replies: list[int] = []  # the index in `messages` of each reply that the model sampled
    reply_roles: list[str] = []  # the role of each of those, if the episode has several or gives them rewards
    roles: dict[str, float | None] = {}  # each role's reward, or None if it was not trained
    cut_off: list[int] = []  # those of `replies` that ran out of tokens
    tools: list[dict[str, Any]] = []
    contexts: int = 1  # how many token sequences it was trained on as
    images: dict[str, bytes] = {}  # a small JPEG of each image that its messages name

    @property
    def rank(self) -> float:
        """A key that sorts episodes from the worst to the best. Those with no score come first."""
        return -math.inf if self.reward is None else self.reward


def episodes_of(group: Group) -> list[Episode]:
    """They lack the step, the task and the row, which `in_run` adds."""
    return [
        Episode(
            step=0,
            prompt_id=group.prompt_id,
            task="",
            messages=trajectory.messages,
            reward=trajectory.reward if sample < len(group.trajectories) else None,
            rewards=trajectory.rewards,
            turn_rewards=[transition.reward for transition in trajectory.transitions],
            metrics=trajectory.metrics,
            finish=trajectory.finish,
            sample=sample,
            scored=trajectory.scored,
            preset=trajectory.preset,
            error=trajectory.error,
            truncated=trajectory.truncated,
            notes=trajectory.notes,
            remarks=trajectory.remarks,
            replies=trajectory.replies,
            cut_off=[
                n for n, turn in zip(trajectory.replies, trajectory.transitions, strict=False) if turn.cut_off
            ],
            tools=trajectory.tools,
            contexts=len(trajectory.sequences),
            reply_roles=[trajectory.sequences[turn.sequence].role for turn in trajectory.transitions]
            if trajectory.roles or len(trajectory.role_rewards) > 1
            else [],
            roles=trajectory.roles,
        )
        for sample, trajectory in enumerate(group.played)
    ]


def in_run(episodes: list[Episode], step: int, prompt: Prompt) -> list[Episode]:
    """Adds what only the trainer knows, or what would be a waste to send it."""
    row = msgspec.json.decode(prompt.row)
    return [replace(episode, step=step, task=prompt.task, row=row) for episode in episodes]


def names_only(images: dict[str, bytes]) -> dict[str, bytes]:
    return dict.fromkeys(images, b"")


def image_keys(images: dict[str, bytes]) -> dict[str, bytes]:
    """The files by their keys in Redis, after the run's prefix."""
    return {f"image:{name}": file for name, file in images.items()}


class Piece(Struct, frozen=True):
    source: Literal["prompt", "model", "environment"]
    text: str
    version: int | None = None  # the version that sampled it, if its source is the model


class DecodedTrajectory(Struct, frozen=True):
    """A trajectory's tokens as text. It is a line of samples.jsonl, and Redis has the newest for the status."""

    step: int
    prompt_id: str
    salt: str
    start_version: int
    reward: float
    rewards: list[float]  # those of its whole group
    finish: str
    pieces: list[Piece]
    omitted: int = 0  # how many further pieces were left out
    unscored: int = 0  # how many further episodes of its group have no reward


SkipReason = Literal["error", "stale", "zero_variance", "rested"]


class Skip(Struct, frozen=True):
    """A prompt that will not be trained on in this epoch."""

    ticket: int
    prompt_id: str
    epoch: int
    reason: SkipReason
    error: str = ""


class Position(Struct, frozen=True):
    """Where a run stands after `step`: enough to rebuild all that Redis needs to hold."""

    step: int = 0
    next_ticket: int = 0
    open: tuple[int, ...] = ()  # the tickets that were issued, and are neither trained nor skipped
    history: dict[str, int] = msgspec.field(default_factory=lambda: {INITIAL: 0})
    """Each lineage that led to these weights, with the last version that it contributed.

    If lineage "a" was rolled back to its version 4 and "b" went on to step 7, this is {INITIAL: 0, "a": 4, "b": 7}.
    """
    resting: dict[str, int] = {}  # by a prompt's id, how many more of its epochs it sits out


class Batch(Struct, frozen=True):
    """The groups for one step, and the prompts given up since the step before."""

    groups: list[Group]
    skipped: list[Skip]
    position: Position

    @property
    def step(self) -> int:
        return self.position.step


class WorkerReport(Struct, kw_only=True):
    """What a worker says of itself with each heartbeat. Counts are since it started."""

    name: str
    engine: str = ""  # the engine's name or URL, for display
    version: int | None = None
    groups: int = 0
    sampled_tokens: int = 0
    paused_seconds: float = 0.0
    probe_seconds: float = 0.0
    tokens_per_second: float = 0.0  # over the last few versions
    busy: float = 0.0  # the part of that time in which it had a group to play
    # The trainer prints the next four, each text once.
    note: str = ""
    warning: str = ""
    task_warnings: list[str] = []  # all so far, since the trainer reads a report only once a step
    sync_warning: str = ""
    proof_seconds: float = 0.0  # the part of the pauses spent reading weights back
    # The path of the newest weights at the time that its engine went to sleep. It is empty while the engine is awake.
    asleep_at: str = ""


class WorkerState(Struct, frozen=True):
    report: WorkerReport
    silent_ms: int
    running: int
    loading: str = ""  # the path of the weights that it is loading, which must not be deleted


_DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype("<i4"),
    2: np.dtype("<f4"),
    3: np.dtype("<i8"),
    4: np.dtype("?"),
    5: np.dtype("<f8"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# An array of several dimensions has this code, and holds its shape and its values as a flat array.
_SHAPED = 0


def _pack_array(array: NDArray[Any]) -> msgspec.msgpack.Ext:
    if array.dtype not in _CODES:
        raise TypeError(f"An array must have one of the dtypes {', '.join(map(str, _CODES))}")
    flat = msgspec.msgpack.Ext(_CODES[array.dtype], np.ascontiguousarray(array).reshape(-1).data)
    if array.ndim == 1:
        return flat
    return msgspec.msgpack.Ext(_SHAPED, msgspec.msgpack.encode((array.shape, flat)))


def _unpack_array(code: int, data: memoryview) -> Any:
    if code == _SHAPED:
        shape, flat = msgspec.msgpack.decode(data, ext_hook=_unpack_array)
        return flat.reshape(shape)
    return np.frombuffer(data, _DTYPES[code])


encode_arrays = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode
"""MessagePack, for a message that holds NumPy arrays."""


def array_decoder(kind: Any) -> Callable[[bytes | memoryview], Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_unpack_array, dec_hook=lambda _, array: array).decode


_decode_groups = array_decoder(tuple[int, list[Group]])


def pack_groups(groups: list[Group]) -> bytes:
    return encode_arrays((FORMAT, groups))


def unpack_groups(data: bytes) -> list[Group]:
    """The arrays in the result are read-only views of `data`."""
    version, groups = _decode_groups(data)
    if version > FORMAT:
        raise msgspec.DecodeError(f"the groups have format {version}, and this release reads up to {FORMAT}")
    return list(groups)
