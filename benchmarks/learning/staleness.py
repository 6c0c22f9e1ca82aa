"""What stale samples cost, and which loss and cache policy suit them. It takes about two hours, and can be resumed.

A finished run is repeated only if its settings change, so empty `--dir` after a change to the code.

Every arm is the demo with two changes. Replies have at most 6 tokens, and the environment takes `--pause` seconds
between the two turns. That must be longer than a step, so that an asynchronous run's second turns come after a sync.

A run's *sampled* reward is that of its last 5 batches, which come from weights older than the trainer's. Its *final*
reward is that of the last weights, on held-out prompts. A gap between arms that is only in the first is delay.

The gap in logprob is the audit's, so it shows stale KV and not how far the policy has moved. To save time, only
the first episode of each group in every fifth step is audited.
"""

import shutil
import sys
from functools import partial
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from msgspec.structs import replace

from benchmarks.common import RESULTS, in_new_process, report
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
from buffer.messages import pack_groups, unpack_groups
from tests.support.runs import ASYNC
from trainer.audit import audit
from trainer.losses import LOSSES
from trainer.run_folder.layout import AUDIT

TURNS, LAST, LEAST_CARRIED = 2, 5, 1 / 3
BOUND = f"{ASYNC}.max_staleness_steps"
# Without pacing, workers run ahead to the bound, so these arms show what that much staleness costs.
STALE = {BOUND: 8, f"{ASYNC}.pace": False}
AUDITED = STALE | {"run.audit": True}
ARMS: dict[str, dict[str, Any]] = {
    "bound-0": AUDITED | {BOUND: 0},
    "bound-2": AUDITED | {BOUND: 2},
    "bound-8": AUDITED,
    "bound-8-paced": {BOUND: 8},
    **{name: STALE | {"trainer.loss": name} for name in LOSSES if name != "ppo"},
    "flush": AUDITED | {"generator.use_cache_salt": False, f"{ASYNC}.clear_kv_cache_on_weight_sync": True},
    "neither": AUDITED | {"generator.use_cache_salt": False},
}


def audit_a_sample(run: Path) -> dict[str, Any]:
    for path in (run / AUDIT).glob("step-*.msgpack"):
        kept = int(path.stem.removeprefix("step-")) % 5 == 0
        groups = unpack_groups(path.read_bytes())
        path.write_bytes(pack_groups([replace(one, trajectories=one.trajectories[:kept]) for one in groups]))
    return audit(run)


def measure(settings: dict[str, Any], folder: Path) -> Record:
    record: Record = {"steps": train(folder, settings)}
    if settings[BOUND] == 8 and settings.get("run.audit"):
        record["audit"] = in_new_process(audit_a_sample, folder / "run")
    final = Path(shutil.move(folder / "run/final", folder))
    return record | {"final": evaluate(folder, final, TURNS, settings)["reward_mean"]}


def check_stale(run: Record) -> None:
    """On a machine of another speed, the task may not bring out what is being studied."""
    if (carried := mean_of(run["steps"], "carried_fraction", "sampled_tokens")) < LEAST_CARRIED:
        sys.exit(f"Only {carried:.0%} of the tokens came after a sync. Raise --pause above a step's time.")
    if (reached := max(step["staleness_max"] for step in run["steps"])) < 7:
        sys.exit(f"At bound 8, staleness reached only {reached}. Lower --pause to under two steps' time.")


def minutes(run: Record) -> list[float]:
    """When each step ended."""
    return list(accumulate(step["step_seconds"] / 60 for step in run["steps"]))


def sampled_reward(run: Record, by_minute: float = np.inf) -> float:
    steps = [step for step, ended in zip(run["steps"], minutes(run), strict=True) if ended <= by_minute]
    return mean_of((steps or run["steps"][:1])[-LAST:], "reward_mean")


def overall(key: str, weight: str | None = None) -> Any:
    return lambda run: mean_of(run["steps"], key, weight)


def tables(runs: dict[str, list[Record]]) -> list[str]:
    bounds = {name: runs[name] for name in runs if name.startswith("bound")}
    losses = {name: runs.get(name, runs["bound-8"]) for name in LOSSES}
    caches = {"salt": runs["bound-8"], "flush": runs["flush"], "neither": runs["neither"]}
    shortest = min(minutes(run)[-1] for arm in bounds.values() for run in arm)
    rewards = {"Sampled reward": sampled_reward, "Final reward": itemgetter("final")}
    by_bound = {
        "Minutes": lambda run: minutes(run)[-1],
        f"Sampled reward at {shortest:.1f} minutes": partial(sampled_reward, by_minute=shortest),
        "Staleness": overall("staleness_mean"),
        "Tokens after a sync": overall("carried_fraction", "sampled_tokens"),
    }
    by_loss = {
        "Clipped or masked": overall("clip_fraction", "sampled_tokens"),
        "Staleness": overall("staleness_mean"),
    }
    by_cache = {
        "Cache hits": overall("cache_hit_rate", "prompt_tokens"),
        "Gap, fresh tokens": lambda run: run["audit"]["fresh"]["mean_gap"],
        "Gap, after a sync": lambda run: run["audit"]["carried"]["mean_gap"],
    }
    return [
        *table(rewards | by_bound, bounds),
        "",
        *table(rewards | by_loss, losses),
        "",
        *table(rewards | by_cache, caches),
    ]


def plot(runs: dict[str, list[Record]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_minute = figure.subplots(1, 2, sharey=True)
    for bound, colour in ((0, "#0072b2"), (2, "#009e73"), (8, "#d55e00")):
        arm = runs[f"bound-{bound}"]
        rewards = np.array([[sampled_reward(run, ended) for ended in minutes(run)] for run in arm])
        steps, times = np.arange(rewards.shape[1]) + 1, np.mean([minutes(run) for run in arm], 0)
        for axes, x in ((by_step, steps), (by_minute, times)):
            axes.plot(x, rewards.mean(0), color=colour, label=f"bound {bound}")
            axes.fill_between(x, rewards.min(0), rewards.max(0), color=colour, alpha=0.15, linewidth=0)
            axes.grid(visible=True, alpha=0.3)
    by_step.set(xlabel="step", ylabel=f"sampled reward, last {LAST} steps")
    by_step.xaxis.get_major_locator().set_params(integer=True)
    by_minute.set(xlabel="minute")
    by_step.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = parser_for(__doc__, "staleness", steps=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pause", type=float, default=6.0, help="seconds between an episode's turns")
    options = parser.parse_args()
    shared = shared_settings(options) | {
        "env.name": "benchmarks.learning.task:SlowStock",
        "env.args.pause": options.pause,
        "env.args.turns": TURNS,
        "generator.max_new_tokens": 6,
        "generator.max_groups": 12,  # or the first 9 batches would all be played before the first sync
    }
    runs: dict[str, list[Record]] = {name: [] for name in ARMS}
    for seed in range(options.seeds):  # the arms take turns, so that a slow spell falls on all alike
        for name, changes in ARMS.items():
            settings = shared | changes | {"run.seed": seed}
            runs[name].append(
                remembered(options.dir / f"{name}-{seed}.json", settings, partial(measure, settings))
            )
            if settings.items() >= STALE.items():
                check_stale(runs[name][-1])
    report("staleness", tables(runs), runs)
    plot(runs, RESULTS / "staleness.png")


if __name__ == "__main__":
    main()
