"""Shows the state of a run, what limits it, and one trajectory. After the run, says how it ended."""

import argparse
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import anyio
import msgspec

from buffer.cli import command_parser, printable, run_command
from buffer.client.connection import RedisConnection
from buffer.errors import ConfigError, RedisUnavailable
from buffer.settings import REDIS_URL
from buffer.status.diagnosis import diagnose, diagnose_folder
from buffer.status.folder import FolderState, read_folder
from buffer.status.snapshot import Snapshot, take_snapshot
from buffer.transcript import Transcript

WATCH_SECONDS = 2.0
MOST_WORKERS = 20
CLEAR_SCREEN = "\x1b[H\x1b[2J"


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
        lines += ["", *_conversation(run.sample)]
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def _workers(run: Snapshot) -> list[str]:
    rows = [["worker", "engine", "version", "tokens/s", "busy", "in flight", "heartbeat"]]
    for worker in sorted(run.workers, key=lambda worker: worker.report.name)[:MOST_WORKERS]:
        report, heard = worker.report, f"{worker.silent_ms / 1000:.1f} s ago"
        version = "-" if report.version is None else str(report.version)
        figures = [f"{report.tokens_per_second:.1f}", f"{report.busy:.0%}", str(worker.running)]
        rows.append([report.name, report.engine or "-", version, *figures, heard])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    more = [f"and {len(run.workers) - MOST_WORKERS} more; --json has all"] * (len(run.workers) > MOST_WORKERS)
    return ["", *table, *more] if run.workers else []


def _conversation(sample: Transcript) -> list[str]:
    """Each line of the trajectory follows a `|`, so that model text cannot be mistaken for status output."""
    rewards = " ".join(f"{reward:.3g}" for reward in sample.rewards)
    rewards += f", and {sample.unscored} with no score" if sample.unscored else ""
    lines = [
        f"A trajectory of prompt {sample.prompt_id}, trained on in step {sample.step}",
        f"Salt {sample.salt}. Reward {sample.reward:.3g}; its group's: {rewards}",
    ]
    version = sample.start_version
    for piece in sample.pieces:
        if piece.version not in (None, version):
            lines.append(f"  -- the weights changed from version {version} to {piece.version} --")
        version = version if piece.version is None else piece.version
        label = f"model v{version}" if piece.source == "model" else piece.source
        for index, line in enumerate(piece.text.strip("\n").split("\n")):
            lines.append(f"  {'' if index else label:>11} | {line}")
    return lines + [f"  and {sample.omitted} more parts"] * bool(sample.omitted)


def is_alive(who: str, run: Snapshot) -> bool:
    if who == "trainer":
        return run.trainer_live
    # A worker's name is HOST-PID or its --name, followed by four random hex digits.
    pattern = re.escape(who) + r"((-\d+)?-[0-9a-f]{4})?"
    return any(re.fullmatch(pattern, worker.report.name) for worker in run.live_workers)


async def _show(arguments: argparse.Namespace, connection: RedisConnection) -> int:
    await connection.connect(0, quiet=True)
    run = await take_snapshot(connection)
    if arguments.alive:
        return 0 if is_alive(arguments.alive, run) else 1
    if not (run.id or run.trainer_live or run.workers or arguments.watch):
        others = ", ".join(await connection.runs()) or "none"
        raise ConfigError(
            f"Redis at {connection.address} has no run {arguments.run!r}. Set --run to one of its runs: {others}."
        )
    while True:
        _print(arguments, as_json(arguments.run, run), as_text(arguments.run, run))
        if not arguments.watch or run.finished:
            return 0
        await anyio.sleep(WATCH_SECONDS)
        try:
            run = await take_snapshot(connection)
        except RedisUnavailable:
            print(
                f"Redis at {connection.address} has gone. A private one stops with its run.", file=sys.stderr
            )
            return 0


