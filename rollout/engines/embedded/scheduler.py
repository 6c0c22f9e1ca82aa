"""Continuous batching for the embedded engine: which tokens the next forward pass computes.

Requests stand in a line: the urgent ones first, and then the others, each from the oldest to the youngest. When the
cache is full, a request takes the slots of those at the end of the line, which compute their context again later.
So the first request in the line always finishes.
"""

import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass

from rollout.engines.base import Completion, Request
from rollout.engines.embedded.prefix_cache import Node, PrefixCache
from rollout.model.tower import Encoded


@dataclass(frozen=True)
class PassLimits:
    """The most that one forward pass takes. They bound its memory, and how long a sync can be kept waiting."""

    tokens: int
    requests: int


CPU_LIMITS, GPU_LIMITS = PassLimits(1024, 256), PassLimits(8192, 512)


class Job:
    """A request in progress. `slots` holds the KV of its first tokens, which the node `tip` keeps from eviction."""

    def __init__(self, request: Request, decode: Callable[[list[int]], str] | None = None) -> None:
        self._decode = decode
        self.request = request
        self.tokens = list(request.tokens)
        self.spans = request.images.spans if request.images else []
        self.images: dict[str, Encoded] = {}  # by name, once they have been encoded
        # What to add to the index of a token after the images, to get its position.
        self.shift = 0
        # Different images have the same tokens, so the cache knows each one's first token by the image's name.
        self.names = {span.start: span.name for span in self.spans}
        self.random = random.Random(request.seed)
        self.slots = array("q")
        self.tip: Node | None = None
        self.ended = False  # finished or cancelled
        self._logprobs: list[float] = []
        self._kept: list[list[int]] = []
        self._versions: list[tuple[str, int]] = []
        self._cached: int | None = None

    def note_cached(self) -> None:
        if self._cached is None:
            self._cached = len(self.slots)

    def append(
        self, token: int, logprob: float, version: str, kept: list[int] | None = None
    ) -> Completion | None:
        """Add a sampled token. Returns the reply if that was its last."""
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if kept:
            self._kept.append(kept)
        before = self._versions.pop()[1] if self._versions and self._versions[-1][0] == version else 0
        self._versions.append((version, before + 1))
        stopped = token in self.request.stop_tokens or any(map(self._ends_with, self.request.stop_strings))
        if not stopped and len(self._logprobs) < self.request.max_tokens:
            return None
        self.ended = True
        return Completion(
            tokens=self.tokens[len(self.request.tokens) :],
            logprobs=self._logprobs,
            versions=self._versions,
            cached_tokens=self._cached or 0,
            kept=self._kept,
        )

    def _ends_with(self, stop: str) -> bool:
        assert self._decode is not None
        return stop in self._decode(self.tokens[-min(len(self._logprobs), len(stop.encode()) + 1) :])


@dataclass
class Work:
    """Compute the last `count` of a job's slots."""

    job: Job
    count: int

    @property
    def new(self) -> range:
        """The indices of those tokens."""
        return range(len(self.job.slots) - self.count, len(self.job.slots))


class Scheduler:
    def __init__(self, slots: int, limits: PassLimits = CPU_LIMITS) -> None:
        self._limits = limits
        self._slots = slots
        self._cache = PrefixCache(slots)
        self._jobs: list[Job] = []

    @property
    def evictions(self) -> int:
        """Since the last flush."""
        return self._cache.evictions

    def flush(self) -> None:
        """Forget all KV, that of running requests included."""
        self._cache = PrefixCache(self._slots)
        for job in self._jobs:
            job.tip, job.slots = None, array("q")

    def schedule(self, arrived: list[Job]) -> tuple[list[Work], list[Job]]:
        """The work for one pass, and the jobs that sample after it. No slot is in the work twice."""
        for job in self._jobs:
            if job.ended:
                self._release(job)
        self._jobs = [job for job in self._jobs + arrived if not job.ended]
        self._jobs.sort(key=lambda job: not job.request.urgent)
        work: list[Work] = []
        sampling: list[Job] = []
        computing: set[int] = set()
        for index, job in enumerate(self._jobs[: self._limits.requests]):
            count = self._advance(job, index, computing)
            if count:
                work.append(Work(job, count))
            if len(job.slots) < len(job.tokens):
                break
            sampling.append(job)
        return work, sampling

    def _advance(self, job: Job, index: int, computing: set[int]) -> int:
        """Give slots to as many of the job's tokens as fit. Returns how many it must compute."""
        job.tip = job.tip or self._cache.open(job.request.salt)
        count = 0
        for position in range(len(job.slots), len(job.tokens)):
            token, last = job.names.get(position, job.tokens[position]), position == len(job.tokens) - 1
            node = self._cache.follow(job.tip, token)
            # Sampling needs the last token's hidden state, which the cache does not keep.
            compute = node is None or (last and node.slot not in computing)
            if compute or last:
                job.note_cached()
            if node is None and len(computing) < self._limits.tokens:
                node = self._grow(job.tip, token, index)
            if node is None:
                break
            job.tip = node
            job.slots.append(node.slot)
            if compute:
                computing.add(node.slot)
                count += 1
        return count

    def _grow(self, tip: Node, token: int | str, index: int) -> Node | None:
        if node := self._cache.grow(tip, token):
            return node
        for behind in self._jobs[:index:-1]:
            self._release(behind)
            if node := self._cache.grow(tip, token):
                return node
        return None

    def _release(self, job: Job) -> None:
        if job.tip:
            self._cache.release(job.tip)
        job.tip, job.slots = None, array("q")
