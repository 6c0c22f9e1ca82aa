"""A run's stored settings by dotted name, and those that differ between runs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.config.schema import SETTINGS
from trainer.run_folder.config_files import public, stored_settings, with_private_text


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting by its dotted name. Those that are unset, or newer than the run, get their defaults."""
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    return dict(_dotted(defaults)) | dict(_dotted(stored))


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def differences(folders: Sequence[Path]) -> dict[str, list[str]]:
    """Each run's value, for the settings that differ. A run whose config.toml is lost has no settings.

    Private text is compared, where it can be read, and is shown as its mask.
    """
    stored = [with_private_text(stored_settings(folder), folder) for folder in folders]
    known = [with_defaults(tables) for tables in stored if tables]
    shown = [with_defaults(public(tables)) if tables else None for tables in stored]
    return {
        name: [_shown(settings.get(name)) if settings else "unknown" for settings in shown]
        for name in sorted({name for settings in known for name in settings})
        if any(settings.get(name) != known[0].get(name) for settings in known)
    }


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str)
