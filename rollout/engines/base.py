"""The protocol between a worker and its engine: tokens in, tokens out, and new weights in between.

An engine reports a version as the text of a `WeightVersion`. Other text means that it serves no run's weights.
`Update`, `Synced` and `Status` also travel to and from vLLM servers, as JSON in which the version's key is "label".
"""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, field

from buffer.messages import ImageSpan
from rollout.salt import WeightVersion


class Images(Struct, frozen=True):
    """The images among a request's tokens."""

    spans: list[ImageSpan]
    files: dict[str, bytes]  # by name
    placeholder: int  # the one token that a chat template writes for a whole span


class Request(Struct, frozen=True, kw_only=True):
    tokens: Sequence[int]
    max_tokens: int
    # A temperature of 0 is greedy.
    temperature: float = 1.0
    stop_tokens: tuple[int, ...] = ()
    # The reply includes the tokens that complete a stop string.
    stop_strings: tuple[str, ...] = ()
    salt: str | None = None
    seed: int = 0
    # Draw from only this many of the likeliest tokens. With 0, draw from all.
    top_k: int = 0
    # Of those tokens, draw from the fewest that hold this share of their probability. This needs `top_k`.
    # If `top_k` is `TOP_P_CAP`, the share is of the whole vocabulary's probability.
    top_p: float = 1.0
    # An urgent request is served first, and displaces another if the engine is full. The checks after a sync are
    # urgent, because no group is committed until they end.
    urgent: bool = False
    images: Images | None = None


class Completion(Struct, frozen=True, kw_only=True):
    # The tokens include the stop token, if one ended the reply.
    tokens: list[int]
    # The logprobs are at the request's temperature, or at 1 if the request was greedy.
    logprobs: list[float]
    # Each version, and how many tokens in a row it sampled. After a sync in mid-reply, this might be
    # [("run:a:3", 20), ("run:a:4", 7)].
    versions: list[tuple[str, int]]
    cached_tokens: int = 0
    # With `top_k`, these are the ids that each token was drawn from. Its logprob is normalised over them.
    kept: list[list[int]] = []


class Update(Struct, frozen=True):
    """Asks an engine to serve a version."""

    version: WeightVersion = field(name="label")
    # A folder or a URL that holds a model or a LoRA adapter.
    path: str
    # The engine flushes its cache if the number of its present version is below this.
    last_flush: int = -1
    # Whether to read the weights back after loading them. Without that check they are always loaded whole.
    prove: bool = True


class Synced(Struct, frozen=True):
    """An engine's answer to an `Update`."""

    # This is newer than the version that was asked for, if another worker of the engine got there first.
    version: str = field(name="label")
    paused_seconds: float = 0.0
    flushed: bool = False
    # The LoRA adapter that requests must name, if there is one.
    adapter: str = ""
    # Whether the weights were read back and found right, and how much of the pause that took.
    proved: bool = False
    proof_seconds: float = 0.0
    # What was wrong, if the weights had to be loaded a second time.
    repaired: str = ""


class Status(Struct, frozen=True, kw_only=True):
    # All workers of one engine see the same id, until the engine restarts.
    id: str
    version: str = field(name="label")
    dtype: str
    max_context: int
    # This count grows as long as the engine gets any work done, which includes fetching weights.
    progress: int
    # The tokens in a block of the prefix cache. It is 0 if there is no such cache, and None if that is not known.
    cache_block: int | None = None
    # False if the engine is known to have evicted no KV since its last flush.
    evicts: bool = True
    # Whether the engine was left paused, with no sync under way.
    paused: bool = False
    # Whether the engine has given its GPU memory back. It then serves nothing until the next sync.
    asleep: bool = False
    # Only this worker's requests are counted.
    open_requests: int = 0
    # The trainer prints these two: what the engine chose to run with, and why it gave up a fast path.
    note: str = ""
    warning: str = ""


class Sampler(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Sample a reply. Cancelling the call aborts the request."""


class Engine(Sampler, Protocol):
    name: str

    async def score(self, tokens: list[int]) -> tuple[list[float], str]:
        """The logprob of each token after the first, and the version that computed them.

        The request is urgent, and uses no cached KV.
        """

    async def sync(self, update: Update) -> Synced:
        """Load and prove new weights through `sync.sync_weights`. Running requests pause once, and then carry on."""

    async def sleep(self) -> None:
        """Give the GPU's memory back until the next sync. The weights wait on the host, and all KV is forgotten."""

    async def status(self) -> Status: ...

    async def close(self) -> None: ...
