"""Measures a worker's recent tokens per second and how busy it is, for its heartbeat."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from buffer.messages import WorkerReport

# The rates cover this many versions and not a fixed time, since a step may take a second or an hour.
VERSIONS = 4


class Activity:
    def __init__(self) -> None:
        self._groups = 0
        self._busy_seconds, self._counted_until = 0.0, time.monotonic()
        self._version: int | None = None
        # For each recent version, the time at which it came, and the busy seconds and sampled tokens until then.
        self._marks = deque([(self._counted_until, 0.0, 0)], VERSIONS)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Wrap the playing of each group."""
        self._count()
        self._groups += 1
        try:
            yield
        finally:
            self._count()
            self._groups -= 1

    def fill_in(self, report: WorkerReport) -> None:
        now = self._count()
        if report.version != self._version:
            # Before its first version the engine was loading, and that time is not counted.
            if self._version is None:
                self._marks.clear()
            self._version = report.version
            self._marks.append((now, self._busy_seconds, report.sampled_tokens))
        then, busy_seconds, tokens = self._marks[0]
        report.busy = (self._busy_seconds - busy_seconds) / (now - then + 1e-9)
        report.tokens_per_second = (report.sampled_tokens - tokens) / (now - then + 1e-9)

    def _count(self) -> float:
        now = time.monotonic()
        self._busy_seconds += (now - self._counted_until) * bool(self._groups)
        self._counted_until = now
        return now
