"""The trainer's decisions, as pure functions: staleness, pacing, flushing and the choice of a batch."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import accumulate, pairwise, takewhile

from msgspec import Struct

from buffer.messages import Group
from buffer.settings import FullyAsyncSettings, Rules

FAILURES_IN_A_ROW = 16
# Pacing plans for groups that take this much longer than the last ones did, since both they and the steps vary.
PACE_SLACK = 1.25


class Cohort(Struct, frozen=True, array_like=True):
    """A number of groups with the same start version and the same `requeued` flag."""

    start_version: int
    requeued: bool  # whether an earlier attempt at the prompt was cancelled for being late
    size: int


def trained_version(step: int) -> int:
    """Step n trains version n - 1."""
    return step - 1


def staleness(step: int, start_version: int) -> int:
    return trained_version(step) - start_version


def oldest_allowed(step: int, rules: Rules) -> int:
    """The lowest start version that `step` may train on."""
    return staleness(step, 0) - rules.fully_async.max_staleness_steps


def lead(group_seconds: Sequence[float], step_seconds: float, rules: Rules) -> int:
    """How many groups may start beyond the batch that the trainer needs next. The bound allows S batches of them.

    `group_seconds` are those of recent groups, and `step_seconds` is a step's time when it need not wait. Each step
    starts a batch of groups, and the lead must cover all that are under way at once.

    With batches of 8 and steps of 10 s:

        all groups take 5 s                  each is ready within a step, so the lead is 8 and the staleness is 1
        all take 20 s                        each needs 3 steps, with the slack, so the lead is 24
        half take 5 s, and half take 20 s    that is 2 steps on average, or 16, and 4 more because the mix varies
    """
    size, bound = rules.batch_size, rules.fully_async.max_staleness_steps
    most = bound * size
    if not rules.fully_async.pace:
        return most
    if not (group_seconds and step_seconds > 0):
        return min(size, most)
    steps = sorted(
        min(math.ceil(PACE_SLACK * seconds / step_seconds), bound) or 1 for seconds in group_seconds
    )
    mean = size * sum(steps) / len(steps)
    # Of the batch that started k steps ago, each group is still under way with some chance p. That count has the
    # variance size * p * (1 - p), and p is constant for the k between two neighbours in the sorted list.
    variance = sum(
        (longer - shorter) * size * (done / len(steps)) * (1 - done / len(steps))
        for done, (shorter, longer) in enumerate(pairwise(steps), 1)
    )
    return min(math.ceil(mean + 2 * math.sqrt(variance)), most)


def flushes_on_sync(settings: FullyAsyncSettings) -> bool:
    return settings.clear_kv_cache_on_weight_sync or not settings.is_async


def choose_batch(
    ready: list[Cohort], running: list[Cohort], step: int, rules: Rules, *, early: bool = False
) -> list[Cohort] | None:
    """The groups to take for `step`, or None to wait for more.

    `early` means that the trainer is still busy with the step before. Waiting then costs nothing,
    so no group is given up under any policy.
    """
    policy = rules.fully_async.on_stale
    oldest = oldest_allowed(step, rules)
    ready = [cohort for cohort in ready if cohort.start_version >= oldest]
    running = [cohort for cohort in running if cohort.start_version >= oldest]
    ready.sort(key=lambda cohort: (policy == "requeue" and not cohort.requeued, cohort.start_version))
    batch, left = _split(ready, rules.batch_size)
    if sum(cohort.size for cohort in batch) < rules.batch_size:
        return None

    def protected(cohorts: list[Cohort]) -> list[Cohort]:
        """The groups that the trainer must wait for, and not let go stale."""
        return [c for c in cohorts if policy == "wait" or (policy == "requeue" and c.requeued)]

    if early and not _fit(left + running, step + 1, rules):
        return None
    if _fit(protected(left + running), step + 1, rules):
        return batch
    waiting_can_help = _fit(protected(ready + running), step, rules)
    return None if waiting_can_help else batch


def _split(cohorts: Iterable[Cohort], wanted: int) -> tuple[list[Cohort], list[Cohort]]:
    """The first `wanted` groups, and the rest."""
    first, rest = [], []
    for cohort in cohorts:
        size = min(wanted, cohort.size)
        wanted -= size
        if size:
            first.append(Cohort(cohort.start_version, cohort.requeued, size))
        if size < cohort.size:
            rest.append(Cohort(cohort.start_version, cohort.requeued, cohort.size - size))
    return first, rest


def _fit(cohorts: list[Cohort], step: int, rules: Rules) -> bool:
    """Whether the batches from `step` on have room for every group before it passes the staleness bound.

    Say that a batch has 2 groups, and that `step` is the last that may train on version 3. Then 2 groups from
    version 3 fit, and 4 from versions 3 and 4 together.
    """
    cohorts = sorted(cohorts, key=lambda cohort: cohort.start_version)
    oldest = oldest_allowed(step, rules)
    return all(
        due <= (cohort.start_version - oldest + 1) * rules.batch_size
        for cohort, due in zip(cohorts, accumulate(c.size for c in cohorts), strict=True)
    )


def scored_alike(group: Group, name: str | None) -> bool:
    """Whether the group is one that `max_replacements` may skip: all equal in the reward `name`, or else in the total.

    If none of its episodes has that reward, as in another task of a mix, the total decides, for each role by itself. An
    episode that lacks it differs from those that have it.
    """
    named = {one.rewards.get(name) for one in group.trajectories} if name else {None}
    if named != {None}:
        return len(named) == 1
    return all(len({one.reward for one in rivals}) == 1 for rivals in group.by_role().values())


def prompts_wanted(step: int, rules: Rules) -> int:
    """How many prompts should be open once `step` has its batch.

    It is one batch more than admission can use, so that workers never wait for prompts, and no
    more than the run can train on, so that none is left over at the end.
    """
    return min(rules.steps - step, rules.fully_async.max_staleness_steps + 2) * rules.batch_size


def keeps_failing(ticket: int, failed: Container[int], issued: int, task_of: Callable[[int], str]) -> bool:
    """Whether `ticket` is one of `FAILURES_IN_A_ROW` prompts of one source that have all failed.

    "In a row" means in the order of their tickets, and not of their arrival. A task often fails much faster than it
    succeeds, so many failures can arrive before the first success of a healthy run.
    """
    task, count = task_of(ticket), 1
    for neighbours in (range(ticket - 1, -1, -1), range(ticket + 1, issued)):
        alike = (other for other in neighbours if task_of(other) == task)
        count += sum(1 for _ in takewhile(failed.__contains__, alike))
    return count >= FAILURES_IN_A_ROW
