"""Redis's own time for each group, with 256 workers and 16,000 groups in flight, beside a tenth of that.

Each worker is a task with its own connections, which beats, waits, claims and commits as a real one
does. A group has 8 x 1,024 tokens, and stays in flight until its step is due. The time is the Redis
process's CPU time, so it includes the network and the copying of tokens.
"""

import random
from functools import partial

import anyio
from msgspec.structs import replace

from benchmarks.common import alternate, medians, redis_server, report, scratch
from buffer.client.producer import Producer
from rollout.worker import raise_open_file_limit
from tests.support.rig import RUN, group_for, open_rig, rules

BOUND, STEPS = 7, 12
LOADS = {"a tenth": (26, 1600), "full": (256, 16000)}


class Fleet:
    def __init__(self, url: str, in_flight: int) -> None:
        self.url, self.in_flight = url, in_flight
        self.producers: list[Producer] = []
        self.filled = anyio.Event()
        self.most = 0

    async def work(self, name: str) -> None:
        producer, rng = Producer(self.url, RUN, name), random.Random(name)
        producer.engine_id = name
        self.producers.append(producer)
        held, shape = [], None
        try:
            while True:
                view = await producer.beat()
                version, batch_size = view.weights.version, self.in_flight // (BOUND + 1)
                held += (await producer.claim("a", version, self.in_flight)).leases
                self.most = max(self.most, sum(len(other.held) for other in self.producers))
                if self.most >= self.in_flight:
                    self.filled.set()
                rng.shuffle(held)
                due = [lease for lease in held if lease.prompt.ticket < (version + 1) * batch_size]
                for lease in due if self.filled.is_set() else []:
                    shape = shape or group_for(lease, samples=8, tokens=1024).trajectories
                    assert await producer.commit(
                        lease, replace(group_for(lease, samples=0), trajectories=shape)
                    )
                    held.remove(lease)
                await producer.wait(view)
        finally:
            await producer.connection.close()


async def run(folder, redis, workers: int, in_flight: int) -> dict[str, float]:
    def cpu_seconds() -> float:
        info = redis.client.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    fleet, batch_size = Fleet(redis.url, in_flight), in_flight // (BOUND + 1)
    async with open_rig(redis.url, folder, rules(STEPS, batch_size, BOUND, lease_s=30), 1800) as rig:
        began = cpu_seconds()
        for index in range(workers):
            rig.tasks.start_soon(fleet.work, f"w{index}")
        for _ in range(STEPS):
            await rig.train(1)
            rig.batches[-1].groups[:] = [replace(group, trajectories=[]) for group in rig.batches[-1].groups]
        seconds, connections = cpu_seconds() - began, redis.client.info("clients")["connected_clients"]
        rig.assert_rules_held()
        assert fleet.most == in_flight and connections > workers and not await rig.counts()
    return {"microseconds": 1e6 * seconds / (STEPS * batch_size)}


def measure(workers: int, in_flight: int) -> dict[str, float]:
    with scratch() as folder, redis_server(folder) as redis:
        return anyio.run(run, folder, redis, workers, in_flight)


def main() -> None:
    raise_open_file_limit()
    results = alternate({name: partial(measure, *load) for name, load in LOADS.items()}, 2)
    cost = medians(results, "microseconds")
    rows = [
        f"{LOADS[name][0]} workers, {LOADS[name][1]} in flight: {cost[name]:.0f} us a group" for name in cost
    ]
    report("redis_load", [*rows, f"{cost['full'] / cost['a tenth']:.2f} times as much"], results)


if __name__ == "__main__":
    main()
