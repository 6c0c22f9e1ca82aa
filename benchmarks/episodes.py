"""What keeping episodes adds to a step, and the time to read one step of a short run and of a long one.

Two real runs differ by far more than 2%, so the cost is not taken as their difference. The demo trains for a few
steps, synchronously. Its episodes are then sent along their path again, with and without what is kept of them:

- the workers record each turn, and encode the group;
- the group goes into a real Redis and out again;
- the trainer decodes it, and compresses the step, writes it and syncs it to disk. The folder is full, so it also
  deletes the oldest step.

All three differences are added, as if none overlapped with other work, and divided by the demo's fastest step.
A large step of generated text takes the same path, to show how the cost grows.

For reading, the demo's episodes are written as each step of two runs, one ten times as long as the other.
"""

import argparse
import itertools
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from redis import Redis

from benchmarks.common import CORES, MODEL, alternate, medians, redis_server, report, scratch
from buffer.messages import Episode, Group, Trajectory, Transition, episodes_of, pack_groups, unpack_groups
from rollout.chat.episode_log import EpisodeLog
from tests.support.runs import ASYNC, as_arguments, lines
from tests.support.servers import ROOT, Process
from trainer.run_folder.episode_files import EpisodeWriter, read_episodes
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import IDENTITY

SAMPLES, SHORT_RUN, TARGET = 8, 100, 0.02
SIDES = ("workers", "Redis", "trainer")


def train_demo(folder: Path, model: str, steps: int) -> float:
    """Returns the seconds of its fastest step, which gives the highest share."""
    settings = {
        "run.dir": str(folder),
        "model.name": model,
        "trainer.steps": steps,
        "trainer.checkpoint_every": 0,
        f"{ASYNC}.max_staleness_steps": 0,
    }
    arguments = (ROOT / "trainer/demo.toml", *as_arguments(settings))
    Process.module("trainer.main", *arguments, log=folder.with_suffix(".log"), OMP_NUM_THREADS=CORES).wait(
        seconds=900
    )
    return min(line["step_seconds"] for line in lines(settings, "metrics"))


def large_step(template: Episode) -> list[Episode]:
    """32 prompts of 1,000 words, each with 8 replies of 3,000."""
    rng = random.Random(0)
    words = [rng.randbytes(3).hex() for _ in range(5000)]

    def message(role: str, count: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=count))}

    return [
        replace(template, messages=[prompt, message("assistant", 3000)], turn_rewards=[1.0])
        for prompt in [message("user", 1000) for _ in range(32)]
        for _ in range(SAMPLES)
    ]


def as_played(episode: Episode, keep: bool) -> Trajectory:
    """As a worker builds it. The tokens are left out, since they cost the same either way."""
    if not keep:
        return Trajectory(sequences=[], reward=episode.reward)
    log, shown = EpisodeLog(), []
    for message in episode.messages:
        if message["role"] == "assistant":
            log.add_turn(shown, message["content"])
            log.add_figures(episode.rewards, episode.metrics)
            shown = []
        else:
            shown.append(message)
    return Trajectory(
        sequences=[],
        reward=episode.reward,
        transitions=[Transition(0, 0, 0, reward) for reward in episode.turn_rewards],
        messages=log.messages,
        rewards=log.rewards,
        metrics=log.metrics,
    )


def one_step(episodes: list[Episode], redis: Redis, write: Callable[..., None] | None) -> dict[str, float]:
    """The seconds of each side. Without `write`, nothing is kept."""
    fields = {
        "ticket": 0,
        "prompt_id": "0",
        "epoch": 0,
        "lineage": "",
        "start_version": 0,
        "salt": None,
        "worker": "",
    }
    clock = [time.perf_counter()]
    trajectories = [as_played(episode, keep=bool(write)) for episode in episodes]
    sent = [
        pack_groups([Group(trajectories=trajectories[at : at + SAMPLES], **fields)])
        for at in range(0, len(episodes), SAMPLES)
    ]
    clock.append(time.perf_counter())
    received = [redis.set("group", data) and redis.get("group") for data in sent]
    clock.append(time.perf_counter())
    groups = [group for data in received for group in unpack_groups(data)]
    if write:
        write([episode for group in groups for episode in episodes_of(group)])
    clock.append(time.perf_counter())
    return {side: end - start for side, (start, end) in zip(SIDES, itertools.pairwise(clock), strict=True)}


