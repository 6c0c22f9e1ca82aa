"""The sources in `data.train` and `data.eval`: their names, their weights and the routes to their tasks."""

import math
import os
import re
from collections import Counter
from fractions import Fraction
from pathlib import PurePath

import msgspec
from msgspec.structs import replace

from buffer.errors import ConfigError
from rollout.settings import EnvSettings
from trainer.settings import Config, Source

TRAIN, EVAL = "data.train", "data.eval"


def sources_of(config: Config, setting: str) -> list[Source]:
    """The sources in `setting`, each with the defaults of `data` filled in. A single source may have no name.

    A source's `task` is None if it leaves both the task and its arguments to `env`.
    """
    given = _given(config, setting)
    names = _names(setting, given) if len(given) > 1 else [source.name for source in given]
    data, sources = config.data, []
    for source, name in zip(given, names, strict=True):
        inherited = {
            field: getattr(data, field)
            for field in ("prompt_column", "system_prompt", "transform")
            if getattr(source, field) is None
        }
        sources.append(replace(_with_task(setting, source, config.env), name=name, **inherited))
    return sources


def routed_env(config: Config) -> EnvSettings:
    """The `env` that workers get. If any source has a task of its own, every source's task becomes a route.

    With env.name = "gsm8k" and data.train = ["a.jsonl", {path = "b.jsonl", task = "stock"}], the result has no
    name, and the routes {"data.train[0]": "gsm8k", "data.train[1]": "stock"}.
    """
    env, sources = config.env, [*sources_of(config, TRAIN), *sources_of(config, EVAL)]
    routes, args = dict(env.routes), {} if env.name else dict(env.args)
    for source in sources:
        if route := route_of(config, source):
            routes[route] = source.task or str(env.name)
            args[route] = source.args if source.task else env.args
    return env if routes == env.routes else replace(env, name=None, routes=routes, args=args)


def route_of(config: Config, source: Source) -> str | None:
    """The source's key in the routes of `routed_env`, which its rows get as `env_class`. None if they need none.

    Sources with the same task and arguments share the route of the first, so that the task is loaded only once.
    """

    def task_and_args(one: Source) -> bytes:
        played = (one.task, one.args) if one.task else (config.env.name, config.env.args)
        return msgspec.json.encode(played, order="sorted")

    routes = {
        f"{setting}[{index}]": other
        for setting in (TRAIN, EVAL)
        for index, other in enumerate(sources_of(config, setting))
    }
    if not (source.task or config.env.name) or not any(other.task for other in routes.values()):
        return None
    return next(route for route, other in routes.items() if task_and_args(other) == task_and_args(source))


def weights_of(config: Config) -> list[int] | None:
    """`data.weights` as the smallest whole numbers in that proportion: [0.75, 0.25] is [3, 1]."""
    weights, names = config.data.weights, [source.name for source in sources_of(config, TRAIN)]
    if weights is None:
        return None
    if isinstance(weights, dict):
        if weights.keys() != set(names):
            known = ", ".join(name or "one with no name" for name in names)
            raise ConfigError(
                f"data.weights names {', '.join(weights) or 'nothing'}, and the sources in data.train are {known}. "
                "Give each of those a weight."
            )
        weights = [weights[str(name)] for name in names]
    if len(weights) != len(names):
        raise ConfigError(
            f"data.weights has {len(weights)} weights, and data.train has {len(names)} sources. Give one for each."
        )
    if not any(weights):
        raise ConfigError("data.weights are all 0, which leaves nothing to train on. Raise one.")
    # The fractions are made from text, so that 0.1 is exactly a tenth.
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = [int(fraction * scale) for fraction in fractions]
    return [weight // math.gcd(*whole) for weight in whole]


def check_sources(config: Config) -> None:
    """Raises ConfigError for what is wrong in `data` before any file is read."""
    if sources_of(config, EVAL) and config.data.eval_fraction:
        raise ConfigError(
            "data.eval and data.eval_fraction each give an evaluation set. Set data.eval_fraction = 0 to use "
            "the one, or data.eval = [] to use the other."
        )
    weights_of(config)


def unused_env_settings(config: Config) -> list[str]:
    """The settings in `env` that no source plays, because each names another task."""
    env = config.env
    tasks = {source.task or env.name for source in _given(config, TRAIN) + _given(config, EVAL)}
    if env.name:
        return [] if env.name in tasks else ["env.name", *(["env.args"] if env.args else [])]
    # The rows of a source with no task choose their own, so any route may be in use.
    if None in tasks:
        return []
    tables = {"env.routes": env.routes, "env.args": env.args}
    return [f"{table}.{key}" for table, keys in tables.items() for key in keys if key not in tasks]


def _given(config: Config, setting: str) -> list[Source]:
    value = (config.data.train or Source()) if setting == TRAIN else (config.data.eval or [])
    if isinstance(value, str) and value.startswith(("[", "{")) and not os.path.exists(value):
        raise ConfigError(
            f"{setting} is not a file, nor a list or table in TOML. Quote the names, and on a command line the "
            f'whole too: \'{setting}=["a.jsonl", {{path="b.jsonl", task="gsm8k"}}]\''
        )
    items = value if isinstance(value, list) else [value]
    return [Source(path=item) if isinstance(item, str) else item for item in items]


def _with_task(setting: str, source: Source, env: EnvSettings) -> Source:
    if not (source.task or source.args):
        return source
    task = source.task or env.name
    if not task:
        raise ConfigError(f"A source in {setting} has args and no task. Give it a task, or set env.name.")
    # If env.name is set, env.args are that task's arguments. Otherwise env.args has a table for each task.
    shared = (env.args if task == env.name else {}) if env.name else env.args.get(task)
    args = (shared if isinstance(shared, dict) else {}) | source.args
    return replace(source, task=env.routes.get(task, task), args=args)


def _names(setting: str, sources: list[Source]) -> list[str]:
    """Each source's name. By default that is its file's name, or its task's if it has no file.

    If files share a name, their folders tell them apart: maths/train.csv and code/train.csv become `maths-train`
    and `code-train`.
    """

    def name(source: Source, with_folder: bool) -> str:
        path = PurePath(source.path or "")
        text = f"{path.parent.name}-{path.stem}" if with_folder else path.stem
        text = text if source.path else (source.task or "task").rpartition(":")[2]
        return source.name or re.sub(r"[^\w.-]+", "-", text).strip("-") or "source"

    short = Counter(name(source, False) for source in sources)
    names = [name(source, short[name(source, False)] > 1) for source in sources]
    if repeated := [one for one, count in Counter(names).items() if count > 1]:
        raise ConfigError(
            f"Two sources in {setting} are named {repeated[0]}. Give each its own, as in "
            '{name = "easy", path = "..."}.'
        )
    return names
