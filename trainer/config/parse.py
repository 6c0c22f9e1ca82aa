"""From a TOML file and `key=value` overrides to a checked config."""

import copy
import logging
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from buffer.errors import ConfigError
from buffer.policy import flushes_on_sync
from buffer.settings import REDIS_URL, RUN_NAME
from buffer.text import without_password
from rollout.model.weights.store import is_url
from rollout.variables import own_variable
from trainer.config.schema import SETTINGS, unknown_setting
from trainer.config.sources import check_sources, unused_env_settings
from trainer.config.text import read_text
from trainer.run_folder import checkpoints
from trainer.run_folder.config_files import refuse_masked_secrets, stored_settings, with_private_text
from trainer.settings import LOSS_DEFAULTS, Config, loss_defaults, value_of

log = logging.getLogger(__name__)

DEMO = Path(__file__).parents[1] / "demo.toml"
MOST_LEVELS = 24  # how deeply tables and lists may be nested
# A resume that does not set these keeps the values that the run last had. Their defaults could be lower, and
# the run would then delete checkpoints or episodes that the user meant to keep.
_KEPT_UNTIL_SET = (("trainer", "keep_checkpoints"), ("run", "episodes_mb"))
_LENGTHS = ("trainer.steps", "trainer.epochs")


def from_arguments(arguments: Sequence[str]) -> Config:
    """`[CONFIG.toml] [key=value ...]`, or the demo if there are none."""
    arguments = list(arguments or [str(DEMO)])
    values: dict[str, Any] = {}
    if "=" not in arguments[0] or os.path.isfile(arguments[0]):
        values = read_file(Path(arguments.pop(0)))
    overrides: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals:
            raise ConfigError(
                f"{without_password(argument)!r} is not key=value. A config file must come first."
            )
        name = name.strip()
        # Removing the name first moves it to the end of the dict, so the overrides are applied in their order.
        overrides.pop(name, None)
        overrides[name] = _parse(name, text)
    return build(overridden(values, overrides))


def overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A file's settings, followed by the overrides.

    A run's config.toml spells out the defaults of its loss. If the loss is overridden, those are not for the new one.
    """
    _check_depth(overrides)
    dropped, loss = set(overrides), values.get("trainer.loss")
    if isinstance(loss, str) and dict(_flatten(overrides)).get("trainer.loss", loss) != loss:
        defaults = {f"trainer.{key}": value for key, value in loss_defaults(loss).items()}
        dropped |= {name for name, value in defaults.items() if values.get(name) == value}
    return {name: value for name, value in values.items() if name not in dropped} | dict(overrides)


def build(values: Mapping[str, Any]) -> Config:
    """Check settings given by dotted name or as nested tables, and fill in those that follow."""
    _check_depth(values)
    dotted = dict(_flatten(values))
    for name, value in dotted.items():
        SETTINGS[name].check(value)
    _fill_in(dotted)
    nested: dict[str, Any] = {}
    for name, value in dotted.items():
        _put(nested, name, value)
    config = msgspec.convert(nested, Config)
    _refuse_contradictions(config)
    refuse_masked_secrets(config)
    check_sources(config)
    return config


def _fill_in(dotted: dict[str, Any]) -> None:
    """Add the settings that follow from others, and make paths absolute."""
    dotted.setdefault("redis.url", own_variable(REDIS_URL) or None)
    name = dotted.setdefault("run.name", "run")
    if not re.match(RUN_NAME, name):
        raise ConfigError(f"run.name = {name!r} is not valid. Use up to 64 letters, digits, '_', '.' or '-'.")
    if not dotted.get("model.name"):
        raise ConfigError("model.name is required. Give a Hugging Face Hub id or a folder.")
    dotted["run.dir"] = _absolute(dotted.get("run.dir") or f"runs/{name}")
    stored = stored_settings(Path(dotted["run.dir"]))
    for table, key in _KEPT_UNTIL_SET:
        if f"{table}.{key}" not in dotted and isinstance(stored.get(table), dict) and key in stored[table]:
            SETTINGS[f"{table}.{key}"].check(stored[table][key])
            dotted[f"{table}.{key}"] = stored[table][key]
    if checkpoints.saved(Path(dotted["run.dir"])) and isinstance(stored.get("trainer"), dict):
        _keep_loss(dotted, stored["trainer"])
    # Of these two, the one that was given last counts. So a command line can override a file's with the other.
    for length in [key for key in dotted if key in _LENGTHS and dotted[key] is not None][:-1]:
        del dotted[length]
    for model in ("model.name", "teacher.name", "trainer.lora.start_from"):
        if dotted.get(model) and os.path.isdir(_absolute(dotted[model])):
            dotted[model] = _absolute(dotted[model])
    servers = len(dotted.get("engine.urls", []) + dotted.get("engine.devices", []))
    if dotted.get("generator.workers") is None and servers:
        dotted["generator.workers"] = servers
    if url := dotted.get("weights.url"):
        dotted["weights.url"] = (url if is_url(url) else f"file://{_absolute(url)}").rstrip("/")
    if dotted.get("trainer.fully_async.enabled") is None:
        dotted["trainer.fully_async.enabled"] = dotted.get("trainer.fully_async.max_staleness_steps", 0) > 0


def _keep_loss(dotted: dict[str, Any], stored: dict[str, Any]) -> None:
    """A resumed run keeps its loss, and that loss's bounds and averaging, even if their defaults have changed."""
    if "loss" in stored:
        SETTINGS["trainer.loss"].check(stored["loss"])
        if dotted.setdefault("trainer.loss", stored["loss"]) == stored["loss"]:
            # Runs from before `loss_average` existed averaged every loss by token.
            for key, default in LOSS_DEFAULTS.items():
                SETTINGS[f"trainer.{key}"].check(
                    dotted.setdefault(f"trainer.{key}", stored.get(key, default))
                )


