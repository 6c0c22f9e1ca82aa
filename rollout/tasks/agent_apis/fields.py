"""Reads a JSON body field by field, and remembers which fields were never read, so that we can warn of them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import msgspec

from rollout.chat.images import is_image
from rollout.tasks.agent_apis.forms import ApiError, Json

T = TypeVar("T")
Earlier = dict[Callable[..., Any], tuple[list[msgspec.Raw], list[Any]]]
"""The history in an episode's last request: its raw items, and what was read from each. The key is the reader."""


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items at the start of the two are equal."""
    if one == other[: len(one)]:
        return len(one)
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def joined(parts: list[str | Json], separator: str = "\n") -> str | list[Json]:
    """A message's content. It is one text, unless it has an image."""
    merged: list[Any] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        own = list(run)
        merged += [separator.join(map(str, own))] if is_text else own
    return merged if any(isinstance(part, dict) for part in merged) else "".join(merged)


def _decoded(data: bytes | msgspec.Raw, kind: Any, what: str = "Its body") -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"The request is not valid. {what} must be a JSON object: {error}") from None


class Fields:
    """One JSON object. A null counts as absent, and a value of the wrong type is refused by name."""

    def __init__(self, values: Json, prefix: str = "", earlier: Earlier | None = None) -> None:
        self._earlier = {} if earlier is None else earlier
        self.values = values
        self._prefix = (
            prefix  # this object's place in the body, for messages to the user: "messages.content."
        )
        self._unread = {name: value for name, value in values.items() if value is not None}
        self._inner: list[Fields] = []

    @classmethod
    def decode(cls, body: bytes, earlier: Earlier) -> "Fields":
        """The items of a history stay bytes until `history` finds that they are new."""
        values = _decoded(body, dict[str, msgspec.Raw])
        for name, raw in values.items():
            is_history = name in ("messages", "input") and memoryview(raw)[0] == ord("[")
            values[name] = _decoded(raw, list[msgspec.Raw] if is_history else Any)
        return cls(values, earlier=earlier)

    def take(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        if name not in self._unread:
            return default
        try:
            return msgspec.convert(self._unread.pop(name), kind)
        except msgspec.ValidationError as error:
            raise ApiError(f"The request is not valid at {self._prefix}{name}: {error}") from None

    def need(self, name: str, kind: Any = Any) -> Any:
        if (value := self.take(name, kind)) is None:
            raise ApiError(f"The request is not valid: {self._prefix}{name} is missing.")
        return value

    def object(self, name: str) -> "Fields":
        return self._enter(name, self.take(name, Json, {}))

    def objects(self, name: str) -> list["Fields"]:
        return [self._enter(name, values) for values in self.take(name, list[Json], [])]

    def history(self, name: str, read: Callable[["Fields"], T]) -> list[T]:
        """An agent sends its whole history with each call, so only the items that are new are read.

        The results are shared with later calls, and must not be changed.
        """
        items = self.take(name, list, [])
        before, results = self._earlier.get(read, ([], []))
        known = common_length(before, items)
        results = results[:known] + [
            read(self._enter(name, _decoded(raw, Json, f"Each item of {name}"))) for raw in items[known:]
        ]
        self._earlier[read] = items, results
        return list(results)

    def parts(self, name: str) -> list["Fields"]:
        """Content is a list of typed parts, or a string that stands for one part of text."""
        if isinstance(self.values.get(name), str):
            return [self._enter(name, {"type": "text", "text": self.take(name)})]
        return self.objects(name)

    def text(self, name: str, separator: str = "\n") -> str:
        """Content in which every part must be text."""
        return separator.join(part.as_text() for part in self.parts(name))

    def content(self, name: str, separator: str = "\n") -> str | list[Json]:
        """Content that may hold images too."""
        return joined([part.as_part() for part in self.parts(name)], separator)

    def as_part(self) -> str | Json:
        """A text, or an image in its API's own form, which the episode then reads."""
        if not is_image(self.values):
            return self.as_text()
        self.refuse("file_id", "Send the image itself, in base64")
        self.skip("type")
        self.skip_if(detail="auto")
        if isinstance(self.values.get("image_url"), dict):
            (address := self.object("image_url")).skip_if(detail="auto")
            return {"type": "image", "url": address.need("url", str)}
        return {"type": "image", "source": self.take("source", Json) or self.need("image_url", str)}

    def as_text(self) -> str:
        if self.values.get("text") is None:
            raise self.unsupported("Send text, or images in a user's message or a tool's result")
        self.skip("type", "parsed", "parsed_output")  # clients add the last two to a reply that they parse
        return str(self.need("text", str))

    def skip(self, *names: str) -> None:
        """For fields that ask for nothing, such as the ids that a client sends back with our own reply."""
        for name in names:
            self._unread.pop(name, None)

    def skip_if(self, **usual: Any) -> None:
        """For fields that, with this value, ask for what happens anyway."""
        self.skip(*(name for name, value in usual.items() if self._unread.get(name) == value))

    def refuse(self, name: str, fix: str) -> None:
        """For a field without which the call would mean something else, so that a warning is not enough."""
        if self.take(name):
            raise ApiError(f"{self._prefix}{name} is not supported. {fix}.")

    def unsupported(self, fix: str) -> ApiError:
        return ApiError(f"{self._prefix}type = {self.values.get('type')!r:.80} is not supported. {fix}.")

    def rest(self) -> Json:
        return dict(self._unread)

    def unread(self) -> Iterator[str]:
        """The full names of the fields that were not read, in nested objects too. Empty fields are left out."""
        yield from (self._prefix + name for name, value in self._unread.items() if value not in ("", [], {}))
        for inner in self._inner:
            yield from inner.unread()

    def _enter(self, name: str, values: Json) -> "Fields":
        self._inner.append(inner := Fields(values, f"{self._prefix}{name}."))
        return inner
