"""Every setting under its dotted name, for checking values and for help."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args, get_origin

import msgspec

from buffer.errors import ConfigError
from buffer.settings import Settings
from trainer.settings import Config, Source, Sources

_UNSUPPORTED_SAMPLING = ("min_p", "repetition_penalty")
# A setting is suggested if its name is this close by difflib's ratio, which is 0.8 for "stpes" and "steps".
_CLOSE = 0.75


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
    def is_free_form(self) -> bool:
        """Whether it can be a table with keys of the user's choosing, as in `env.args.turns`."""
        kind = get_args(self.annotation)[0]
        return any(get_origin(one) is dict for one in (kind, *get_args(kind)))

    def reads_as_text(self, value: object) -> bool:
        """Whether what TOML read as `value` on the command line was meant as text, as in `run.name=2024`."""
        kind = get_args(self.annotation)[0]
        if kind == Sources:
            return not isinstance(value, str | list | dict)
        return kind in (str, str | None) and not isinstance(value, str)

    def check(self, value: object) -> None:
        try:
            msgspec.convert(value, self.annotation)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`", "").replace(" | null", "").replace("array", "a list [...]")
            schema = msgspec.json.schema(self.annotation)
            if choices := next((one["enum"] for one in schema.get("anyOf", [schema]) if "enum" in one), None):
                problem = f"Expected one of {', '.join(choices)}"
            if get_args(self.annotation)[0] == Sources and "unknown field" in problem:
                problem += (
                    f". A source may have {', '.join(Source.__struct_fields__)}; weights go in data.weights"
                )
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
    if leaf in _UNSUPPORTED_SAMPLING:
        return ConfigError(
            f"{name} is not supported: tokens would be sampled from another distribution than the one "
            "trained, which biases the importance ratio. Use generator.temperature, top_p or top_k."
        )
    inside = [known for known in SETTINGS if known.startswith(f"{name}.")]
    if inside:
        return ConfigError(f"{name} is a table. Set one of: {', '.join(inside)}")

    def likeness(ours: str, theirs: str) -> float:
        return difflib.SequenceMatcher(None, ours.lower(), theirs).ratio()

    # Only the last part counts for closeness, since "trainer." makes any two of its settings look alike.
    close = {
        known: score + likeness(name, known)
        for known in SETTINGS
        if (score := likeness(leaf, known.rpartition(".")[2])) >= _CLOSE
    }
    hint = "python -m trainer.main --help lists them all."
    if close:
        hint = f"Did you mean {max(close, key=close.__getitem__)}?"
    return ConfigError(f"There is no setting {name}. {hint}")
