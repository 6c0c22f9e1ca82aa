"""The worker's side of the buffer: heartbeats, claims and commits."""

import secrets
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from buffer.client.activity import Activity
from buffer.client.connection import RedisConnection, check_format
from buffer.client.evaluation import Score
from buffer.errors import GroupTooLarge, SaltstreamError
from buffer.messages import (
    FORMAT,
    Group,
    Lease,
    Weights,
    WorkerReport,
    episodes_of,
    image_keys,
    names_only,
    pack_groups,
)
from buffer.policy import scored_alike
from buffer.settings import RedisSettings
from buffer.text import printable, shortened
from buffer.waiting import keep_trying

T = TypeVar("T")

PREVIEW_CHARS = 240
ERROR_CHARS = 4000
COMMITS_AT_ONCE = 16
# Every Redis takes this many bytes in one value, however it is set up.
ALWAYS_FITS = 2**20


class RunView(Struct, frozen=True):
    """The run as one heartbeat saw it.

    Workers act on this state, and events only wake them. So a worker that joins late, lags or loses its
    connection never has to replay a stream, which may have been trimmed.
    """

    format: int = FORMAT
    run_id: str = ""
    spec: str = ""  # the workers' settings, as JSON
    weights: Weights | None = None
    last_flush: int = -1  # the newest version that came with a flush
    # Whether engines that take turns with the trainer must give it their memory until the next version.
    sleep: bool = False
    finished: str = ""  # the id of the run_finished event, if there is one
    trainer_live: bool = False
    lease_s: float = RedisSettings().lease_s
    timeout_s: float = RedisSettings().timeout_s
    leases: frozenset[str] = frozenset()  # the leases that Redis says this worker holds
    cursors: dict[str, str] = {}


class Claim(Struct, frozen=True):
    leases: list[Lease] = []
    retry_s: float | None = None  # when to ask again for slots that are kept for other workers


class _Commit(Struct, eq=False):
    blobs: dict[str, bytes]  # by key
    args: dict[str, Any]
    accepted: bool | None = None


