"""A run's config as its folder keeps it: `config.toml`, which may be shared, and `private.toml` beside it.

Any text in a task's arguments or in vLLM's flags may be a secret, and a name cannot tell us which. So all such text
goes to `private.toml`, and `config.toml` has a mask in its place. Reading `config.toml` puts the text back.
"""

import logging
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from buffer.errors import ConfigError
from buffer.settings import REDIS_URL
from buffer.text import without_password
from rollout.settings import Dtype
from rollout.variables import own_variable
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import CONFIG, PRIVATE
from trainer.settings import Config

log = logging.getLogger(__name__)

MASK = "<private>"
# Earlier releases wrote this mask in any setting, and did not keep the text that it stood for.
_EARLIER_MASK = "<secret>"
_PRIVATE_TEXT = (
    ("env", "args"),
    ("engine", "vllm_args"),
    ("data", "train", "args"),
    ("data", "eval", "args"),
)

# The keys that lead to a value, such as ("env", "args", "token"). Every item of a list has the place of the list.
Place = tuple[str, ...]


def write_config(folder: RunFolder, config: Config) -> None:
    if private := _private_toml(config):
        folder.write_text(PRIVATE, private, 0o600)
    else:
        folder.discard_any(PRIVATE)
    folder.write_text(CONFIG, to_toml(config))


def read_config(run_dir: Path, name: str = CONFIG) -> dict[str, Any]:
    """The tables of the config that the run last had. They are empty if it has not written the file yet."""
    try:
        # People edit this file to run it again, and some editors then add a byte order mark.
        return tomllib.loads((run_dir / name).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"Cannot read {run_dir / name}: {error.strerror}. Correct that.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{run_dir / name} is damaged ({error}). Restore it.") from None


def stored_settings(run_dir: Path, name: str = CONFIG) -> dict[str, Any]:
    """Like `read_config`, for callers that can do without the file. If it cannot be read, the tables are empty."""
    try:
        return read_config(run_dir, name)
    except ConfigError:
        return {}


def stored_precision(run_dir: Path) -> tuple[Dtype, Dtype] | None:
    """The `trainer.compute_dtype` and `model.dtype` that the run last had."""
    try:
        stored = stored_settings(run_dir)
        dtypes = (stored["trainer"]["compute_dtype"], stored["model"]["dtype"])
        return msgspec.convert(dtypes, tuple[Dtype, Dtype])
    except (KeyError, TypeError, msgspec.ValidationError):
        log.warning(
            f"{run_dir / CONFIG} is missing or damaged, so the run's precision is chosen anew. To keep it, set "
            "trainer.compute_dtype and model.dtype."
        )
        return None


def public(value: Any, place: Place = ()) -> Any:
    """A config's tables without their private text, for `config.toml`, reports and trackers."""
    if isinstance(value, Mapping):
        return {key: public(inner, (*place, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [public(inner, place) for inner in value]
    if isinstance(value, str) and place == ("redis", "url"):
        return without_password(value)
    return MASK if isinstance(value, str) and _is_private(place) else value


def to_toml(config: Config) -> str:
    """The text of `config.toml`."""
    return tomli_w.dumps(public(_tables(config)))


def _private_toml(config: Config) -> str:
    """The text of `private.toml`: the settings that `to_toml` masks. Empty if there are none."""
    tables = _tables(config)
    # A password that was given in the environment is kept off the disk.
    if config.redis.url == own_variable(REDIS_URL):
        tables["redis"].pop("url", None)
    private: dict[str, Any] = {}
    for table, settings in tables.items():
        for name, value in settings.items():
            if public(value, (table, name)) != value:
                private.setdefault(table, {})[name] = value
    return tomli_w.dumps(private)


def with_private_text(tables: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Undo `public` on the tables of a config file in `folder`. A value that has been edited stays as it is."""
    from_environment = {"redis": {"url": own_variable(REDIS_URL)}}
    tables = _restored(tables, stored_settings(folder, PRIVATE), ())
    return dict(_restored(tables, from_environment, ()))


def refuse_masked_secrets(config: Config) -> None:
    """Refuse a config that still holds a mask, as one does if `config.toml` was copied without `private.toml`."""

    def check(value: Any, place: Place) -> None:
        if isinstance(value, dict):
            for key, inner in value.items():
                check(inner, (*place, key))
        elif isinstance(value, list):
            for inner in value:
                check(inner, place)
        elif (value == MASK and _is_private(place)) or str(value).rpartition("=")[2] == _EARLIER_MASK:
            raise ConfigError(
                f"{'.'.join(place)} holds {value}, which stands for text that a run's {CONFIG} leaves out. Set it "
                f"again, or put the run's {PRIVATE} beside the config file and make it readable."
            )

    check(_tables(config), ())


def _is_private(place: Place) -> bool:
    return any(place[: len(start)] == start for start in _PRIVATE_TEXT)


def _restored(shown: Any, private: Any, place: Place) -> Any:
    if isinstance(shown, dict) and isinstance(private, dict):
        return {key: _restored(inner, private.get(key), (*place, key)) for key, inner in shown.items()}
    if isinstance(shown, list) and isinstance(private, list) and len(shown) == len(private):
        return [_restored(*pair, place) for pair in zip(shown, private, strict=True)]
    return private if isinstance(private, str) and public(private, place) == shown else shown


def _tables(config: Config) -> dict[str, Any]:
    """TOML has no null, so the settings that are unset are left out."""

    def without_unset(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_unset(inner) for key, inner in value.items() if inner is not None}
        return [without_unset(inner) for inner in value] if isinstance(value, list | tuple) else value

    return dict(without_unset(msgspec.to_builtins(config)))
