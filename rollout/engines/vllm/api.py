"""The messages of the routes that `rollout.vllm_server` adds to vLLM."""

from typing import Any, Literal

from msgspec import Struct

from buffer.errors import ConfigError, SaltstreamError
from rollout.engines.base import Status, Update
from rollout.errors import EngineTaken, EngineUnavailable, StoreUnavailable, WeightsUnreadable, WrongWeights

# Our routes are under /inference, so that vLLM's --api-key guards them.
CONTROL = "/inference/v1/saltstream"

# vLLM hashes an adapter's name and path into its cache blocks. Requests therefore always give this
# name and path, whatever the version, or a later turn would lose its prefix at each sync.
ADAPTER, ADAPTER_ID = "saltstream", 2**20

ENTRY = "vllm.entrypoints.launchers.api_server.entry"
SCHEDULER = "rollout.engines.vllm.scheduler.build"

Reason = Literal[
    "taken", "unreadable", "unreachable", "wrong_model", "wrong_flags", "wrong_weights", "failed"
]
_ERRORS: dict[Reason, type[SaltstreamError]] = {
    "taken": EngineTaken,
    "unreadable": WeightsUnreadable,
    "unreachable": StoreUnavailable,
    "wrong_model": ConfigError,
    "wrong_flags": ConfigError,
    "wrong_weights": WrongWeights,
    "failed": EngineUnavailable,
}


def lora_flags(rank: int) -> list[str]:
    """The flags that let a server hold an adapter of this rank. vLLM accepts only a few values for the largest rank."""
    room = next((size for size in (8, 16, 32, 64, 128, 256, 320) if size >= rank), 512)
    return ["--enable-lora", "--max-lora-rank", str(room)]


class ServerUser(Struct, frozen=True):
    """The worker that makes a call. Its run has the server to itself until `lease_s` after its workers' last call."""

    run_id: str
    run_name: str
    worker: str
    lease_s: float


class SyncCall(Struct, frozen=True):
    caller: ServerUser
    update: Update


class ServerStatus(Struct, frozen=True):
    status: Status
    missing_flags: list[str]
    # The most logprobs that a request may ask for at each sampled token.
    max_logprobs: int
    vocabulary: int
    # Whether urgent requests go ahead of episodes.
    urgent_first: bool


class Refusal(Struct, frozen=True):
    refused: Reason
    message: str

    def as_error(self, where: str) -> SaltstreamError:
        return _ERRORS[self.refused](f"{where} {self.message}")


class Refused(Exception):
    """Raised inside the server, which then sends `refusal` to the worker."""

    def __init__(self, reason: Reason, message: str) -> None:
        self.refusal = Refusal(reason, message)


class RankReply(Struct, frozen=True):
    """What one of the server's model workers returns from a step of a sync."""

    result: Any = None
    refusal: Refusal | None = None
