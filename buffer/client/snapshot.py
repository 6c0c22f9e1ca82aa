"""A run as Redis holds it at one instant, for people and for health checks."""

import msgspec
from msgspec import Struct

from buffer.client.connection import RedisConnection, check_format
from buffer.errors import ConfigError
from buffer.messages import FORMAT, DecodedTrajectory, WorkerState


class Running(Struct, frozen=True):
    prompt_id: str
    worker: str
    start_version: int
    seconds: float


class RecentGroup(Struct, frozen=True):
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    age_s: float = 0.0
    env_seconds: float = 0.0  # the longest time that one of its episodes spent in the task


class RecentStep(Struct, frozen=True):
    step: int
    staleness_max: int
    seconds: float  # the time since the step before took its batch
    wait_seconds: float


class RecentError(Struct, frozen=True):
    age_s: float
    worker: str
    kind: str
    prompt_id: str
    error: str


class Snapshot(Struct, frozen=True):
    """The lists of recent groups, steps and errors have the newest first."""

    format: int = FORMAT
    id: str = ""  # empty until a trainer has opened the run
    taken: int = 0
    steps: int = 0
    version: int = 0
    lineage: str = ""
    batch_size: int = 0
    bound: int = 0
    lead: int | None = None  # see `policy.lead`
    lease_s: float = 0.0
    finished: bool = False
    trainer_live: bool = False
    loading: bool = False  # the trainer has taken the run, and is still loading its model
    opened_after: int = 0  # the step that the trainer resumed after
    waiting_s: float | None = None  # how long the trainer has now been without a batch
    pending: int = 0
    in_flight: int = 0
    buffered: int = 0
    evaluating: int = 0
    workers: list[WorkerState] = []
    running: list[Running] = []  # the groups in flight that have the oldest start versions
    recent_groups: list[RecentGroup] = []
    recent_steps: list[RecentStep] = []
    errors: list[RecentError] = []
    sample: DecodedTrajectory | None = None

    @property
    def step(self) -> int:
        """The step in training, or else the last one. `taken` can be one higher, since batches are prefetched."""
        return min(self.taken, self.version + 1)

    @property
    def staleness(self) -> int | None:
        """The highest staleness in the newest batch."""
        return self.recent_steps[0].staleness_max if self.recent_steps else None

    @property
    def is_paced(self) -> bool:
        """Whether pacing starts fewer groups than the bound would allow."""
        return self.lead is not None and self.lead < self.bound * self.batch_size

    @property
    def live_workers(self) -> list[WorkerState]:
        return [worker for worker in self.workers if worker.silent_ms < 1000 * self.lease_s]

    @property
    def cache_hit_rate(self) -> float | None:
        asked = sum(group.prompt_tokens for group in self.recent_groups)
        return sum(group.cached_tokens for group in self.recent_groups) / asked if asked else None


async def take_snapshot(connection: RedisConnection) -> Snapshot:
    """`connection` must have been made with the script `status`."""
    fields = msgspec.json.decode(await connection.call("", {}))
    check_format(int(fields.get("format", FORMAT)))
    try:
        # The conversion is not strict, because Redis keeps numbers as text.
        return msgspec.convert(fields, Snapshot, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The keys {connection.prefix}* are not as a run leaves them: {error}") from None
