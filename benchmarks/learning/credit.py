"""Turn credit beside episode credit, on the demo with four questions in an episode and a reward for each."""

from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks.common import report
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

TURNS = 4


def measure(settings: dict[str, Any], folder: Path) -> Record:
    steps = train(folder, settings)
    final = evaluate(folder, folder / "run/final", TURNS, settings)
    return {"steps": steps, "final": final["reward_mean"]}


def main() -> None:
    parser = parser_for(__doc__, "credit", steps=12)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    shared = shared_settings(options) | {"env.args.turns": TURNS, "generator.max_new_tokens": 6}
    runs: dict[str, list[Record]] = {"episode": [], "turn": []}
    for seed in range(options.seeds):
        for credit, arm in runs.items():
            settings = shared | {"trainer.credit": credit, "run.seed": seed}
            arm.append(
                remembered(options.dir / f"{credit}-{seed}.json", settings, partial(measure, settings))
            )
    columns = {
        "Sampled reward, all steps": lambda run: mean_of(run["steps"], "reward_mean"),
        "Final reward": itemgetter("final"),
    }
    report("credit", table(columns, runs), runs)


if __name__ == "__main__":
    main()
