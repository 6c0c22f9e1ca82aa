"""The buffer for a trainer of your own: batches in, versions out. docs/python.md has an example."""

import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from buffer.errors import ConfigError, SaltstreamError, first_error
from buffer.messages import Batch, Position, Probe, Prompt, Weights, new_lineage
from buffer.settings import CONNECT_SECONDS, Rules
from buffer.waiting import in_background

if TYPE_CHECKING:
    from buffer.client.consumer import Consumer


@dataclass(frozen=True)
class Plan:
    """Everything that `open_run` needs. `trainer.plan` makes one from settings."""

    redis_url: str
    name: str
    rules: Rules
    prompt_at: Callable[[int], Prompt]
    worker_spec: str  # the workers' settings, as JSON


def _existing(folder: Path | str) -> str:
    if not os.path.isdir(folder):
        raise ConfigError(f"{folder} is not a folder. Save the weights there before publishing them.")
    return os.path.abspath(folder)


class Run:
    def __init__(self, consumer: "Consumer", steps: int, lineage: str) -> None:
        self._consumer = consumer
        self._steps = steps
        self._lineage = lineage
        self._version = 0

    async def batches(self) -> AsyncIterator[Batch]:
        """Each step's groups, none of them over the staleness bound. Publish a version after each."""
        while self._consumer.taken < self._steps:
            if self._version < self._consumer.taken:
                raise SaltstreamError(
                    f"Step {self._consumer.taken} published no version. Call `publish` in each step."
                )
            yield await self._consumer.next_batch()

    async def publish(self, folder: Path | str, probe: Probe | None = None) -> None:
        """Announce the weights after this step. With a `probe`, workers check their engines against it."""
        if self._version == self._consumer.taken:
            raise SaltstreamError(f"Version {self._version} is published already. Take a batch first.")
        path, self._version = _existing(folder), self._consumer.taken
        await self._consumer.publish(Weights(self._lineage, self._version, path, probe))
        await self._consumer.checkpointed(self._version)

    async def in_use(self) -> set[str]:
        """The folders that workers are loading. Any other but the newest may be deleted."""
        return {worker.loading for worker in (await self._consumer.overview()).workers if worker.loading}


@asynccontextmanager
async def open_run(plan: Plan, folder: Path | str, probe: Probe | None = None) -> AsyncIterator[Run]:
    """Start a new run from the weights in `folder`. Leaving without an error tells workers to exit."""
    # This is imported late, because a vLLM server imports this package and may not have the Redis client.
    from buffer.client.consumer import Consumer

    consumer, lineage = Consumer(plan.redis_url, plan.name, plan.rules, plan.prompt_at), new_lineage()
    try:
        await consumer.connection.connect(CONNECT_SECONDS)
        await consumer.acquire(f"{socket.gethostname()}, pid {os.getpid()}")
        async with in_background(consumer.keep_alive):
            weights = Weights(lineage, 0, _existing(folder), probe)
            await consumer.start(secrets.token_hex(6), plan.worker_spec, weights, Position())
            yield Run(consumer, plan.rules.steps, lineage)
            await consumer.finish()
    except ExceptionGroup as errors:
        raise first_error(errors)  # noqa: B904 - it keeps a cause of its own
    finally:
        await consumer.close()
