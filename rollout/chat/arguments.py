"""Reads arguments that a model did not write as JSON: in Python's syntax, or as bare text between tags."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def python_calls(text: str) -> list[dict[str, Any]]:
    """Calls such as `f(x=1)`, in a list or one on each line. Nothing is run. Raises ValueError."""
    calls = []
    for line in _parse(text):
        for node in line.elts if isinstance(line, ast.List | ast.Tuple) else [line]:
            if not isinstance(node, ast.Call) or node.args:
                raise ValueError("it is not a call with named arguments")
            arguments = {keyword.arg or "": _value(keyword.value) for keyword in node.keywords}
            calls.append({"name": ast.unparse(node.func).replace(" ", ""), "arguments": arguments})
    return calls


def _parse(text: str) -> list[ast.expr]:
    # Some templates write a line break inside a string as it is, which Python does not allow.
    text = _STRING.sub(lambda string: string[0].replace("\n", r"\n").replace("\r", r"\r"), text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \d
            lines = ast.parse(text).body
    except (SyntaxError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None
    if not all(isinstance(line, ast.Expr) for line in lines):
        raise ValueError("it holds a statement")
    return [line.value for line in lines if isinstance(line, ast.Expr)]


def _value(node: ast.expr | None) -> Any:
    """A literal, in Python's spelling or JSON's."""
    match node:
        case ast.Constant(value=None | str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(_value(key)): _value(value) for key, value in zip(keys, values, strict=True)}
    raise ValueError("an argument is not a literal")


def typed(arguments: dict[str, Any], parameters: Any) -> dict[str, Any]:
    """Between tags, the number 7 and the text "7" look the same. The tool's JSON schema tells which is meant."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    schemas = properties if isinstance(properties, dict) else {}
    return {
        name: _typed(value, _types(schemas.get(name), parameters)) if isinstance(value, str) else value
        for name, value in arguments.items()
    }


def _typed(text: str, types: set[str]) -> Any:
    if types == {"string"}:
        return text
    with suppress(ValueError):
        try:
            value = json.loads(text)
        except ValueError:
            (node,) = _parse(text)
            value = _value(node)
        if not isinstance(value, str) and ("string" not in types or types & _JSON_TYPES[type(value)]):
            return value
    return text


def _types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    if not isinstance(schema, dict) or depth > 8:  # a schema may refer to itself
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        types |= _JSON_TYPES[type(value)]
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in schema.get(key, [])]
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[int(key)] if isinstance(target, list) else target.get(key, {})
        choices.append(target)
    return types.union(*(_types(choice, root, depth + 1) for choice in choices))
