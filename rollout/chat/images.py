"""How messages hold images. A message's content stays text, in which a mark such as [image:3f2a...] stands for each.

A mark has the image's name, which is a hash of its file. So histories are compared, logged and sent between processes
as they are without images, and each file is kept once, in an `Album`.
"""

import base64
import binascii
import hashlib
import re
from collections.abc import Callable, MutableMapping
from typing import Any

from rollout.chat.image_files import is_pillow, open_image, plain_file
from rollout.errors import EpisodeError

MARK = re.compile(r"\[image:([0-9a-f]{32})\]")
COLUMNS = ("image", "images")
IMAGE_PARTS = ("image", "image_url", "input_image")
# The fields that hold the image itself, in the parts and rows of transformers, datasets, verl, OpenAI and Anthropic.
_HOLDERS = ("bytes", "image", "image_url", "url", "source", "base64", "data", "path")
_IN_BASE64 = ("base64", "data")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")

NOT_ASKED_FOR = "No row of this run has an image, so it is set up for text. Set generator.image_kwargs = {}"


def _no_path(path: str) -> bytes:
    raise EpisodeError(
        f"An image is given as {path!r:.80}, and paths are read only from a local data file. Give a Pillow "
        "image, bytes, or a data URL"
    )


class Album:
    """Images' files by name. With a `refusal`, it takes none, and says that."""

    def __init__(
        self,
        files: MutableMapping[str, bytes],
        refusal: str = "",
        read_path: Callable[[str], bytes] = _no_path,
    ) -> None:
        self.files = files
        self._refusal = refusal
        self._read_path = read_path

    def add(self, given: Any) -> str:
        """Returns the image's mark."""
        if self._refusal:
            raise EpisodeError(f"An image cannot be shown to the model. {self._refusal}")
        for _ in range(3):  # as in {"source": {"data": ...}}
            if isinstance(given, dict) and (field := holder_in(given)):
                given = _decoded(given[field]) if field in _IN_BASE64 else given[field]
        if isinstance(given, str):
            if (marked := MARK.fullmatch(given)) and marked[1] in self.files:
                return given
            given = self._file_at(given)
        if not (isinstance(given, bytes) or is_pillow(given)):
            raise EpisodeError(f"An image must be a Pillow image, bytes or a data URL, not {given!r:.80}")
        file = plain_file(given)
        self.files[name := hashlib.sha256(file).hexdigest()[:32]] = file
        return f"[image:{name}]"

    def opened(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row as a task gets it. As in TRL, its columns `image` and `images` hold Pillow images."""

        def opened(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(opened, value))
            marked = isinstance(value, str) and MARK.fullmatch(value)
            return open_image(self.files[marked[1]]) if marked and marked[1] in self.files else value

        return row | {name: opened(row[name]) for name in COLUMNS if name in row}

    def _file_at(self, address: str) -> bytes:
        if header := _DATA_URL.match(address):
            return _decoded(address[header.end() :])
        if re.match(r"(?!file:)\w+://", address):
            raise EpisodeError(
                f"An image is given as the URL {address.partition('?')[0]!r:.80}, and no URL is ever fetched. Give the "
                "image itself"
            )
        return self._read_path(address.removeprefix("file://"))


def is_image(part: object) -> bool:
    """Whether a part of a message's content is an image, or a place for one."""
    if isinstance(part, dict):
        given = {name for name, value in part.items() if value is not None}
        return part.get("type") in IMAGE_PARTS or given == {"image"}
    return is_pillow(part)


def holds_pixels(value: object) -> bool:
    """Whether it is an image itself, and not a name for one."""
    return (
        is_pillow(value)
        or isinstance(value, bytes)
        or bool(isinstance(value, str) and _DATA_URL.match(value))
    )


def holder_in(part: dict[str, Any]) -> str | None:
    return next((name for name in _HOLDERS if part.get(name) is not None), None)


def as_parts(content: str) -> list[dict[str, str]]:
    """Content in the form that the chat templates of vision-language models take."""
    pieces = MARK.split(content)  # texts, with a name between each two
    parts = [
        {"type": "image"} if n % 2 else {"type": "text", "text": text}
        for n, text in enumerate(pieces)
        if text
    ]
    return parts or [{"type": "text", "text": ""}]


def _decoded(text: Any) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, TypeError, ValueError):
        raise EpisodeError("An image's data is not base64. Encode its file's bytes") from None
