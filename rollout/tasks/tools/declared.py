"""A tool-calling task, as the user declares it."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import msgspec

from rollout.tasks.tools.mcp_server import MCP

_NOT_TOOLS = ("reset", "get_reward")
_HOOKS = ("prompts", "check_row")  # as static methods, these are ours to call


class Tool:
    """Its schema comes from the function's name, docstring and annotations."""

    def __init__(self, function: Callable[..., Any], method: str = "") -> None:
        """`method` is the name under which a class has the function. Its `self` is then no argument."""
        self.function = function
        self.name = method or function.__name__
        hints = get_type_hints(function, include_extras=True)
        fields: list[Any] = [
            (p.name, hints.get(p.name, Any), *([] if p.default is p.empty else [p.default]))
            for p in list(inspect.signature(function).parameters.values())[bool(method) :]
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


def class_of(factory: Any) -> type | None:
    """The class that `factory` is, or that it is a `functools.partial` of."""
    found = getattr(factory, "func", factory)
    return found if inspect.isclass(found) else None


class ToolClass:
    """A class in the form of TRL's `environment_factory`. Each episode has an instance, whose methods are tools."""

    def __init__(self, factory: Callable[[], Any], kind: type) -> None:
        self.factory = factory
        self.kind = kind
        self.has_reset = hasattr(kind, "reset")
        self.get_reward = getattr(kind, "get_reward", None)
        self.tools: list[Tool] = []
        for name, function in inspect.getmembers(kind, inspect.isfunction):
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            if not (name.startswith("_") or name in _NOT_TOOLS or (is_static and name in _HOOKS)):
                self.tools.append(Tool(function) if is_static else Tool(function, name))


class Tools:
    """The model may call `functions`. Its first reply without a call is scored by `reward`.

    Beside functions, the list may hold `MCP` servers and one class. If that has `get_reward`, `reward` is optional.
    """

    def __init__(self, functions: Sequence[Any], reward: Any = None) -> None:
        self.reward = reward
        self.servers = [one for one in functions if isinstance(one, MCP)]
        classes = [ToolClass(one, kind) for one in functions if (kind := class_of(one))]
        self.functions = [Tool(one) for one in functions if not (isinstance(one, MCP) or class_of(one))]
        if classes[1:]:
            raise ValueError("Tools takes one class at most. Join them in one that inherits from both")
        self.tool_class = classes[0] if classes else None
        tools = [*self.functions, *(self.tool_class.tools if self.tool_class else ())]
        self.schemas = [tool.schema for tool in tools]
        if not (tools or self.servers) or max(Counter(tool.name for tool in tools).values(), default=0) > 1:
            raise ValueError(
                "Tools needs at least one function or public method, each with a name of its own"
            )