def _refuse_contradictions(config: Config) -> None:
    engine, lora, teacher = config.engine, config.trainer.lora, config.teacher
    if config.trainer.epochs and config.run.from_:
        raise ConfigError(
            "A branch counts on from its parent's steps, so it cannot take trainer.epochs. Set trainer.steps."
        )
    if config.trainer.compute_dtype == "bfloat16" and config.model.dtype == "float32":
        raise ConfigError(
            "With trainer.compute_dtype = bfloat16 the trainer cannot check engines to float32's precision. "
            "Set model.dtype = bfloat16, or leave it out."
        )
    if (lora.alpha or lora.target_modules) and not (lora.rank or lora.start_from):
        raise ConfigError(
            "trainer.lora.rank is 0, so all weights would be trained. Set it, to 16 for example."
        )
    if engine.devices and (config.generator.workers or 0) < len(engine.urls) + len(engine.devices):
        raise ConfigError("generator.workers is too low for each of engine.devices to get one. Leave it out.")
    if config.env.name and config.env.routes:
        raise ConfigError("env.name plays every row, so env.routes would go unused. Set only one of them.")
    bound = config.trainer.fully_async.max_staleness_steps
    if bound > 0 and not config.trainer.fully_async.enabled:
        raise ConfigError(
            f"trainer.fully_async.enabled = false contradicts trainer.fully_async.max_staleness_steps = {bound}. "
            "Set the bound to 0 for synchronous training, or leave `enabled` out."
        )
    if config.trainer.updates_per_batch > config.trainer.batch_size:
        raise ConfigError(
            f"trainer.updates_per_batch = {config.trainer.updates_per_batch} splits a batch by groups, and it has only "
            f"{config.trainer.batch_size}. Lower it, or raise trainer.batch_size."
        )
    if config.trainer.replace_on and not (config.trainer.max_replacements or config.data.rest_epochs):
        raise ConfigError(
            "trainer.replace_on has no effect unless groups are replaced or prompts rest. Set "
            "trainer.max_replacements or data.rest_epochs."
        )
    if config.trainer.keep_best and not (config.data.eval or config.data.eval_fraction):
        raise ConfigError("trainer.keep_best needs an evaluation. Set data.eval or data.eval_fraction.")
    if config.trainer.keep_best == "loss" and not config.is_supervised:
        raise ConfigError(
            "trainer.keep_best = loss is for supervised training. In RL, give reward_mean or pass@1."
        )
    if teacher.name and teacher.url:
        raise ConfigError("teacher.name and teacher.url each name a teacher. Set only one of them.")
    for name in ("trainer.max_replacements", "data.rest_epochs"):
        if config.trainer.advantage == "none" and value_of(config, name):
            raise ConfigError(
                f"{name} skips groups by their rewards, which trainer.advantage = none does not use. Leave it out."
            )


