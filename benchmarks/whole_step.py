"""Seconds for a whole synchronous step in which no group is skipped, beside TRL's GRPOTrainer.

Both sides are set up as in `versus_trl`, but the reward is a random number, so every group has a gradient. Each run's
first step is left out, and the figure is the median of the rest. `--earlier` adds a commit of this project.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import alternate, in_new_process, report, scratch
from benchmarks.versus_trl import Match, coin, run_ours, run_trl
from rollout.tasks.builtin.stock import Stock
from tests.support.servers import ROOT

MATCH = Match(task="benchmarks.versus_trl:coin", reward=coin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--earlier", metavar="COMMIT")
    parser.add_argument("--no-trl", action="store_true")
    options = parser.parse_args()
    with scratch() as folder:
        data = folder / "rows.jsonl"
        data.write_text("\n".join(map(json.dumps, Stock.prompts(turns=1, entries=8))))

        def ours(source: Path) -> list[tuple[float, float]]:
            with tempfile.TemporaryDirectory(dir=folder) as run:
                return run_ours(Path(run), data, options.steps, 0, MATCH, source)

        contestants = {"Saltstream": partial(ours, ROOT)}
        if options.earlier:
            (earlier := folder / "earlier").mkdir()
            archive = subprocess.check_output(["git", "archive", options.earlier], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
            contestants[options.earlier] = partial(ours, earlier)
        if not options.no_trl:
            contestants["TRL"] = partial(in_new_process, run_trl, folder, data, options.steps, 8, 0, MATCH)
        results = alternate(contestants, options.rounds)

    seconds = {name: [[step for step, _ in run[1:]] for run in runs] for name, runs in results.items()}
    medians = {
        name: statistics.median(step for run in runs for step in run) for name, runs in seconds.items()
    }
    lines = [
        f"{name}: {median:.2f} s a step ({', '.join(f'{statistics.median(run):.2f}' for run in seconds[name])} by "
        f"run). Saltstream takes {medians['Saltstream'] / median:.2f} of that"
        for name, median in medians.items()
    ]
    report("whole_step", lines, results)


if __name__ == "__main__":
    main()
