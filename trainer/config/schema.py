"""Every setting under its dotted name, for checking values and for help."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from buffer.errors import ConfigError
from buffer.settings import Settings
from trainer.settings import Config

_TRUNCATED_SAMPLING = ("top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Setting:
    name: str
    annotation: Any
    default: Any

    @property
    def help(self) -> str:
        return str(get_args(self.annotation)[-1])

    @property
    def shown_default(self) -> str:
        return "unset" if self.default in (None, "") else json.dumps(self.default)

    @property
    def is_text(self) -> bool:
        return get_args(self.annotation)[0] in (str, str | None)

    def check(self, value: object) -> None:
        try:
            msgspec.convert(value, self.annotation)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`", "").replace(" | null", "").replace("array", "a list [...]")
            schema = msgspec.json.schema(self.annotation)
            if choices := next((one["enum"] for one in schema.get("anyOf", [schema]) if "enum" in one), None):
                problem = f"Expected one of {', '.join(choices)}"
            shown = "" if "url" in self.name else f" = {value!r}"
            raise ConfigError(f"{self.name}{shown} is not valid. {problem}. ({self.help})") from None


def _walk(table: type[Settings], prefix: str) -> Iterator[Setting]:
    for field in msgspec.structs.fields(table):
        if isinstance(field.default, Settings):
            yield from _walk(field.type, f"{prefix}{field.name}.")
        else:
            default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
            yield Setting(prefix + field.encode_name, field.type, default)


SETTINGS = {setting.name: setting for setting in _walk(Config, "")}


def unknown_setting(name: str) -> ConfigError:
    leaf = name.rpartition(".")[2]
    if leaf in _TRUNCATED_SAMPLING:
        return ConfigError(
            f"{name} is not supported: tokens would be sampled from another distribution than the one "
            "trained, which biases the importance ratio. Use generator.temperature."
        )
    inside = [known for known in SETTINGS if known.startswith(f"{name}.")]
    if inside:
        return ConfigError(f"{name} is a table. Set one of: {', '.join(inside)}")

    def likeness(known: str) -> float:
        pairs = ((name, known), (leaf, known.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, ours.lower(), theirs).ratio() for ours, theirs in pairs)

    return ConfigError(f"There is no setting {name}. Did you mean {max(SETTINGS, key=likeness)}?")
