"""The messages of the routes that `rollout.vllm_server` adds to vLLM."""

from typing import Literal

from msgspec import Struct

from buffer.errors import ConfigError, SaltstreamError
from rollout.engines.base import Status, Update
from rollout.errors import EngineTaken, EngineUnavailable, WeightsUnreadable

CONTROL = "/inference/v1/saltstream"  # under /inference, so that --api-key guards it

Reason = Literal["taken", "unreadable", "wrong_model", "failed"]
_ERRORS: dict[Reason, type[SaltstreamError]] = {
    "taken": EngineTaken,
    "unreadable": WeightsUnreadable,
    "wrong_model": ConfigError,
    "failed": EngineUnavailable,
}


class Caller(Struct, frozen=True):
    """Who is asking. A run holds a server until `lease_s` after its workers' last call."""

    run_id: str
    run_name: str
    worker: str
    lease_s: float


class SyncCall(Struct, frozen=True):
    caller: Caller
    update: Update


class ServerStatus(Struct, frozen=True):
    status: Status
    missing_flags: list[str] = []


class Refusal(Struct, frozen=True):
    refused: Reason
    message: str

    def as_error(self, where: str) -> SaltstreamError:
        return _ERRORS[self.refused](f"{where} {self.message}")
