"""What salt and flush cost and buy: one task with a long shared system prompt, under three policies."""

import argparse
import json
import shutil
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import MODEL, RESULTS, report, scratch, vllm_server
from rollout.tasks.builtin.stock import PEOPLE, SYSTEM, Stock
from tests.support.runs import ASYNC, as_arguments, lines
from tests.support.servers import Process
from trainer.audit import audit

POLICIES = {
    "neither": {"generator.use_cache_salt": False},
    "salt": {},
    "flush": {"generator.use_cache_salt": False, f"{ASYNC}.clear_kv_cache_on_weight_sync": True},
}
COLOURS = {"neither": "#d55e00", "salt": "#0072b2", "flush": "#009e73"}
HOUSE_RULES = " ".join(
    f"{name} works at till {n} and signs for deliveries on day {n}." for n, name in enumerate(PEOPLE, 1)
)


def train(folder: Path, steps: int, changes: dict) -> dict:
    rows = Stock.prompts(rows=64)
    for row in rows:
        row["prompt"][0]["content"] = f"{HOUSE_RULES} {SYSTEM}"
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "run.dir": str(folder / "run"),
        "run.audit": True,
        "model.name": MODEL,
        "env.name": "stock",
        "data.train": str(folder / "rows.jsonl"),
        "generator.n_samples_per_prompt": 4,
        "generator.max_new_tokens": 10,
        "generator.max_groups": 2,  # groups then start all through the run, as they do in a long one
        "trainer.steps": steps,
        "trainer.batch_size": 2,
        "trainer.lr": 3e-5,
        f"{ASYNC}.max_staleness_steps": 1,
    } | changes
    Process.module("trainer.main", *as_arguments(settings), log=folder / "trainer.log").wait(seconds=3600)
    metrics, result = lines(settings, "metrics"), audit(folder / "run")
    shutil.rmtree(folder / "run")
    later = metrics[1:]  # the first step includes start-up
    return result | {
        "prefill_tokens": sum(m["prompt_tokens"] - m["cached_tokens"] for m in metrics),
        "tokens_per_second": sum(m["sampled_tokens"] for m in later) / sum(m["step_seconds"] for m in later),
    }


def plot(results: dict, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (engine, runs) in zip(figure.subplots(1, 2, sharey=True), results.items(), strict=True):
        for policy, run in runs.items():
            for kind, style in (("fresh", "o-"), ("carried", "x:")):
                points = [(s["step"], s[kind]["mean_gap"]) for s in run["steps"] if s[kind]["tokens"]]
                if points:
                    axes.plot(
                        *zip(*points, strict=True), style, color=COLOURS[policy], label=f"{policy}, {kind}"
                    )
        axes.set(title=engine, xlabel="step", yscale="log")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("mean gap in logprob")
    labelled = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(labelled.values(), labelled.keys(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    steps = parser.parse_args().steps
    with scratch() as folder:
        results = {"embedded": {name: train(folder, steps, policy) for name, policy in POLICIES.items()}}
        with vllm_server(MODEL, folder, threads="1") as server:
            urls = {"engine.urls": [server.url]}
            results["vLLM"] = {name: train(folder, steps, policy | urls) for name, policy in POLICIES.items()}
    rows = [
        f"{engine}, {policy}: prefill {run['prefill_tokens']} tokens "
        f"({run['prefill_tokens'] / runs['neither']['prefill_tokens']:.2f}x), {run['tokens_per_second']:.1f} tokens/s "
        f"({run['tokens_per_second'] / runs['neither']['tokens_per_second']:.2f}x), fresh {run['fresh']}, "
        f"carried {run['carried']}, audit {'passed' if run['ok'] else 'failed'}"
        for engine, runs in results.items()
        for policy, run in runs.items()
    ]
    report("freshness", rows, results)
    plot(results, RESULTS / "freshness.png")


if __name__ == "__main__":
    main()
