"""Asynchronous training beside synchronous, on the demo, for the losses that lead in rules.py.

It takes about 90 minutes, and can be resumed. A finished run is repeated only if its settings change, so empty `--dir`
after a change to the code.

Every arm is the demo with two changes. Replies have at most 6 tokens, and the environment takes `--pause` seconds
between the two turns, which is longer than a step. The asynchronous arms have a bound of 8, and are paced.

A run's *sampled* reward is that of its last 5 batches, which come from weights older than the trainer's. Its *final*
reward is that of the last weights, on held-out prompts.
"""

import argparse
import math
from bisect import bisect
from functools import partial
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import RESULTS, report
from benchmarks.learning.runs import (
    Record,
    evaluate,
    mean_of,
    parser_for,
    remembered,
    shared_settings,
    table,
    train,
)
from tests.support.runs import ASYNC
from trainer.losses import LOSSES

TURNS, LAST, GOAL = 2, 5, 0.7
BOUND = f"{ASYNC}.max_staleness_steps"
LEADERS = ("ppo", "dppo")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")


def parser(description: str | None, name: str, steps: int, seeds: int) -> argparse.ArgumentParser:
    made = parser_for(description, name, steps)
    made.add_argument("--seeds", type=int, default=seeds)
    made.add_argument("--pause", type=float, default=6.0, help="seconds between an episode's turns")
    return made


def task(options: argparse.Namespace) -> dict[str, Any]:
    return shared_settings(options) | {
        "env.name": "benchmarks.learning.task:SlowStock",
        "env.args.pause": options.pause,
        "env.args.turns": TURNS,
        "generator.max_new_tokens": 6,
    }


def measure(settings: dict[str, Any], folder: Path) -> Record:
    steps = train(folder, settings)
    (folder / "evaluation").mkdir()
    final = evaluate(folder / "evaluation", folder / "run/final", TURNS, settings)
    return {"steps": steps, "final": final["reward_mean"]}


def minutes(run: Record) -> list[float]:
    """When each step ended."""
    return list(accumulate(step["step_seconds"] / 60 for step in run["steps"]))


def sampled_rewards(run: Record) -> list[float]:
    steps = run["steps"]
    return [mean_of(steps[max(0, end - LAST) : end], "reward_mean") for end in range(1, len(steps) + 1)]


def at_goal(run: Record, clock: list[float]) -> float:
    """What `clock` showed when the sampled reward first reached the goal. The first few steps alone cannot do that."""
    points = list(zip(clock, sampled_rewards(run), strict=True))[LAST - 1 :]
    return next((at for at, reward in points if reward >= GOAL), math.inf)


COLUMNS = {
    "Final reward": itemgetter("final"),
    "Mean over the run": lambda run: mean_of(run["steps"], "reward_mean"),
    "Minutes": lambda run: minutes(run)[-1],
    "Staleness": lambda run: mean_of(run["steps"], "staleness_mean"),
    "Trainer's waiting": lambda run: (
        mean_of(run["steps"], "wait_seconds") / mean_of(run["steps"], "step_seconds")
    ),
}


def plot(runs: dict[str, list[Record]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_minute = figure.subplots(1, 2, sharey=True)
    for (name, arm), colour in zip(runs.items(), COLOURS, strict=False):
        rewards = np.array([sampled_rewards(run) for run in arm])
        steps, times = np.arange(rewards.shape[1]) + 1, np.mean([minutes(run) for run in arm], 0)
        for axes, x in ((by_step, steps), (by_minute, times)):
            axes.plot(x, rewards.mean(0), color=colour, label=name)
            axes.fill_between(x, rewards.min(0), rewards.max(0), color=colour, alpha=0.15, linewidth=0)
            axes.grid(visible=True, alpha=0.3)
    by_step.set(xlabel="step", ylabel=f"sampled reward, last {LAST} steps")
    by_step.xaxis.get_major_locator().set_params(integer=True)
    by_minute.set(xlabel="minute")
    by_step.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = parser(__doc__, "staleness", steps=40, seeds=5)
    arguments.add_argument("--losses", nargs="+", choices=LOSSES, default=LEADERS)
    options = arguments.parse_args()
    # With no staleness every ratio is 1, and the losses are the same.
    arms = {"synchronous": {BOUND: 0}} | {loss: {BOUND: 8, "trainer.loss": loss} for loss in options.losses}
    runs: dict[str, list[Record]] = {name: [] for name in arms}
    for seed in range(options.seeds):  # the arms take turns, so that a slow spell falls on all alike
        for name, changes in arms.items():
            settings = task(options) | changes | {"run.seed": seed}
            path = options.dir / f"{name}-{seed}.json"
            runs[name].append(remembered(path, settings, partial(measure, settings)))
    shortest = min(minutes(run)[-1] for arm in runs.values() for run in arm)
    by_minute = {
        f"Sampled reward at {shortest:.1f} minutes": lambda run: sampled_rewards(run)[
            max(1, bisect(minutes(run), shortest)) - 1
        ]
    }
    goals = [
        f"{name}, to {GOAL}: steps {sorted(at_goal(run, [step['step'] for step in run['steps']]) for run in arm)}, "
        f"minutes {sorted(round(at_goal(run, minutes(run)), 1) for run in arm)}"
        for name, arm in runs.items()
    ]
    report("staleness", [*table(COLUMNS | by_minute, runs), *goals], runs)
    plot(runs, RESULTS / "staleness.png")


if __name__ == "__main__":
    main()