class Producer:
    def __init__(self, url: str, run: str, name: str) -> None:
        self.connection = RedisConnection(url, run, "worker")
        self.report = WorkerReport(name=name)
        self.activity = Activity()
        self.engine_id = ""  # while this is set, the worker has a share of new slots
        self.view = RunView()
        self.held: dict[str, anyio.CancelScope] = {}
        """A scope for the work under each lease. It is cancelled if Redis takes the lease away."""
        self._loading = ""
        self._warnings_sent = 0
        # A heartbeat gives back any lease that is not in `held`, so it must not overlap with a claim.
        self._lease_lock = anyio.Lock()
        # Limiting the writes at a time leaves connections free for heartbeats.
        self._writers = anyio.Semaphore(8)
        self._delivering = anyio.Lock()
        self._outbox: list[_Commit] = []

    async def beat(self, *, pin: bool = False) -> RunView:
        """Renew every lease and refresh `view`.

        From `pin` until `unpin` the worker counts as loading the newest weights. They are kept on disk, and its
        share of new slots is kept for it.
        """
        async with self._lease_lock:
            held = dict(self.held)
            self.activity.fill_in(self.report)
            warnings = len(self.report.task_warnings)
            view = await self._call(
                "beat",
                RunView,
                engine_id=self.engine_id,
                loading="newest" if pin else self._loading,
                report=msgspec.json.encode(self.report).decode(),
            )
            check_format(view.format)
            if pin and view.weights:
                self._loading = view.weights.path
            self.view, self._warnings_sent = view, warnings
        for lost in held.keys() - view.leases:
            held[lost].cancel()
        # A lease that only Redis knows of is from a claim whose reply never arrived.
        for unknown in view.leases - held.keys():
            await self.give_back(unknown)
        return view

    def unpin(self) -> None:
        self._loading = ""

    async def wait(self, view: RunView) -> None:
        """Block until there is an event or a prompt that `view` has not seen, or a heartbeat is due."""
        await self.connection.wait(view.cursors, view.lease_s / 5)

    async def claim(self, lineage: str, version: int, want: int) -> Claim:
        """Lease up to `want` prompts for an engine that is serving `version`."""

        async def attempt() -> bytes:
            args = {"lineage": lineage, "version": version, "want": want, "nonce": secrets.token_hex(6)}
            worker = {"worker": self.report.name, "loading": self._loading}
            return await self.connection.call("claim", worker | args)

        async with self._lease_lock:
            claim = msgspec.json.decode(await keep_trying(attempt, self.view.timeout_s), type=Claim)
            self.held |= {lease.id: anyio.CancelScope() for lease in claim.leases}
        return claim

    async def with_images(self, lease: Lease) -> Lease | None:
        """The lease with the files of its prompt's images. None if Redis has lost one since the claim."""
        fetch = partial(self.connection.fetch_images, lease.prompt.images)
        files = await keep_trying(fetch, self.view.timeout_s)
        return None if files is None else replace(lease, prompt=replace(lease.prompt, images=files))

    async def commit(
        self, lease: Lease, group: Group, preview: str = "", replace_on: str | None = None
    ) -> bool:
        """Add a group to the buffer, or report its score. False means that the lease is gone."""
        # New warnings are sent first. Otherwise this group could end the run before the trainer has seen them.
        if len(self.report.task_warnings) > self._warnings_sent:
            await self.beat()
        rewards = [trajectory.reward for trajectory in group.trajectories]
        names: dict[str, Any] = {"ticket": lease.prompt.ticket, "lease": lease.id}
        new_images = {name: file for name, file in group.images.items() if name not in lease.prompt.images}
        if lease.prompt.is_evaluation:
            score = Score(lease.prompt.ticket, rewards, group.start_version, group.end_version)
            names["summary"] = msgspec.json.encode(score).decode()
            whole = msgspec.json.encode(
                replace(score, episodes=episodes_of(group), images=new_images)
            ).decode()
            await self._check_size(len(msgspec.json.encode(names | {"score": whole})))
            async with self._writers:
                accepted = await self._call("score", bool, score=whole, **names)
        else:
            args = names | {
                "lineage": lease.lineage,
                "end_version": group.end_version,
                "images": " ".join(group.images),
                "flat": scored_alike(group, replace_on),
                "unscored": len(group.unscored),
                "fields": [str(part) for field in _entry(group, preview).items() for part in field],
            }
            tokens = pack_groups([replace(group, images=names_only(group.images))])
            blobs = {f"tokens:{lease.id}": tokens} | image_keys(new_images)
            await self._check_size(max(map(len, blobs.values())))
            accepted = await self._deliver(_Commit(blobs, args))
        self.held.pop(lease.id, None)
        return accepted

    async def _check_size(self, size: int) -> None:
        if size <= ALWAYS_FITS:
            return
        most = await keep_trying(self.connection.largest_value, self.view.timeout_s)
        if size > most:
            raise GroupTooLarge(
                f"The group takes {size / 1e6:.1f} MB, and Redis's proto-max-bulk-len is {most / 1e6:.1f} MB. "
                "Raise that, or lower generator.top_k, generator.n_samples_per_prompt or generator.max_new_tokens"
            )

    async def _deliver(self, commit: _Commit) -> bool:
        """Send a commit. Those that queue up during one round trip are sent together in the next."""
        self._outbox.append(commit)
        try:
            async with self._delivering:
                while commit.accepted is None:
                    commits = [other for other in self._outbox if other.accepted is None][:COMMITS_AT_ONCE]
                    blobs = {key: blob for other in commits for key, blob in other.blobs.items()}
                    verdicts = await self._call("commit", list[bool], blobs, groups=[p.args for p in commits])
                    for other, accepted in zip(commits, verdicts, strict=True):
                        other.accepted = accepted
                return commit.accepted
        finally:
            self._outbox.remove(commit)

    async def give_back(
        self,
        lease_id: str,
        kind: Literal["returned", "interrupted", "rejected", "failed"] = "returned",
        error: str = "",
    ) -> None:
        """Have a prompt issued again. Only `failed` uses one of its retries."""
        async with self._writers:
            await self._call("give_back", dict, lease=lease_id, kind=kind, error=_clip(error))
        self.held.pop(lease_id, None)

    async def note_error(self, kind: Literal["unscored", "outage"], prompt_id: str, error: str) -> None:
        """Record an error for the trainer's output and the status, without giving a prompt back."""
        async with self._writers:
            await self._call("note_error", dict, kind=kind, prompt_id=prompt_id, error=_clip(error))

    async def leave(self, error: str = "", *, suspect: bool = False) -> None:
        """Return every lease and the share of new slots. It is tried once, since they would expire anyway.

        `suspect` means that one of the prompts may have caused `error`.
        """
        self.engine_id = self._loading = ""
        self.held.clear()
        with anyio.move_on_after(2, shield=True), suppress(SaltstreamError):
            await self.connection.call(
                "leave", {"worker": self.report.name, "error": _clip(error), "suspect": suspect}
            )

    async def _call(self, op: str, reply: type[T], blobs: dict[str, bytes] | None = None, **args: Any) -> T:
        args["worker"] = self.report.name
        raw = await keep_trying(lambda: self.connection.call(op, args, blobs), self.view.timeout_s)
        return msgspec.json.decode(raw, type=reply)


def _entry(group: Group, preview: str) -> dict[str, object]:
    """The fields of a group's stream entry, written for people."""
    trajectories = group.trajectories
    return {
        "salt": group.salt_text,
        "start_version": group.start_version,
        "end_version": group.end_version,
        "rewards": "[" + ", ".join(f"{t.reward:.6g}" for t in trajectories) + "]",
        "unscored": len(group.unscored),
        "turns": [t.turns for t in trajectories],
        "tokens": sum(len(sequence.tokens) for sequence in group.sequences),
        "prompt_tokens": sum(t.prompt_tokens for t in trajectories),
        "cached_tokens": sum(t.cached_tokens for t in trajectories),
        "env_seconds": f"{max(t.env_seconds for t in trajectories):.3f}",
        "worker": group.worker,
        "preview": printable(" ".join(preview.split())[:PREVIEW_CHARS]),
    }


def _clip(error: str) -> str:
    return printable(shortened(error, ERROR_CHARS))
