"""Starts a run from a Python script. docs/python.md has examples."""

import inspect
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import replace

from buffer import ConfigError, Plan
from rollout.cli import start_logging
from trainer.config.parse import build, overridden, read_file
from trainer.settings import Config, value_of

# True during `train` or `plan`. Loading the task imports the user's script, which must not start another run.
_inside = ContextVar("inside", default=False)
_NOT_FOR_PLANS = (
    "data.eval",
    "data.eval_fraction",
    "eval",
    "run.from",
    "engine.urls",
    "engine.devices",
    "weights",
    "track",
    "teacher",
    "run.audit",
)


def train(settings: Mapping[str, Any] | None = None, *, config: Path | str | None = None) -> Path:
    """Do what `python -m trainer.main` does, and return the run folder.

    `settings` override those in the file `config`. A function or class may stand for its import path.
    """
    from trainer.launch.run import run

    with _resolved(settings, config) as resolved:
        # A run that a signal stopped has been saved, but the script must not go on as if it had finished.
        if not run(resolved):
            raise KeyboardInterrupt
    return Path(resolved.run.dir)


def plan(settings: Mapping[str, Any] | None = None, *, config: Path | str | None = None) -> Plan:
    """Check the settings for a trainer of your own, which passes the result to `buffer.open_run`."""
    from trainer.launch.run import check

    with _resolved(settings, config) as resolved:
        if resolved.redis.url is None:
            raise ConfigError("A trainer of your own needs redis.url. Start a Redis, and give its URL.")
        for name in _NOT_FOR_PLANS:
            if value_of(resolved, name) != value_of(Config(), name):
                raise ConfigError(f"{name} has no effect on a trainer of your own. Leave it out.")
        checked = check(replace(resolved, generator=replace(resolved.generator, workers=0)))
    chat = Path(resolved.run.dir) / "chat"
    chat.mkdir(parents=True, exist_ok=True)
    checked.chat.save(chat)
    spec = msgspec.json.encode(replace(checked.spec, chat_folder=str(chat))).decode()
    return Plan(resolved.redis.url, resolved.run.name, checked.config.rules, checked.dataset.prompt_at, spec)


@contextmanager
def _resolved(settings: Mapping[str, Any] | None, config: Path | str | None) -> Iterator[Config]:
    if not isinstance(settings, Mapping | None):
        raise ConfigError("`settings` must be a dict. Name a file with config=...")
    if _inside.get():
        raise ConfigError(
            'The script is imported to find its task. Put its run under `if __name__ == "__main__":`.'
        )
    if not logging.getLogger("trainer").hasHandlers():
        start_logging()
    token = _inside.set(True)
    try:
        yield build(overridden(read_file(Path(config)) if config else {}, _plain(settings or {})))
    finally:
        _inside.reset(token)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        value = [_plain(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if inspect.isfunction(value) or inspect.isclass(value):
        return _import_path(value)
    try:
        tomli_w.dumps({"value": value} if value is not None else {})
    except TypeError:
        raise ConfigError(
            f"{value!r:.80} cannot be a setting. Use values that a TOML file could hold."
        ) from None
    return value


def _import_path(code: Any) -> str:
    """The name under which workers, which are other processes, can import a function or class."""
    file = getattr(inspect.getmodule(code), "__file__", None)
    if not file or not code.__qualname__.isidentifier():
        raise ConfigError(f"Workers cannot import {code.__qualname__}. Define it at the top level of a file.")
    in_package = "." in code.__module__ or file.endswith("__init__.py")
    return f"{code.__module__ if in_package else os.path.abspath(file)}:{code.__qualname__}"
