"""The protocol between a worker and its engine: tokens in, tokens out, weights in between."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from rollout.salt import WeightVersion


class Request(Struct, frozen=True, kw_only=True):
    tokens: Sequence[int]
    max_tokens: int
    temperature: float = 1.0
    stop_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()  # the tokens that complete one are included
    salt: str | None = None
    seed: int = 0


class Completion(Struct, frozen=True, kw_only=True):
    tokens: list[int]  # a stop token is included
    logprobs: list[float]  # at the request's temperature
    labels: list[tuple[str, int]]  # each label in turn, with the number of tokens sampled under it
    cached_tokens: int = 0


class Update(Struct, frozen=True):
    label: WeightVersion
    path: str  # a folder or a URL, with a model or a LoRA adapter
    last_flush: int = -1  # flush if the engine's version is below this


class Synced(Struct, frozen=True):
    label: str  # newer than the one asked for, if another worker got there first
    paused_seconds: float = 0.0
    flushed: bool = False
    adapter: str = ""  # the name that requests must ask for


class Status(Struct, frozen=True, kw_only=True):
    id: str  # the same for all workers of one engine, until it restarts
    label: str
    dtype: str
    max_context: int
    progress: int  # grows as long as the engine gets work done
    paused: bool = False  # and not by a sync
    open_requests: int = 0  # of this worker
    note: str = ""  # what the engine chose, for the trainer to print
    warning: str = ""  # the same, for a fast path that it had to give up


class Sampler(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Sample a reply. Cancelling the call aborts the request."""


class Engine(Sampler, Protocol):
    name: str

    async def score(self, tokens: list[int]) -> tuple[list[float], str]:
        """The logprob of each token after the first, using no cached KV, and the label."""

    async def sync(self, update: Update) -> Synced:
        """Call `sync_weights`, which takes one pause. Running requests carry on afterwards."""

    async def status(self) -> Status: ...

    async def close(self) -> None: ...
