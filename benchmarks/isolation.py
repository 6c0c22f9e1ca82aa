"""Task code in processes, beside `env.processes=0`, which runs it on the worker's threads.

The demo is synchronous here, so that both sides sample and train on the very same tokens. The other cases play
groups of 8 on an engine that answers at once. Times include starting the processes, but not importing the task.
Memory is the proportional set size of the worker and all its descendants, with every episode inside a call.
"""

import argparse
import asyncio
import json
import statistics
import time
from functools import partial
from pathlib import Path

import anyio
import psutil

from benchmarks.common import CORES, ROOT, alternate, in_new_process, medians, report, scratch
from buffer.messages import Lease
from rollout import Step
from rollout.groups import GroupMaker
from rollout.tasks.players import open_player
from rollout.worker import raise_open_file_limit
from tests.support.rig import FakeEngine, prompt_at, word_chat, worker_spec
from tests.support.servers import Process

SIDES = {"processes": None, "threads": 0}
COMPUTE_SECONDS = 0.25


def compute(completion, row, arrivals):
    end = time.thread_time() + COMPUTE_SECONDS
    while time.thread_time() < end:
        pass
    return 1.0


def sleep(completion, row, arrivals):
    time.sleep(2)
    return 1.0


def block(completion, row, arrivals):
    with open(arrivals, "a") as file:
        file.write(".")
    time.sleep(600)


class Blocking:
    def __init__(self, row, arrivals):
        self.arrivals = arrivals

    def step(self, action):
        block(action, {}, self.arrivals)


class Awaiting(Blocking):
    async def step(self, action):
        with open(self.arrivals, "a") as file:
            file.write(".")
        await asyncio.sleep(600)


class Instant(Blocking):
    def step(self, action):
        return Step(done=True)


async def play(folder: Path, name: str, episodes: int, processes: int | None, hold: bool) -> float:
    """Seconds for all episodes, or with `hold`, megabytes once all are in a call."""
    (arrivals := folder / "arrivals").touch()
    env = {
        "name": f"benchmarks.isolation:{name}",
        "args": {"arrivals": str(arrivals)},
        "processes": processes,
    }
    spec, engine = worker_spec(folder, env | {"timeout_s": 900}, n_samples_per_prompt=8), FakeEngine()
    engine.version = "run:a:0"
    async with open_player(spec, word_chat(), print) as player:
        if processes != 0:
            await player.ready.wait()
        maker, began = GroupMaker("run", spec, player, engine), time.monotonic()
        async with anyio.create_task_group() as groups:
            for ticket in range(episodes // 8):
                groups.start_soon(
                    maker.make, Lease(str(ticket), prompt_at(ticket), "a", 0, 0), "w", "float32"
                )
            if hold:
                while arrivals.stat().st_size < episodes:
                    await anyio.sleep(0.1)
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                megabytes = sum(process.memory_full_info().pss for process in family) / 2**20
                groups.cancel_scope.cancel()
        return megabytes if hold else time.monotonic() - began


def measure(name: str, episodes: int, processes: int | None, hold: bool = False) -> float:
    raise_open_file_limit()
    with scratch() as folder:
        return anyio.run(play, folder, name, episodes, processes, hold)


def demo(steps: int, processes: int | None) -> float:
    settings = [
        f"trainer.steps={steps}",
        "trainer.fully_async.max_staleness_steps=0",
        "trainer.checkpoint_every=0",
    ]
    with scratch() as folder:
        settings += [f"run.dir={folder}/run", *(["env.processes=0"] if processes == 0 else [])]
        run = Process.module(
            "trainer.main", ROOT / "trainer/demo.toml", *settings, log=folder / "log", OMP_NUM_THREADS=CORES
        )
        run.wait(seconds=3600)
        _, *lines = (folder / "run/metrics.jsonl").read_text().splitlines()  # the first includes the start
        return statistics.fmean(json.loads(line)["step_seconds"] for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo-steps", type=int, default=5, help="0 leaves the demo out")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    cases = {
        "64 rewards that compute, seconds": partial(in_new_process, measure, "compute", 64),
        "64 rewards that sleep for 2 s, seconds": partial(in_new_process, measure, "sleep", 64),
        "2,000 episodes that do nothing, seconds": partial(in_new_process, measure, "Instant", 2000),
        "504 blocked environments, MB": lambda side: in_new_process(measure, "Blocking", 504, side, True),
        "504 blocked reward functions, MB": lambda side: in_new_process(measure, "block", 504, side, True),
        "2,000 awaiting environments, MB": lambda side: in_new_process(measure, "Awaiting", 2000, side, True),
    } | ({"a step of the demo, seconds": partial(demo, options.demo_steps)} if options.demo_steps else {})
    raw = {
        case: alternate({side: partial(run, processes) for side, processes in SIDES.items()}, options.rounds)
        for case, run in cases.items()
    }
    rows = []
    for case, results in raw.items():
        ours, threads = medians(results).values()
        rows.append(f"{case}: {ours:.2f} beside {threads:.2f} on threads ({ours / threads:.2f}x)")
    busy = (
        64 * COMPUTE_SECONDS / int(CORES) / seconds for seconds in medians(next(iter(raw.values()))).values()
    )
    report(
        "isolation", [*rows, "cores kept busy by computing rewards: {:.0%} beside {:.0%}".format(*busy)], raw
    )


if __name__ == "__main__":
    main()
