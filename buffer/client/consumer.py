"""The trainer's side of the buffer. It issues prompts, takes batches and announces versions.

The trainer is the authority. It knows which tickets are open and which version is current, so
starting a run, resuming one and repairing a Redis that lost data are one operation: `restore`.
"""

import logging
from collections.abc import Callable, Iterable

import anyio
import msgspec
from msgspec import Struct

from buffer import policy
from buffer.client.connection import RedisConnection
from buffer.client.evaluation import Score, evaluate
from buffer.client.pacing import Pacer
from buffer.client.session import RedisOutOfSync, Session
from buffer.errors import SaltstreamError
from buffer.messages import (
    FORMAT,
    Batch,
    DecodedTrajectory,
    Position,
    Prompt,
    Skip,
    SkipReason,
    Weights,
    WorkerState,
    unpack_groups,
)
from buffer.policy import Cohort
from buffer.settings import Rules
from buffer.waiting import Reminder

log = logging.getLogger(__name__)


class Overview(Struct, frozen=True):
    workers: list[WorkerState] = []
    counts: dict[str, int] = {}  # attempts that ended without a trained group, by cause
    newest: tuple[str, int] = ("", 0)  # the latest lineage and version that Redis or an engine has seen


class _Survey(Struct):
    """How many of the open tickets are in each state. A survey loads no tokens."""

    pending: int
    workers: int
    cursors: dict[str, str]
    ready: list[Cohort] = []
    running: list[Cohort] = []
    skipped: list[tuple[int, SkipReason, str]] = []
    all_alike: list[int] = []  # the skipped tickets whose whole group scored, and scored alike
    errors: list[tuple[str, str, str, str]] = []  # entry id, worker, prompt id, text
    newest: tuple[str, int] = ("", 0)  # as in Overview
    leases_lost: bool = False
    load_seconds: float = 0.0  # from the publishing of a version until an engine last finished loading one

    def __str__(self) -> str:
        ready, running = _total(self.ready), _total(self.running)
        oldest = f" (oldest from version {self.running[0].start_version})" if running else ""
        return f"{ready} groups ready, {running} in flight{oldest}, {self.workers} live workers"


class _Reply(Struct):
    kept: int = 0
    last_error: str = ""
    keys: list[str] = []


def _total(cohorts: list[Cohort]) -> int:
    return sum(cohort.size for cohort in cohorts)


