"""Measures the recent steps and groups, from which `policy.lead` decides how early groups start."""

import time
from collections import deque
from statistics import fmean

from buffer import policy
from buffer.messages import Batch
from buffer.settings import Rules

RECENT_STEPS, RECENT_BATCHES, FEWEST_GROUPS = 5, 2, 8


class Pacer:
    def __init__(self, rules: Rules) -> None:
        self.lead = policy.lead([], 0.0, rules)
        self._rules = rules
        self._group_seconds: deque[float] = deque(
            maxlen=max(RECENT_BATCHES * rules.batch_size, FEWEST_GROUPS)
        )
        self._step_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        self._taken_at: dict[int, float] = {}  # by step
        self._published_at = 0.0

    def took_batch(self, batch: Batch, load_seconds: float) -> None:
        """A group's time is that of its slot, which opens with a version and may first hold replaced groups."""
        self._taken_at[batch.step] = time.monotonic()
        attempts = 1 + sum(skip.reason == "zero_variance" for skip in batch.skipped) / len(batch.groups)
        self._group_seconds.extend(load_seconds + attempts * group.seconds for group in batch.groups)
        self._decide()

    def published(self, step: int) -> None:
        """A step can begin once it has its batch and the step before has ended. Any time before that is waiting."""
        now = time.monotonic()
        if step in self._taken_at:
            self._step_seconds.append(now - max(self._taken_at.pop(step), self._published_at))
        self._published_at = now
        self._decide()

    def evaluated(self) -> None:
        """A step that was under way may have waited for the evaluation, so it is not timed."""
        self._taken_at.clear()

    def _decide(self) -> None:
        self.lead = policy.lead(self._group_seconds, fmean(self._step_seconds or [0.0]), self._rules)
