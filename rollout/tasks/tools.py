"""A tool-calling task, declared with plain Python functions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import msgspec


class Tool:
    """Its schema comes from the function's name, docstring and annotations."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__
        hints = get_type_hints(function, include_extras=True)
        fields: list[Any] = [
            (p.name, hints.get(p.name, Any), *([] if p.default is p.empty else [p.default]))
            for p in inspect.signature(function).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self._arguments = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        definitions = msgspec.json.schema(self._arguments)["$defs"]
        own = definitions.pop("Arguments")
        parameters = {"type": "object", "properties": own["properties"], "required": own["required"]}
        described = {"name": self.name, "description": inspect.getdoc(function) or ""}
        self.schema = {
            "type": "function",
            "function": described
            | {"parameters": parameters | ({"$defs": definitions} if definitions else {})},
        }

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Raises `msgspec.ValidationError` for arguments that do not fit the annotations."""
        return msgspec.structs.asdict(msgspec.convert(arguments, self._arguments, strict=False))


class Tools:
    """The model may call `functions`. Its first reply without a call is scored by `reward`."""

    def __init__(self, functions: Sequence[Callable[..., Any]], reward: Any) -> None:
        self.by_name = {tool.name: tool for tool in map(Tool, functions)}
        self.reward = reward
        if not 0 < len(self.by_name) == len(functions):
            raise ValueError("Tools needs at least one function, each with a name of its own")

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in self.by_name.values()]
