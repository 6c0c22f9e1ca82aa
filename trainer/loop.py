"""The trainer's loop. The next batch is fetched, and the last step written, during the backward pass."""

import time

import anyio
from anyio.to_thread import run_sync

from buffer.consumer import Consumer
from buffer.messages import Batch
from trainer.learner import Packed
from trainer.metrics import batch_metrics, mismatch_metrics
from trainer.outputs import Outputs
from trainer.team import Team


async def train(consumer: Consumer, team: Team, outputs: Outputs, steps: int) -> None:
    send, receive = anyio.create_memory_object_stream[tuple[Batch, list[Packed]]]()
    weights_in_use = anyio.Semaphore(0)

    async def fetch() -> None:
        with send:
            while consumer.taken < steps:
                batch = await consumer.next_batch()
                await send.send((batch, await run_sync(team.pack, batch.groups)))

    async def write() -> None:
        await outputs.write_step()
        await outputs.evaluate()  # the next version waits, so that one version produces all of it
        weights_in_use.release()

    async with anyio.create_task_group() as tasks, receive:
        tasks.start_soon(fetch)
        tasks.start_soon(write)  # no step yet, but perhaps an evaluation
        last_end = time.monotonic()
        async for batch, packed in receive:
            began = time.monotonic()
            seen = await run_sync(team.backward, packed)
            await weights_in_use.acquire()
            if team.interrupted.is_set():  # the gradient is partial, and cancellation is on its way
                await anyio.sleep_forever()
            with anyio.CancelScope(shield=True):
                outputs.updating = True
                grad_norm = await run_sync(team.update, batch.step)
                probe_seconds = await run_sync(outputs.take_probe)
            end = time.monotonic()
            timing = {
                "step_seconds": end - last_end,
                "wait_seconds": began - last_end,
                "train_seconds": end - began,
                "trainer_probe_seconds": probe_seconds,
            }
            metrics = {"step": batch.step, **batch_metrics(batch), **mismatch_metrics(batch, seen), **timing}
            outputs.note_step(batch, metrics | {"grad_norm": grad_norm, "time": time.time()})
            tasks.start_soon(write)
            last_end = end
