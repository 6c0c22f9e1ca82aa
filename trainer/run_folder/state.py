"""What a run folder says about its run: its name, its Redis, how far it got and how it ended."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from buffer.errors import ConfigError
from buffer.settings import REDIS_URL
from buffer.text import without_password
from trainer.run_folder import checkpoints
from trainer.run_folder.config_files import read_config
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import existing_run
from trainer.run_folder.layout import EVAL, IDENTITY, REDIS_URL_FILE, holds_evaluation
from trainer.run_folder.records import last_logged_step
from trainer.settings import SUPERVISED

Ending = Literal["finished", "stopped", "died"]


class FolderState(Struct, frozen=True):
    name: str
    step: int  # the last step that was logged
    steps: int  # trainer.steps, or 0 until a trainer has loaded its model
    checkpoint_step: int
    redis_url: str | None
    ended: Ending | None  # None while a trainer's process has the folder
    error: str = ""
    is_supervised: bool = False


def read_folder(path: Path) -> FolderState:
    if not os.path.isfile(path / IDENTITY):
        raise ConfigError(
            f"{path} is not a run folder, or its trainer is still starting. Give a run's run.dir, such as "
            "runs/demo, or else --redis and --run."
        )
    if holds_evaluation(path):
        raise ConfigError(f"{path} holds a finished evaluation, and no run. Its figures are in {EVAL}.")
    try:
        return _read(path)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {error.filename or path}: {error.strerror}. Correct that, or give --redis and --run."
        ) from None


def private_redis_url(run_dir: Path) -> str | None:
    """The URL that the run's private Redis last had. None if the run has never started one."""
    try:
        return (run_dir / REDIS_URL_FILE).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None


def _read(path: Path) -> FolderState:
    folder = RunFolder(path)
    # The trainers are looked at first, because one that has gone by now has already written the other files.
    alive = folder.trainers_alive()
    identity, config, error = existing_run(path), read_config(path), folder.last_error()
    try:
        name = msgspec.json.decode(identity.locked["run.name"], type=str)
    except (KeyError, ValueError) as damage:
        raise ConfigError(f"{path / IDENTITY} is damaged ({damage}). Give --redis and --run.") from None
    checkpoint_step = checkpoints.newest_step(path) or 0
    step = max(checkpoint_step, last_logged_step(path))

    ended: Ending | None
    if any(alive):
        ended = None
    elif identity.finished_step is not None:
        ended, step = "finished", identity.finished_step
    elif alive or error is not None:
        ended = "died"
    else:
        ended = "stopped"
    return FolderState(
        name=name,
        step=step,
        steps=config.get("trainer", {}).get("steps", 0),
        checkpoint_step=checkpoint_step,
        redis_url=_redis_url(path, config),
        ended=ended,
        error=error or "",
        is_supervised=config.get("trainer", {}).get("loss") == SUPERVISED,
    )


def _redis_url(path: Path, config: dict[str, Any]) -> str | None:
    address: str | None = config.get("redis", {}).get("url")
    if address is None:
        return private_redis_url(path)
    # config.toml names the user's own Redis without its password. The environment may have the whole URL.
    from_environment = os.environ.get(REDIS_URL, "")
    return from_environment if without_password(from_environment) == address else address