async def _show_folder(arguments: argparse.Namespace) -> int:
    """The folder is read anew each time, since it tells when the run has ended, and where its Redis now is."""
    while True:
        folder = read_folder(arguments.run_dir)
        run, problem = Snapshot(), ""
        # Workers that were started by hand outlive a trainer.
        needs_redis = not folder.ended or arguments.alive not in (None, "trainer")
        if needs_redis and (url := arguments.redis or folder.redis_url):
            try:
                run = await _snapshot_at(url, folder.name)
            except RedisUnavailable as error:
                problem = str(error)
        if arguments.alive:
            return 0 if is_alive(arguments.alive, run) else 1
        if run.trainer_live:
            _print(arguments, as_json(folder.name, run), as_text(folder.name, run))
        else:
            _print(arguments, *_without_redis(folder, problem))
        if not arguments.watch or folder.ended:
            return 0
        await anyio.sleep(WATCH_SECONDS)


async def _snapshot_at(url: str, name: str) -> Snapshot:
    connection = RedisConnection(url, name, "status")
    try:
        return await take_snapshot(connection)
    except ConfigError as error:
        raise ConfigError(
            f"{error} The folder does not keep the password of a Redis that you run. Give the whole URL "
            f"in ${REDIS_URL}, or with --redis."
        ) from None
    finally:
        await connection.close()


def _without_redis(folder: FolderState, problem: str) -> tuple[dict[str, Any], str]:
    """The JSON, which has the same fields as at any other time, and the text."""
    verdict, finished = diagnose_folder(folder, problem), folder.ended == "finished"
    run = Snapshot(taken=folder.step, version=folder.step, steps=folder.steps, finished=finished)
    state = as_json(folder.name, run) | {"ended": folder.ended, "bottleneck": msgspec.to_builtins(verdict)}
    of = f" of {folder.steps}" if folder.steps else ""
    return state, printable(f"Run {folder.name}: step {folder.step}{of}\n\n{verdict.sentence}")


def _print(arguments: argparse.Namespace, state: dict[str, Any], text: str) -> None:
    if arguments.json:
        text = json.dumps(state)
    elif arguments.watch:
        text = CLEAR_SCREEN + _fitted(text) if sys.stdout.isatty() else text + "\n"
    print(text, flush=True)


def _fitted(text: str) -> str:
    """As many lines as the terminal shows at once, so that the first stay in view."""
    columns, rows = shutil.get_terminal_size()
    lines = [line[at : at + columns] for line in text.split("\n") for at in range(0, len(line) or 1, columns)]
    return "\n".join(lines[: rows - 1])


async def _main(arguments: argparse.Namespace) -> int:
    connection = RedisConnection(arguments.redis, arguments.run, "status")
    try:
        return await _show(arguments, connection)
    finally:
        await connection.close()


def main() -> int:
    parser = command_parser("buffer.status", __doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("run_dir", metavar="RUN_DIR", nargs="?", type=Path, help="the run's folder")
    which.add_argument(
        "--run", metavar="NAME", help="the trainer's run.name, where its folder is not at hand"
    )
    parser.add_argument(
        "--redis", metavar="URL", help=f"the run's Redis (default: the folder's, or with --run ${REDIS_URL})"
    )
    parser.add_argument(
        "--watch", action="store_true", help="show it again every 2 seconds, until the run ends"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON instead")
    parser.add_argument(
        "--alive",
        metavar="WHO",
        help="print nothing, and exit 1 unless `trainer`, or a worker's host or name, is alive",
    )
    arguments = parser.parse_args()
    if arguments.run_dir:
        return anyio.run(_show_folder, arguments)
    arguments.redis = arguments.redis or os.environ.get(REDIS_URL)
    if not arguments.redis:
        parser.error(f"--run needs --redis or ${REDIS_URL}. Or give the run's folder instead")
    return anyio.run(_main, arguments)


if __name__ == "__main__":
    run_command(main)
