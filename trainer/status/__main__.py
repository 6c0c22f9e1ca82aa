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

from buffer.client.connection import RedisConnection
from buffer.client.snapshot import Snapshot, take_snapshot
from buffer.errors import ConfigError, RedisUnavailable
from buffer.settings import REDIS_URL
from rollout.cli import command_parser, run_command
from trainer.run_folder.state import read_folder
from trainer.status.display import as_json, as_text, without_redis

WATCH_SECONDS = 2.0
CLEAR_SCREEN = "\x1b[H\x1b[2J"


def is_alive(who: str, run: Snapshot) -> bool:
    if who == "trainer":
        return run.trainer_live
    # A worker's name is HOST-PID or its --name, followed by four random hex digits.
    pattern = re.escape(who) + r"((-\d+)?-[0-9a-f]{4})?"
    return any(re.fullmatch(pattern, worker.report.name) for worker in run.live_workers)


async def _show_redis(arguments: argparse.Namespace) -> int:
    connection = RedisConnection(arguments.redis, arguments.run, "status")
    try:
        return await _follow(arguments, connection)
    finally:
        await connection.close()


async def _follow(arguments: argparse.Namespace, connection: RedisConnection) -> int:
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
    """With --watch the folder is read each time, since the run may have ended, or its Redis may have moved."""
    while True:
        folder = read_folder(arguments.run_dir)
        run, problem = Snapshot(), ""
        # --alive asks Redis about a worker even after the run has ended, since workers can outlive their trainer.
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
            _print(arguments, *without_redis(folder, problem))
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
    return anyio.run(_show_redis, arguments)


if __name__ == "__main__":
    run_command(main)
