"""The protocol between a worker and its engine: tokens in, tokens out, weights in between."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from rollout.salt import WeightVersion


class Request(Struct, frozen=True, kw_only=True):
    tokens: Sequence[int]
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    stop_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()  # the tokens that complete one are included
    salt: str | None = None
    seed: int = 0
    top_k: int = 0  # draw from only the most likely tokens. 0: from all
    # Of those, draw from the fewest that have this share of their probability. It needs `top_k`.
    # If that is `TOP_P_CAP`, the share is of the whole vocabulary's probability.
    top_p: float = 1.0
    # Served before all that are not urgent, and in their place if the engine is full. Commits wait for our checks.
    urgent: bool = False


class Completion(Struct, frozen=True, kw_only=True):
    tokens: list[int]  # a stop token is included
    logprobs: list[float]  # at the request's temperature, or at 1 if that is 0
    labels: list[tuple[str, int]]  # each weight version as text, and how many tokens in a row it sampled
    cached_tokens: int = 0
    # With `top_k`, what each token was drawn from. Its logprob is normalised over those.
    kept: list[list[int]] = []


class Update(Struct, frozen=True):
    label: WeightVersion
    path: str  # a folder or a URL, with a model or a LoRA adapter
    last_flush: int = -1  # flush if the engine's version is below this
    prove: bool = True  # read the weights back. Without that they are always loaded whole


class Synced(Struct, frozen=True):
    label: str  # newer than the one asked for, if another worker got there first
    paused_seconds: float = 0.0
    flushed: bool = False
    adapter: str = ""  # the LoRA adapter that requests must name, if there is one
    proved: bool = False  # the weights under `label` were read back, and found right
    proof_seconds: float = 0.0  # the part of the pause that this took
    repaired: str = ""  # what was wrong, if the weights had to be loaded a second time


class Status(Struct, frozen=True, kw_only=True):
    id: str  # the same for all workers of one engine, until it restarts
    label: str
    dtype: str
    max_context: int
    progress: int  # grows as long as the engine gets work done, fetching weights included
    cache_block: int | None = None  # tokens in a block of the prefix cache. 0: no such cache. None: unknown
    evicts: bool = True  # False if it is known to have evicted no KV since its last flush
    paused: bool = False  # it was left paused, with no sync under way
    asleep: bool = False  # it has given its GPU memory back, and serves nothing until the next sync
    open_requests: int = 0  # of this worker
    note: str = ""  # what the engine chose, for the trainer to print
    warning: str = ""  # why it gave up a fast path, also for the trainer to print


class Sampler(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Sample a reply. Cancelling the call aborts the request."""


class Engine(Sampler, Protocol):
    name: str

    async def score(self, tokens: list[int]) -> tuple[list[float], str]:
        """The logprob of each token after the first, using no cached KV, and the label. It is always urgent."""

    async def sync(self, update: Update) -> Synced:
        """Load and prove new weights through `sync.sync_weights`. Running requests pause once, and then carry on."""

    async def sleep(self) -> None:
        """Give the GPU's memory back until the next sync. The weights wait on the host, and all KV is forgotten."""

    async def status(self) -> Status: ...

    async def close(self) -> None: ...
