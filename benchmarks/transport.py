"""Groups of 8 x 4,096 tokens through Redis and back into arrays, in one process.

The baselines use the blocking client, which is the faster one. Ours also issues prompts, claims
leases, checks admission, chooses batches, publishes versions and frees tokens. All get
the trainer's allocator setting.
"""

import pickle
import time
from functools import partial

import anyio
import numpy as np
import redis as redis_py
from msgspec.structs import replace

from benchmarks.common import alternate, medians, redis_server, report, scratch
from buffer.client.consumer import Consumer
from buffer.client.producer import Producer
from buffer.messages import Position, Span, TokenSequence, Trajectory, Weights
from rollout.model.allocator import keep_freed_memory
from tests.support.rig import RUN, group_for, prompt_at, rules

SAMPLES, LENGTH, BATCH, STEPS = 8, 4096, 16, 20
TOKENS = np.random.default_rng(0).integers(0, 150_000, (SAMPLES, LENGTH), np.int32)
LOGPROBS = -np.random.default_rng(1).random((SAMPLES, LENGTH), np.float32)


def timed(client, write, read) -> dict[str, float]:
    """Memory is taken once, with a whole batch in Redis."""
    client.flushall()
    empty, began = client.info("memory")["used_memory"], time.perf_counter()
    for step in range(STEPS):
        write(step)
        full = client.info("memory")["used_memory"] if step == 0 else full  # noqa: F821
        read(step)
    tokens = BATCH * TOKENS.size
    return {"rate": STEPS * tokens / (time.perf_counter() - began) / 1e6, "bytes": (full - empty) / tokens}


def bare(client) -> dict[str, float]:
    def write(_):
        for n in range(BATCH):
            client.set(f"group:{n}", TOKENS.tobytes() + LOGPROBS.tobytes())
            client.xadd("groups", {"key": f"group:{n}"})

    def read(_):
        for n in range(BATCH):
            data = client.get(f"group:{n}")
            np.frombuffer(data, np.int32, TOKENS.size), np.frombuffer(data, np.float32, offset=TOKENS.nbytes)

    return timed(client, write, read)


def pickled(client) -> dict[str, float]:
    group = [{"tokens": t.tolist(), "logprobs": p.tolist()} for t, p in zip(TOKENS, LOGPROBS, strict=True)]
    cursor = ["0"]

    def write(_):
        for _ in range(BATCH):
            client.xadd("groups", {"data": pickle.dumps(group)}, maxlen=BATCH)

    def read(_):
        for _ in range(BATCH):
            cursor[0], fields = client.xread({"groups": cursor[0]}, count=1)[0][1][0]
            for sample in pickle.loads(fields[b"data"]):
                np.array(sample["tokens"], np.int32), np.array(sample["logprobs"], np.float32)

    return timed(client, write, read)


async def ours(client, url, together: bool) -> dict[str, float]:
    client.flushall()
    consumer, producer = Consumer(url, RUN, rules(STEPS, BATCH), prompt_at), Producer(url, RUN, "w")
    await consumer.acquire("here")
    await consumer.start("run", "{}", Weights("a", 0, "path"), Position())
    producer.engine_id = "engine"
    await producer.beat()
    empty, began = client.info("memory")["used_memory"], time.perf_counter()
    for version in range(STEPS):
        await producer.beat()
        sequences = [
            TokenSequence(t, p[1:], [Span(1, LENGTH, version)]) for t, p in zip(TOKENS, LOGPROBS, strict=True)
        ]
        trajectories = [Trajectory(sequences=[sequence], reward=0.5) for sequence in sequences]
        async with anyio.create_task_group() as tasks:  # as in a worker, each lease has a task
            for lease in (await producer.claim("a", version, BATCH)).leases:
                group = replace(group_for(lease, samples=0), trajectories=trajectories)
                if together:
                    tasks.start_soon(producer.commit, lease, group)
                else:
                    await producer.commit(lease, group)
        full = client.info("memory")["used_memory"] if version == 0 else full  # noqa: F821
        assert len((await consumer.next_batch()).groups) == BATCH
        await consumer.publish(Weights("a", version + 1, "path"))
    seconds, tokens = time.perf_counter() - began, BATCH * TOKENS.size
    await consumer.close()
    await producer.connection.close()
    return {"rate": STEPS * tokens / seconds / 1e6, "bytes": (full - empty) / tokens}


def main() -> None:
    with scratch() as folder, redis_server(folder) as redis:
        client = redis_py.from_url(redis.url, protocol=2)
        contestants = {
            "bare": partial(bare, client),
            "pickled": partial(pickled, client),
            "ours": partial(anyio.run, ours, client, redis.url, True),
            "ours, one commit at a time": partial(anyio.run, ours, client, redis.url, False),
        }
        results = alternate(contestants, 9)
    rate, size = medians(results, "rate"), medians(results, "bytes")
    rows = [f"{name}: {rate[name]:.1f} million tokens/s, {size[name]:.1f} bytes a token" for name in results]
    ratios = [
        f"{name}: {rate[name] / rate['bare']:.2f} of bare, {rate[name] / rate['pickled']:.1f} times pickled"
        for name in list(results)[2:]
    ]
    report("transport", rows + ratios, results)


if __name__ == "__main__":
    keep_freed_memory()
    main()
