"""The status as text and as JSON."""

from typing import Any

import msgspec

from buffer.client.snapshot import Snapshot
from buffer.text import printable
from trainer.episode_view import for_terminal, trajectory_lines
from trainer.run_folder.state import FolderState
from trainer.status.diagnosis import diagnose, diagnose_folder

MOST_WORKERS = 20


def as_json(name: str, run: Snapshot) -> dict[str, Any]:
    workers = [
        msgspec.structs.asdict(w.report) | {"in_flight": w.running, "heartbeat_age_s": w.silent_ms / 1000}
        for w in run.workers
    ]
    state = {
        "run": name,
        "step": run.step,
        "steps": run.steps,
        "version": run.version,
        "lineage": run.lineage,
        "finished": run.finished,
        "ended": "finished" if run.finished else None,
        "trainer_live": run.trainer_live,
        "in_flight": run.in_flight,
        "buffered": run.buffered,
        "pending": run.pending,
        "staleness": run.staleness,
        "max_staleness_steps": run.bound,
        "paced_lead": run.lead if run.is_paced else None,
        "cache_hit_rate": run.cache_hit_rate,
        "bottleneck": diagnose(run),
        "workers": workers,
        "errors": run.errors,
        "trajectory": run.sample,
    }
    return dict(msgspec.to_builtins(state))


def as_text(name: str, run: Snapshot) -> str:
    staleness = "-" if run.staleness is None else run.staleness
    hits = "-" if run.cache_hit_rate is None else f"{run.cache_hit_rate:.0%}"
    lines = [
        f"Run {name}: step {run.step} of {run.steps}, version {run.version}",
        f"Groups: {run.in_flight} in flight, {run.buffered} buffered. "
        f"Staleness {staleness} (bound {run.bound}). Cache hits {hits}",
        *(
            [f"Pacing holds work back: {run.lead} groups may start ahead of the next batch"]
            if run.is_paced
            else []
        ),
        "",
        diagnose(run).sentence,
        *_workers(run),
    ]
    if run.errors:
        lines += ["", "Recent errors"]
    for error in run.errors:
        prompt = error.prompt_id and f", prompt {error.prompt_id}"
        summary = error.error.partition("\n")[0][:200]
        lines.append(f"  {error.age_s:.0f} s ago, {error.worker}{prompt}, {error.kind}: {summary}")
    if run.sample:
        lines += ["", *trajectory_lines(run.sample)]
    return for_terminal(lines)


def _workers(run: Snapshot) -> list[str]:
    if not run.workers:
        return []
    rows = [["worker", "engine", "version", "tokens/s", "busy", "in flight", "heartbeat"]]
    for worker in sorted(run.workers, key=lambda worker: worker.report.name)[:MOST_WORKERS]:
        report, heard = worker.report, f"{worker.silent_ms / 1000:.1f} s ago"
        version = "-" if report.version is None else str(report.version)
        figures = [f"{report.tokens_per_second:.1f}", f"{report.busy:.0%}", str(worker.running)]
        rows.append([report.name, report.engine or "-", version, *figures, heard])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(run.workers) > MOST_WORKERS:
        table.append(f"and {len(run.workers) - MOST_WORKERS} more; --json has all")
    return ["", *table]


def without_redis(folder: FolderState, problem: str) -> tuple[dict[str, Any], str]:
    """The JSON and the text for a run whose trainer is not in Redis. The JSON has its usual fields."""
    verdict, finished = diagnose_folder(folder, problem), folder.ended == "finished"
    run = Snapshot(taken=folder.step, version=folder.step, steps=folder.steps, finished=finished)
    state = as_json(folder.name, run) | {"ended": folder.ended, "bottleneck": msgspec.to_builtins(verdict)}
    of = f" of {folder.steps}" if folder.steps else ""
    return state, printable(f"Run {folder.name}: step {folder.step}{of}\n\n{verdict.sentence}")
