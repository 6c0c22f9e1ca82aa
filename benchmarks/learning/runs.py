"""Trains variants of the demo by its own command, and keeps each finished run's figures in a file."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.common import RESULTS, scratch
from rollout.tasks.builtin.stock import Stock
from tests.support.runs import as_arguments, lines
from tests.support.servers import ROOT, Process

DEMO = ROOT / "trainer/demo.toml"
TRAINING_ROWS, EVALUATION_ROWS = 512, 128
Record = dict[str, Any]


def parser_for(description: str | None, name: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", type=Path, default=RESULTS / name, help="for the figures of finished runs")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--dtype", default="float32", help="bfloat16 is faster on a GPU, or a CPU with AMX")
    return parser


def shared_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "trainer.steps": options.steps,
        "trainer.checkpoint_every": 0,
        "trainer.compute_dtype": options.dtype,
    }


def remembered(path: Path, settings: dict[str, Any], measure: Callable[[Path], Record]) -> Record:
    """Calls `measure` with a scratch folder, unless `path` has its result for the same settings.

    A run that was stopped half-way starts again, so that its times hold.
    """
    if path.exists() and (record := json.loads(path.read_text()))["settings"] == settings:
        return record
    print(f"Running {path.stem}", flush=True)
    with scratch() as folder:
        record = measure(folder) | {"settings": settings}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_text(json.dumps(record))
    path.with_suffix(".tmp").replace(path)
    return record


def _command(module: str, folder: Path, settings: dict[str, Any], *flags: str) -> str:
    arguments = as_arguments(settings | {"run.dir": str(folder / "run")})
    process = Process.module(
        module, DEMO, *arguments, *flags, log=folder / f"{module}.log", OMP_NUM_THREADS=None
    )
    try:
        return process.wait(seconds=3600)
    finally:
        process.kill()


def train(folder: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Each step's metrics. The run is left in `folder`/run."""
    _command("trainer.main", folder, settings)
    return lines({"run.dir": folder / "run"}, "metrics")


def evaluate(folder: Path, model: Path | None, turns: int, trained_with: dict[str, Any]) -> dict[str, Any]:
    """One episode, sampled as in training, on each of the stock prompts that follow those of training.

    Without `model`, it is the demo's initial one.
    """
    rows = Stock.prompts(turns, rows=TRAINING_ROWS + EVALUATION_ROWS)[TRAINING_ROWS:]
    (folder / "held-out.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {name: value for name, value in trained_with.items() if name == "generator.max_new_tokens"}
    settings |= {"data.eval": str(folder / "held-out.jsonl"), "generator.eval_samples": 1}
    settings |= {"model.dtype": trained_with["trainer.compute_dtype"]} | (
        {"model.name": str(model)} if model else {}
    )
    printed = _command("trainer.evaluate", folder, settings, "--json")
    return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))


def spread(values: Iterable[float]) -> str:
    """The mean over seeds, then the lowest and the highest. Small values keep two significant digits."""
    values = list(values)
    form = ".2g" if 0 < max(values) < 0.1 else ".2f"
    return f"{statistics.fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def mean_of(steps: list[dict[str, Any]], key: str, weight: str | None = None) -> float:
    known = [step for step in steps if step[key] is not None]
    return statistics.fmean(
        [step[key] for step in known], [step[weight] for step in known] if weight else None
    )


def table(columns: dict[str, Callable[[Record], float]], arms: dict[str, list[Record]]) -> list[str]:
    """In Markdown, with a row for each arm."""
    rows = [
        [name, *(spread(map(figure, runs)) for figure in columns.values())] for name, runs in arms.items()
    ]
    return [f"| {' | '.join(row)} |" for row in (["", *columns], ["---"] * (len(columns) + 1), *rows)]