def warn_of_risks(config: Config) -> None:
    if not config.generator.use_cache_salt and not flushes_on_sync(config.trainer.fully_async):
        log.warning(
            "With neither salt nor flush the age of cached KV is unbounded: a shared prefix can be served from "
            "step 0 for ever. Set generator.use_cache_salt or trainer.fully_async.clear_kv_cache_on_weight_sync."
        )
    if unused := unused_env_settings(config):
        log.warning(f"Every source in data names another task, so nothing uses {' or '.join(unused)}.")
    if config.engine.urls and (config.generator.workers or 0) < len(config.engine.urls):
        log.warning(
            "generator.workers is below the number of engine.urls, so the trainer leaves some unused."
        )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def read_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path, "The config file"))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. Correct it there.") from None
    except RecursionError:
        raise _too_deep(str(path)) from None
    _check_depth(values)
    values = with_private_text(values, path.parent)
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", path.stem).strip("-.")[:64]
    dotted = dict(_flatten(values))
    if all(name in dotted for name in _LENGTHS):
        raise ConfigError(f"{path} sets both trainer.steps and trainer.epochs. Keep one of them.")
    return {"run.name": stem or "run"} | dotted


def _parse(name: str, text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    except RecursionError:
        raise _too_deep(name) from None
    return text if name in SETTINGS and SETTINGS[name].reads_as_text(value) else value


def _check_depth(values: Mapping[str, Any]) -> None:
    """Refuse deep nesting. This function does not recurse, and it lets the code after it recurse safely."""
    pending = [(name, value, name.count(".")) for name, value in values.items()]
    while pending:
        name, value, level = pending.pop()
        if level > MOST_LEVELS:
            raise _too_deep(f"The setting {name:.80}")
        if isinstance(value, Mapping | list):
            inside = value.values() if isinstance(value, Mapping) else value
            pending += [(name, inner, level + 1) for inner in inside]


def _too_deep(what: str) -> ConfigError:
    return ConfigError(f"{what} has tables or lists nested more than {MOST_LEVELS} deep. Flatten it.")


def _flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each setting under its dotted name. A name such as `env.args.x` adds to a free-form table."""
    tables: dict[str, Any] = {}
    pending = list(values.items())
    while pending:
        name, value = pending.pop(0)
        table = next((t for t, s in SETTINGS.items() if s.is_free_form and name.startswith(f"{t}.")), None)
        if table:
            if isinstance(tables.get(table), list):
                raise ConfigError(f"{table} is a list, so {name} cannot change it. Set the whole of {table}.")
            yield table, _put(tables.setdefault(table, {}), name.removeprefix(f"{table}."), value)
        elif name in SETTINGS:
            if isinstance(value, dict | list):
                tables[name] = copy.deepcopy(value)
            yield name, value
        elif isinstance(value, Mapping):
            pending[:0] = [(f"{name}.{key}", inner) for key, inner in value.items()]
        else:
            raise unknown_setting(name)


def _put(root: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    *parts, key = name.split(".")
    table = root
    for part in parts:
        if not isinstance(table.get(part), dict):
            table[part] = {}
        table = table[part]
    table[key] = value
    return root
