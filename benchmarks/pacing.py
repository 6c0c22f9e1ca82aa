"""How pacing follows the speed of episodes, beside workers that run ahead to the bound of 8.

The worker, the buffer and Redis are real, while the engine and the trainer only sleep. A step takes 0.5 s and has 8
groups. An episode takes 0.2 s, then ten times as long, and then 0.2 s again, for 40 steps each.
"""

import time
from statistics import fmean

import anyio

from benchmarks.common import redis_server, report, scratch
from buffer.policy import staleness
from tests.support.rig import FakeEngine, open_rig, rules

EPISODE_SECONDS, STEP_SECONDS, STEPS = (0.2, 2.0, 0.2), 0.5, 40
SETTLING_STEPS = 10


async def measure(*, pace: bool) -> list[list[tuple[float, float]]]:
    """For each speed of episodes, and each step: the seconds that the trainer waited, and the batch's staleness."""
    phases: list[list[tuple[float, float]]] = []
    engine = FakeEngine(lambda _: EPISODE_SECONDS[max(len(phases), 1) - 1])
    with scratch() as folder, redis_server(folder) as redis:
        limits = rules(STEPS * len(EPISODE_SECONDS), 8, 8, pace=pace)
        async with open_rig(redis.url, folder, limits, seconds=600, max_turns=1) as rig:
            await rig.add_worker(engine)
            for _ in EPISODE_SECONDS:
                phases.append([])
                for _ in range(STEPS):
                    began = time.monotonic()
                    await rig.train(1, STEP_SECONDS)
                    batch = rig.batches[-1]
                    age = fmean(staleness(batch.step, group.start_version) for group in batch.groups)
                    phases[-1].append((time.monotonic() - began - STEP_SECONDS, age))
    return phases


def summary(steps: list[tuple[float, float]]) -> str:
    def waiting(part: list[tuple[float, float]]) -> float:
        return 1 - STEP_SECONDS / fmean(STEP_SECONDS + waited for waited, _ in part)

    settled = steps[SETTLING_STEPS:]
    last_wait = max((n for n, (waited, _) in enumerate(steps, 1) if waited > STEP_SECONDS / 5), default=0)
    return (
        f"waited {waiting(steps):.0%} of the time, last for long at step {last_wait}, and {waiting(settled):.0%} "
        f"after step {SETTLING_STEPS}; staleness {fmean(age for _, age in steps[-SETTLING_STEPS:]):.1f} at the end"
    )


async def main() -> None:
    results = {"paced": await measure(pace=True), "unpaced": await measure(pace=False)}
    rows = [
        f"{name}, episodes of {seconds} s: {summary(steps)}"
        for name, phases in results.items()
        for seconds, steps in zip(EPISODE_SECONDS, phases, strict=True)
    ]
    report("pacing", rows, results)


if __name__ == "__main__":
    anyio.run(main)
