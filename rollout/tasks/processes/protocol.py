"""The messages between the worker and a task's process. Most are the calls of `boundary.py`, as data."""

import json
from array import array
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollout.engines.base import Request
from rollout.settings import WorkerSpec
from rollout.tasks.boundary import Job

PULSE_SECONDS = 0.5


class Setup(Struct):
    """What a zygote is told before it imports the task."""

    spec: WorkerSpec
    chat: dict[str, bytes]  # its files, by name
    python_path: list[str]


class Report(Struct, omit_defaults=True):
    """A line on a process's status socket. Its parent writes the last one, so that arrives even after a crash."""

    pid: int = 0
    cannot_fork: str = ""  # in place of the pid: why the system refused
    exit_code: int | None = None

    # A zygote also reports how the import went.
    import_error: str = ""
    why_not_forkable: str = ""
    has_plain_rewards: bool = False


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Play(_Message, frozen=True):
    """The worker asks for a group's trajectories."""

    job: Job


class Generate(_Message, frozen=True):
    """A process asks for a completion."""

    episode: int
    options: Request  # all but the tokens
    tokens: bytes  # as they lie in memory, which for a long context is far quicker than a list

    @classmethod
    def of(cls, episode: int, request: Request) -> "Generate":
        return cls(episode, replace(request, tokens=()), array("i", request.tokens).tobytes())

    def request(self) -> Request:
        return replace(self.options, tokens=array("i", self.tokens))


class WaitOutOutage(_Message, frozen=True):
    error: str


class Score(_Message, frozen=True):
    """A process that plays a group asks for verdicts. The worker passes the question on to a free process."""

    row: str
    submissions: str  # by `to_json`, as is the answer
    together: bool
    images: dict[str, bytes]  # the row's


Question = Play | Generate | WaitOutOutage | Score


class Pulse(_Message, frozen=True):
    """Sent every PULSE_SECONDS by a process that has work. Silence means that some call holds the GIL."""


class Retire(_Message, frozen=True):
    """The process can finish its work, but should be given no more."""

    left_running_by: str = ""  # a group whose call could not be stopped, and so may yet crash the process


class Stuck(_Message, frozen=True):
    """A call on the process's main thread has timed out and still runs, so it cannot even finish its work."""

    error: str


class Warn(_Message, frozen=True):
    text: str


Notice = Pulse | Retire | Stuck | Warn


def to_json(value: Any) -> str:
    """For what a model or a task wrote. That may hold huge integers or invalid Unicode, which MessagePack refuses."""
    return json.dumps(msgspec.to_builtins(value, enc_hook=str))


def from_json(text: str, kind: Any) -> Any:
    return msgspec.convert(json.loads(text), kind)
