"""What limits a run right now, and which setting would help. It is a pure function of a snapshot."""

import math
from statistics import fmean, median
from typing import Literal

from msgspec import Struct

from buffer.client.snapshot import Running, Snapshot
from trainer.run_folder.state import FolderState

IDLE = 0.2  # a side that is idle for less than this part of the time counts as busy
SLOW = 4  # a group is slow once it has run this many times as long as the median
SHORTEST_SLOW_SECONDS = 1.0
ASYNC = "trainer.fully_async"

Kind = Literal[
    "generation",
    "environment",
    "training",
    "staleness_bound",
    "pacing",
    "slow_group",
    "evaluation",
    "starting",
    "stopped",
    "finished",
    "died",
    "silent",
]


class Bottleneck(Struct, frozen=True):
    kind: Kind
    sentence: str


def diagnose(run: Snapshot) -> Bottleneck:
    workers = [worker.report for worker in run.live_workers]
    if run.finished:
        return Bottleneck("finished", "The run has finished; raise trainer.steps to go on.")
    if not run.trainer_live:
        return Bottleneck("stopped", "No trainer is running; start it, and the same command resumes a run.")
    if run.loading:
        return Bottleneck("starting", "The trainer is loading its model.")
    if not workers and run.waiting_s is not None:
        return Bottleneck("generation", "No worker is alive; start one, or set generator.workers.")
    if workers and all(worker.version is None for worker in workers):
        return Bottleneck("starting", "The workers are loading their engines.")
    last_group_s = min((group.age_s for group in run.recent_groups), default=math.inf)
    if any(error.kind == "outage" and error.age_s < last_group_s for error in run.errors):
        return Bottleneck("environment", "The task is down, and the run waits for it; see the recent errors.")
    if run.evaluating:
        rarer = "" if run.version in (0, run.steps) else ", or raise trainer.eval_every"
        return Bottleneck(
            "evaluation", f"Evaluation holds training back; lower generator.eval_samples{rarer}."
        )
    if slow := _slow_group(run):
        policy = f", or set {ASYNC}.on_stale to requeue or drop" if run.bound else ""
        return Bottleneck(
            "slow_group",
            f"A slow group limits the run: prompt {slow.prompt_id} on worker {slow.worker} has run for "
            f"{slow.seconds:.1f} s, where {_typical_seconds(run):.1f} s is typical; raise {ASYNC}.max_staleness_steps"
            f"{policy}.",
        )

    # The first step after a start or a resume is left out, since it includes start-up.
    steps = [step for step in run.recent_steps if step.step > run.opened_after + 1]
    if not steps:
        return Bottleneck("starting", "It is too early to say what limits the run.")
    waiting_now, elapsed = run.waiting_s or 0.0, sum(step.seconds for step in steps)
    waits = (sum(step.wait_seconds for step in steps) + waiting_now) / (elapsed + waiting_now + 1e-9)
    idles = 1 - fmean([worker.busy for worker in workers] or [1])
    # If the run has stalled, averages over past steps say nothing, so we count the workers that are idle now.
    if waiting_now > elapsed:
        idles = fmean(not worker.running for worker in run.live_workers)
    shares = f"the trainer waits {waits:.0%} of the time and workers {idles:.0%}"
    if waits < IDLE:
        return Bottleneck(
            "training",
            f"Training limits the run ({shares}); add ranks with torchrun, "
            "or raise trainer.micro_batch_tokens if memory allows.",
        )
    if run.is_paced and idles >= IDLE:
        return Bottleneck(
            "pacing",
            f"Pacing limits the run ({shares}); it adjusts within a few steps, and if this lasts, "
            f"set {ASYNC}.pace=false.",
        )
    # While pacing holds work back, a higher bound would change nothing.
    more_at_once = f"set {ASYNC}.pace=false" if run.is_paced else f"raise {ASYNC}.max_staleness_steps"
    in_task = sum(group.env_seconds for group in run.recent_groups) / (
        sum(g.seconds for g in run.recent_groups) + 1e-9
    )
    if in_task > 0.5:
        return Bottleneck(
            "environment",
            f"The environment limits the run ({shares}, and {in_task:.0%} of a group's time is in the task's code); "
            f"speed that up, add workers with more cores, or {more_at_once} to play more at once.",
        )
    if idles >= IDLE:
        return Bottleneck(
            "staleness_bound",
            f"The staleness bound limits the run ({shares}); raise {ASYNC}.max_staleness_steps from {run.bound}.",
        )
    return Bottleneck(
        "generation",
        f"Generation limits the run ({shares}); add engines (engine.devices, engine.urls), or if yours have room "
        f"for more groups, raise generator.max_groups and {more_at_once}.",
    )


def diagnose_folder(run: FolderState, redis_problem: str = "") -> Bottleneck:
    """The state of a run whose trainer has ended, or shows no sign of life in Redis."""
    if run.ended == "finished":
        return Bottleneck("finished", f"The run finished at step {run.step}; raise trainer.steps to go on.")
    if run.ended is None and run.is_supervised:
        return Bottleneck("training", "Supervised training is under way.")
    if run.ended is None:
        return Bottleneck(
            "silent",
            "The trainer's process exists, but Redis shows no sign of it: it is starting, stopping or frozen, "
            f"or its private Redis is on another host. {redis_problem}".rstrip(),
        )
    when = f"after step {run.step}" if run.step else "before its first step"
    then = f"resumes it after step {run.checkpoint_step}" if run.checkpoint_step else "starts it again"
    if run.ended == "stopped":
        return Bottleneck("stopped", f"The run stopped {when}; the same command {then}.")
    cause = f"Its error: {run.error}" if run.error else "It left no error, so it was probably killed."
    return Bottleneck("died", f"The run died {when}; the same command {then}. {cause}")


def _typical_seconds(run: Snapshot) -> float:
    return median(group.seconds for group in run.recent_groups)


def _slow_group(run: Snapshot) -> Running | None:
    """The oldest of a few stragglers that the trainer waits for. None if many are slow, which points to the engine."""
    if run.waiting_s is None or not run.recent_groups:
        return None
    limit = max(SHORTEST_SLOW_SECONDS, SLOW * _typical_seconds(run))
    slow = [group for group in run.running if group.seconds > limit]
    few = len(slow) <= max(1, run.batch_size // 4)
    holds_up = run.buffered + len(slow) >= run.batch_size
    return max(slow, key=lambda group: group.seconds) if slow and few and holds_up else None
