"""The settings that govern the buffer."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

RUN_NAME = r"\A[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}\Z"
# The environment variable that can hold the URL of Redis, which keeps its password off the command line.
REDIS_URL = "SALTSTREAM_REDIS_URL"
CONNECT_SECONDS = 20.0
MAX_SECONDS = 1e7

Positive = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of the config file. Each field is annotated with its bounds, and last with one line of help."""


class RedisSettings(Settings, frozen=True, kw_only=True):
    url: Annotated[
        str | None, "The Redis to use. Unset: $SALTSTREAM_REDIS_URL, or else start a private one."
    ] = None
    lease_s: Annotated[
        float, Meta(ge=0.5, le=MAX_SECONDS), "Silence after which a process counts as dead."
    ] = 10.0
    timeout_s: Annotated[Seconds, "How long a Redis outage may last during a run."] = 300.0
    history: Annotated[Positive, "Entries that each stream keeps, at least."] = 1000


class FullyAsyncSettings(Settings, frozen=True, kw_only=True):
    max_staleness_steps: Annotated[
        int, Meta(ge=0, le=10**6), "Most versions between a group's start and its training."
    ] = 0
    enabled: Annotated[bool | None, "Take the async path. Unset: true if the bound is above 0."] = None
    clear_kv_cache_on_weight_sync: Annotated[
        bool, "Flush KV at each sync when async. Synchronous training always does."
    ] = False
    pace: Annotated[bool, "Start groups only as early as is needed to keep the trainer busy."] = True
    on_stale: Annotated[Literal["wait", "requeue", "drop"], "What to do with a group about to be late."] = (
        "wait"
    )

    @property
    def is_async(self) -> bool:
        return self.max_staleness_steps > 0 if self.enabled is None else self.enabled


class Rules(Struct, frozen=True, kw_only=True):
    """What the buffer enforces in one run."""

    steps: int
    batch_size: int
    fully_async: FullyAsyncSettings = FullyAsyncSettings()
    retries: int = 2
    replacements: int = 0  # how many groups with equal rewards one step may skip
    rest_epochs: int = 0  # how many epochs the prompt of such a group sits out
    replace_on: str | None = None  # the named reward that those two look at, and not the total
    redis: RedisSettings = RedisSettings()
