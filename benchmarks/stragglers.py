"""What asynchrony gains when episode lengths have a long tail, beside our own synchronous mode.

The trainer's loop, the worker and Redis are real. The engine and the optimizer only take time: each
turn is log-normal (median 0.1 s, sigma 1) and a step takes 0.5 s. A step has 8 groups of 4
trajectories of 3 turns. The seeds of one mode run side by side, since they mostly sleep.
"""

import math
import multiprocessing
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

import anyio

from benchmarks.common import redis_server, report, scratch
from buffer.messages import Position, Weights
from tests.support.rig import FakeEngine, open_rig, rules
from trainer.learner.learner import ForwardStats
from trainer.loop import Trainer
from trainer.prefix_tree.packing import PassLimits
from trainer.run_folder.checkpoints import State
from trainer.settings import TrainerSettings

STEPS, SEEDS = 60, 4
MODES = {
    "synchronous": {},
    "wait": {"bound": 4, "pace": True},
    "wait, unpaced": {"bound": 4},
    "drop": {"bound": 4, "on_stale": "drop", "pace": True},
    "drop, unpaced": {"bound": 4, "on_stale": "drop"},
    "wait, bound 16": {"bound": 16, "pace": True},
    "wait, bound 16, unpaced": {"bound": 16},
}


class TimedOptimizer:
    """Stands in for the annotator, the learners, the publisher, the log and the checkpoints."""

    interrupted = threading.Event()
    limits, probe_tokens = PassLimits(1), ()

    def __init__(self, rig):
        self.rig = rig

    async def annotate(self, groups):
        return []

    def backward(self, _, stoppable):
        time.sleep(0.5)
        return ForwardStats([])

    def update(self, step):
        return 0.0

    def probe(self, tokens):
        return None

    def add_step(self, batch, _):
        self.rig.batches.append(batch)

    async def publish(self, version, probe):
        await self.rig.consumer.publish(Weights("a", version, "path"))
        return {}

    async def write_step(self):
        pass

    def begin(self, position, copy):
        return State("a", position, {}), copy

    def finish(self, _):
        pass


def seconds_for(mode: str, seed: int) -> tuple[float, float]:
    """The run's time, and its mean staleness."""

    def delay(request):
        return random.Random(request.seed + seed).lognormvariate(math.log(0.1), 1)

    async def run(url, folder):
        task = {"env": {"args": {"turns": 3}}, "n_samples_per_prompt": 4}
        async with open_rig(url, folder, rules(STEPS, 8, **MODES[mode]), seconds=900, **task) as rig:
            began, optimizer = time.monotonic(), TimedOptimizer(rig)
            await rig.add_worker(FakeEngine(delay))
            settings = TrainerSettings(steps=STEPS, checkpoint_every=0)
            await Trainer(settings, rig.consumer, *[optimizer] * 5, None, Position(), lambda: None).train()
            rig.assert_rules_held()
            ages = [batch.step - 1 - group.start_version for batch in rig.batches for group in batch.groups]
            return time.monotonic() - began, fmean(ages)

    with scratch() as folder, redis_server(folder) as redis:
        return anyio.run(run, redis.url, folder)


def main() -> None:
    with ProcessPoolExecutor(SEEDS, multiprocessing.get_context("spawn")) as pool:
        results = {mode: list(pool.map(partial(seconds_for, mode), range(SEEDS))) for mode in MODES}
    seconds = {mode: [taken for taken, _ in runs] for mode, runs in results.items()}
    rows = []
    for mode, runs in seconds.items():
        ratios = [base / own for base, own in zip(seconds["synchronous"], runs, strict=True)]
        speed_up = sum(seconds["synchronous"]) / sum(runs)
        rows.append(
            f"{mode}: {sum(runs) / SEEDS:.1f} s, {speed_up:.2f}x (seeds: {min(ratios):.2f} to {max(ratios):.2f}), "
            f"staleness {fmean(age for _, age in results[mode]):.1f}"
        )
    report("stragglers", rows, results)


if __name__ == "__main__":
    main()
