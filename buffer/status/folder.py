"""What a run folder says about its run: its name, its Redis, and how it ended. Nothing is written there.

The trainer writes these files. It cannot be imported from here, so their names are repeated.
"""

import fcntl
import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from buffer.cli import without_password
from buffer.errors import ConfigError
from buffer.settings import REDIS_URL

LAST_ERROR = ".staging/last-error"
"""A trainer creates this file when it starts, and removes it if all goes well. If it can, it puts its error there."""


class FolderState(Struct, frozen=True):
    name: str
    step: int  # the last that was logged
    steps: int  # 0 until a trainer has loaded its model
    checkpoint_step: int
    redis_url: str | None
    ended: Literal["finished", "stopped", "died"] | None  # None while a trainer's process has the folder
    error: str = ""


class _Identity(Struct):
    locked: dict[str, str]
    finished_step: int | None = None


def holds_evaluation(path: Path) -> bool:
    """Whether `python -m trainer.evaluate` wrote this folder, which then has no training steps."""
    return os.path.exists(path / "eval.jsonl") and not os.path.exists(path / "metrics.jsonl")


def read_folder(path: Path) -> FolderState:
    if not os.path.isfile(path / "run.json"):
        raise ConfigError(
            f"{path} is not a run folder, or its trainer is still starting. Give a run's run.dir, such as "
            "runs/demo, or else --redis and --run."
        )
    if holds_evaluation(path):
        raise ConfigError(f"{path} holds a finished evaluation, and no run. Its figures are in eval.jsonl.")
    try:
        return _read(path)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {error.filename or path}: {error.strerror}. Correct that, or give --redis and --run."
        ) from None


def _read(path: Path) -> FolderState:
    # Each trainer holds a lock in a staging folder of its own, and removes that folder unless it is killed. This
    # is read first: a trainer that is gone by now has written all the rest.
    locks = _locks(path)
    try:
        identity = msgspec.json.decode((path / "run.json").read_bytes(), type=_Identity)
        name = msgspec.json.decode(identity.locked["run.name"], type=str)
    except (msgspec.DecodeError, KeyError) as error:
        raise ConfigError(f"{path / 'run.json'} is damaged ({error}). Give --redis and --run.") from None
    config, last_error = _config(path / "config.toml"), _text(path / LAST_ERROR)
    numbers = (found.name.removeprefix("step-") for found in path.glob("checkpoints/step-*"))
    checkpoint = max((int(number) for number in numbers if number.isdecimal()), default=0)
    state = FolderState(
        name=name,
        step=max(checkpoint, _last_step(path / "metrics.jsonl")),
        steps=config.get("trainer", {}).get("steps", 0),
        checkpoint_step=checkpoint,
        redis_url=_redis_url(path, config),
        ended=None,
    )
    if any(locks):
        return state
    if identity.finished_step is not None:
        return msgspec.structs.replace(state, ended="finished", step=identity.finished_step)
    if locks or last_error is not None:
        return msgspec.structs.replace(state, ended="died", error=last_error or "")
    return msgspec.structs.replace(state, ended="stopped")


def _locks(path: Path) -> list[bool]:
    """For each staging folder, whether its trainer's process still exists."""
    held = []
    for lock in path.glob(".staging/*/alive"):
        with suppress(FileNotFoundError), lock.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                held.append(False)
            except BlockingIOError:
                held.append(True)
    return held


def _text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return None


def _config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path) or "")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is damaged ({error}). Give --redis and --run.") from None


def _last_step(metrics: Path) -> int:
    for line in reversed((_text(metrics) or "").split("\n")):
        with suppress(msgspec.DecodeError, KeyError, TypeError):  # a kill can tear the last line
            return int(msgspec.json.decode(line)["step"])
    return 0


def _redis_url(path: Path, config: dict[str, Any]) -> str | None:
    """config.toml names a Redis of the user's own without its password, which the environment may have."""
    address: str | None = config.get("redis", {}).get("url")
    if address is None:
        return _text(path / "redis.url")
    from_environment = os.environ.get(REDIS_URL, "")
    return from_environment if without_password(from_environment) == address else address
