"""Synchronous training on a shared GPU: the engines sleep while the trainer computes, and lend it their memory.

The trainer asks through Redis, and waits until each of those workers has reported that its engine is asleep. The
next version wakes them. By then the trainer has freed its gradients and activations.
"""

from collections.abc import Callable, Sequence

import anyio

from buffer.client.consumer import Consumer
from buffer.waiting import Reminder
from trainer.launch.supervisor import Service

POLL_SECONDS = 0.02


class Turns:
    def __init__(
        self, consumer: Consumer, workers: Callable[[], list[str]], servers: Sequence[Service]
    ) -> None:
        """`workers` gives the names of the workers whose engines must sleep, without their random endings."""
        self._consumer = consumer
        self._workers = workers
        self._servers = servers
        self._returned = anyio.Event()

    async def take_gpu(self) -> None:
        weights, remind = await self._consumer.request_sleep(), Reminder()
        while awake := await self._awake(weights):
            remind(f"Waiting for the engines of {', '.join(awake)} to give their GPU memory back")
            await anyio.sleep(POLL_SECONDS)
        # If a server crashes while the trainer has the memory, its restart must wait until the memory is returned.
        self._returned = anyio.Event()
        for server in self._servers:
            server.start_after = self._returned

    def return_gpu(self) -> None:
        self._returned.set()

    async def _awake(self, weights: str) -> list[str]:
        reports = [worker.report for worker in (await self._consumer.overview()).workers]
        asleep = {report.name.rpartition("-")[0] for report in reports if report.asleep_at == weights}
        return [name for name in self._workers() if name not in asleep]