def cost(path: Path, episodes: list[Episode], redis: Redis, rounds: int) -> dict[str, float]:
    """The seconds that keeping adds to each side, and the bytes on disk."""
    steps = itertools.count(2)
    with (folder := RunFolder(path)).owned(60):
        EpisodeWriter(folder, 0, 1000).write(1, episodes)
        size = next(path.glob("episodes/*")).stat().st_size
        writer = EpisodeWriter(folder, 1, 1.5 * size / 1e6)  # room for one step
        contestants = {
            "kept": partial(one_step, episodes, redis, lambda kept: writer.write(next(steps), kept)),
            "not kept": partial(one_step, episodes, redis, None),
        }
        results = alternate(contestants, rounds)
    added = {side: medians(results, side)["kept"] - medians(results, side)["not kept"] for side in SIDES}
    return added | {"seconds": sum(added.values()), "bytes": size}


def seconds(function: Callable[..., Any], *args: Any, **more: Any) -> float:
    began = time.perf_counter()
    function(*args, **more)
    return time.perf_counter() - began


def reading(demo: Path, episodes: list[Episode], rounds: int) -> dict[str, dict[str, float]]:
    """The seconds to read the middle step of each run, by the function and by the whole command."""
    functions, commands = {}, {}
    for name, steps in (("short", SHORT_RUN), ("long", 10 * SHORT_RUN)):
        with (folder := RunFolder(demo.with_name(name))).owned(60):
            shutil.copy(demo / IDENTITY, folder.path)
            writer = EpisodeWriter(folder, 0, 1000)
            for step in range(1, steps + 1):
                writer.write(step, [replace(episode, step=step) for episode in episodes])
        command = [sys.executable, "-m", "trainer.episodes", folder.path, "--step", str(steps // 2)]
        functions[name] = partial(seconds, read_episodes, folder.path, steps // 2)
        commands[name] = partial(seconds, subprocess.check_output, command, cwd=ROOT)
    return {
        "read_episodes": medians(alternate(functions, 50 * rounds)),
        "the whole command": medians(alternate(commands, rounds)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=2, help="of the demo")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with scratch() as folder:
        step = train_demo(folder / "demo", options.model, options.steps)
        episodes = read_episodes(folder / "demo", options.steps)
        with redis_server(folder) as server, Redis.from_url(server.url) as redis:
            small = cost(folder / "small", episodes, redis, options.rounds)
            large = cost(folder / "large", large_step(episodes[0]), redis, options.rounds)
        reads = reading(folder / "demo", episodes, options.rounds)

    def described(added: dict[str, float]) -> str:
        sides = ", ".join(f"{side} {added[side] * 1e3:.1f}" for side in SIDES)
        return f"{added['seconds'] * 1e3:.1f} ms ({sides}) and {added['bytes'] / 1e3:,.1f} kB"

    rows = [
        f"the demo's step: {described(small)}, or {small['seconds'] / step:.3%} of its {step:.1f} s",
        f"256 episodes of 4,000 words: {described(large)}, or {TARGET:.0%} of {large['seconds'] / TARGET:.1f} s",
        *(
            f"one step by {how}: {times['short'] * 1e3:.2f} ms among {SHORT_RUN} steps, {times['long'] * 1e3:.2f} ms "
            f"among {10 * SHORT_RUN:,} ({times['long'] / times['short']:.2f}x)"
            for how, times in reads.items()
        ),
    ]
    report("episodes", rows, {"step_seconds": step, "demo": small, "large": large, "reading": reads})


if __name__ == "__main__":
    main()