class Consumer:
    """Call `acquire`, keep `keep_alive` running, `start`, then `next_batch` and `publish` by turns.

    `prompt_at` gives the prompt for each ticket from 0 up, and must always give the same one.
    """

    def __init__(self, url: str, run: str, rules: Rules, prompt_at: Callable[[int], Prompt]) -> None:
        self.connection = RedisConnection(url, run, "trainer")
        self._rules = rules
        self._prompt_at = prompt_at
        self._pacer = Pacer(rules)
        self._session = Session(self.connection, rules.redis, self._restore)
        self._weights: Weights | None = None
        self._identity: dict[str, str] = {}
        self._history: dict[str, int] = {}
        self.taken = self._checkpoint = self._next_ticket = 0
        self._open: set[int] = set()
        self._skipped: list[Skip] = []
        self._resting: dict[str, int] = {}
        self._failed: set[int] = set()
        self._errors_after = ""
        self._last_error = ""
        self._sleep = False
        self.keep_groups = True
        """Clear this before `start` to have every group that an earlier trainer left generated again."""

    async def acquire(self, home: str) -> None:
        """Become the run's only trainer. `home` names the place where its checkpoints live."""
        self._identity["home"] = home
        await self._session.acquire(home)

    async def keep_alive(self) -> None:
        while True:
            await anyio.sleep(self._rules.redis.lease_s / 5)
            await self._do("beat", lease_ms=self._session.lease_ms)

    async def start(self, run_id: str, spec: str, weights: Weights, position: Position) -> int:
        """Open the run at `position`. Returns how many groups from before are still good."""
        self._identity |= {"id": run_id, "spec": spec}
        self._weights = weights
        self._history = dict(position.history)
        self.taken = self._checkpoint = position.step
        self._next_ticket = position.next_ticket
        self._open = set(position.open)
        self._resting = {
            name: left for name, n in position.resting.items() if (left := min(n, self._rules.rest_epochs))
        }
        self._open_more()
        return await self._session.do(self._restore)

    async def next_batch(self) -> Batch:
        """Wait for the next step's groups. It may be called while the step before is training."""
        remind = Reminder()
        while True:
            survey, batch = await self._session.do(self._try_batch)
            if batch:
                return batch
            remind(f"Step {self.taken + 1} is waiting for its batch: {survey}")
            await self.connection.wait(survey.cursors, self._rules.redis.lease_s / 5)

    async def try_batch(self) -> Batch | None:
        """The next step's groups, if they can be taken without waiting."""
        return (await self._session.do(self._try_batch))[1]

    async def publish(self, weights: Weights) -> None:
        """Announce a version, and in the same instant a flush if the policy asks for one."""
        self._weights, self._sleep = weights, False
        self._history[weights.lineage] = weights.version
        self._pacer.published(weights.version)
        await self._do("publish", checkpoint=self._checkpoint, **self._current())

    async def request_sleep(self) -> str:
        """Ask engines that take turns with the trainer to sleep until the next version. Returns this one's path."""
        assert self._weights is not None
        self._sleep = True
        await self._do("request_sleep")
        return self._weights.path

    async def evaluate(self, prompts: Iterable[Prompt]) -> list[Score]:
        """Score prompts with negative tickets, on engines that have the version last published."""
        assert self._weights is not None
        scores = await evaluate(self._session, self.connection, prompts, self._weights.version)
        self._pacer.evaluated()
        return scores

    async def checkpointed(self, step: int) -> None:
        """Say that `step` is saved. Redis then frees the groups that it kept for a resume from an earlier step."""
        self._checkpoint = step
        await self._do("checkpointed", checkpoint=step)

    async def show(self, sample: DecodedTrajectory) -> None:
        """Leave a trajectory for `buffer.status` to print."""
        await self._do("show", sample=msgspec.json.encode(sample).decode())

    async def overview(self) -> Overview:
        return await self._session.do(lambda: self._session.call("overview", Overview))

    async def finish(self) -> None:
        """Tell the workers that the run is over, and give them a lease's time to read it."""
        await self._do("finish")
        with anyio.move_on_after(self._rules.redis.lease_s):
            while (await self.overview()).workers:
                await anyio.sleep(0.05)
                # If Redis was repaired in the meantime, that has reopened the run.
                await self._do("finish")

    async def close(self) -> None:
        await self._session.resign()
        await self.connection.close()

    async def _do(self, op: str, **args: object) -> None:
        await self._session.do(lambda: self._session.call(op, _Reply, (), **args))

    def _current(self) -> dict[str, object]:
        assert self._weights is not None
        flushes = policy.flushes_on_sync(self._rules.fully_async)
        return {
            "weights": msgspec.json.encode(self._weights).decode(),
            "last_flush": self._weights.version if flushes else -1,
            "sleep": int(self._sleep),
            "lead": self._pacer.lead,
        }

    def _open_more(self) -> list[int]:
        """A resting prompt's ticket is passed over, which uses up one of its epochs. So this ends even if all rest."""
        tickets = []
        while len(self._open) < policy.prompts_wanted(self.taken, self._rules):
            ticket, self._next_ticket = self._next_ticket, self._next_ticket + 1
            if self._resting and (prompt := self._prompt_at(ticket)).prompt_id in self._resting:
                self._skipped.append(Skip(ticket, prompt.prompt_id, prompt.epoch, "rested"))
                if left := self._resting.pop(prompt.prompt_id) - 1:
                    self._resting[prompt.prompt_id] = left
            else:
                self._open.add(ticket)
                tickets.append(ticket)
        return tickets

    async def _restore(self) -> int:
        """Make Redis agree with this trainer. Returns how many groups in Redis are still good."""
        # Before the run has started, the trainer's lease is all that Redis can have lost.
        if self._weights is None:
            await self._session.acquire(self._identity["home"])
            return 0
        rules, lineage = self._rules, self._weights.lineage
        # This lineage forked from the one that contributed the highest version before it.
        fork_version, fork_origin = max((v, name) for name, v in self._history.items() if name != lineage)
        run = self._identity | {
            "format": FORMAT,
            "taken": self.taken,
            "steps": rules.steps,
            "batch_size": rules.batch_size,
            "bound": rules.fully_async.max_staleness_steps,
            "retries": rules.retries,
            "lease_ms": self._session.lease_ms,
            "timeout_s": rules.redis.timeout_s,
            "history": rules.redis.history,
            "fork_version": fork_version,
            "fork_origin": fork_origin,
        }
        prompts = [self._prompt_at(ticket) for ticket in sorted(self._open)]
        lineages = self._history if self.keep_groups else {}
        args = {"run": run, "lineages": lineages, **self._current()}
        reply = await self._session.call("restore", _Reply, prompts, **args)
        self.keep_groups = True
        # The errors that Redis has from before this trainer started are not printed again.
        self._errors_after = self._errors_after or reply.last_error
        return reply.kept

    async def _try_batch(self) -> tuple[_Survey, Batch | None]:
        assert self._weights is not None
        step = self.taken + 1
        survey = await self._survey(step)
        if survey.newest > (self._weights.lineage, self._weights.version):
            raise SaltstreamError(
                f"An engine has later weights of this run (version {survey.newest[1]}) than the trainer has made, as "
                "happens when a disk is rolled back. Run the same command again, which starts a new lineage."
            )
        if tickets := self._open_more():
            await self._session.call("issue", _Reply, prompts=[self._prompt_at(t) for t in tickets])
        early = self._weights.version < self.taken
        cohorts = policy.choose_batch(survey.ready, survey.running, step, self._rules, early=early)
        if cohorts is None:
            return survey, None

        equal_last = self._rules.replacements > 0
        taken = await self._session.call("take", _Reply, step=step, cohorts=cohorts, equal_last=equal_last)
        blobs = await self.connection.fetch(taken.keys) if taken.keys else []
        groups = [group for blob in blobs if blob for group in unpack_groups(blob)]
        if len(groups) != self._rules.batch_size:
            raise RedisOutOfSync("Redis has lost the tokens of a buffered group.")
        files = await self.connection.fetch_images({name for group in groups for name in group.images})
        if files is None:
            raise RedisOutOfSync("Redis has lost an image of a buffered group.")
        for group in groups:
            group.images.update({name: files[name] for name in group.images})
        groups.sort(key=lambda group: group.ticket)
        self.taken = step
        self._open -= {group.ticket for group in groups}
        for group in groups:
            if (
                self._rules.rest_epochs
                and not group.unscored
                and policy.scored_alike(group, self._rules.replace_on)
            ):
                self._resting[group.prompt_id] = self._rules.rest_epochs
        history = self._history | {self._weights.lineage: step}
        position = Position(step, self._next_ticket, tuple(sorted(self._open)), history, dict(self._resting))
        skipped, self._skipped = self._skipped, []
        self._pacer.took_batch(batch := Batch(groups, skipped, position), survey.load_seconds)
        return survey, batch

    async def _survey(self, step: int) -> _Survey:
        """Apply the staleness filter for `step`, and account for every open ticket."""
        survey = await self._session.call(
            "survey",
            _Survey,
            oldest=policy.oldest_allowed(step, self._rules),
            drop=self._rules.fully_async.on_stale == "drop",
            replace=self._rules.replacements - sum(skip.reason == "zero_variance" for skip in self._skipped),
            errors_after=self._errors_after,
            lead=self._pacer.lead,
        )
        for entry_id, worker, prompt_id, text in survey.errors:
            self._errors_after = entry_id
            summary = text.partition("\n")[0]
            if summary != self._last_error:
                log.warning(
                    f"Worker {worker}{prompt_id and f', prompt {prompt_id}'}: {summary}".replace("\n", "\\n")
                )
            self._last_error = summary
        for ticket, reason, error in sorted(survey.skipped):
            prompt = self._prompt_at(ticket)
            self._open.discard(ticket)
            self._skipped.append(Skip(ticket, prompt.prompt_id, prompt.epoch, reason, error))
            if ticket in survey.all_alike and self._rules.rest_epochs:
                self._resting[prompt.prompt_id] = self._rules.rest_epochs
            if reason == "error":
                self._note_failure(prompt, error)
        if survey.pending + _total(survey.running) + _total(survey.ready) != len(self._open):
            raise RedisOutOfSync("Redis has lost some of the run's prompts.")
        if survey.leases_lost:
            raise RedisOutOfSync("Redis has lost the leases of groups in flight.")
        return survey

    def _note_failure(self, prompt: Prompt, error: str) -> None:
        self._failed.add(prompt.ticket)
        if policy.keeps_failing(
            prompt.ticket, self._failed, self._next_ticket, lambda t: self._prompt_at(t).task
        ):
            raise SaltstreamError(
                f"Nearly every episode fails{prompt.task and f' in {prompt.task}'}: {policy.FAILURES_IN_A_ROW} of its "
                f"prompts in a row got no score. The last was prompt {prompt.prompt_id}: {error}"
            )
