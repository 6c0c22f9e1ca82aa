"""A row's images, in the forms of TRL and verl. They become marks in its prompt, and their files go into an album."""

import os
import re
import tempfile
from collections.abc import Iterator, MutableMapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from rollout.chat.images import COLUMNS, Album, holder_in, holds_pixels, is_image
from rollout.chat.messages import Row, as_messages
from rollout.errors import EpisodeError
from rollout.limits import IMAGE_BYTES

PLACE = "<image>"  # in a prompt's text, as verl writes it


class FilesOnDisk(MutableMapping[str, bytes]):
    """A data set's images may not fit in memory, so they are kept in one temporary file, which has no name."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}  # each file's length and offset

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def __setitem__(self, name: str, file: bytes) -> None:
        if name not in self._places:
            try:
                self._places[name] = len(file), self._file.tell()
                self._file.write(file)
                self._file.flush()
            except OSError as error:
                raise EpisodeError(
                    f"The images do not fit in {tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a larger disk"
                ) from None

    def __getitem__(self, name: str) -> bytes:
        return os.pread(self._file.fileno(), *self._places[name])

    def __delitem__(self, name: str) -> None:
        del self._places[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _files_at(source: str, path: str) -> list[Path]:
    """A relative path starts from the folder of the data file `source`, or from the working directory."""
    data, given = Path(source).expanduser(), Path(os.path.expanduser(path))
    folder = data if data.is_dir() else data.parent
    return sorted({place.resolve() for place in (folder / given, given) if os.path.isfile(place)})


def read_beside(source: str, path: str) -> bytes:
    if not (found := _files_at(source, path)):
        raise EpisodeError(
            f"The image {path!r:.200} is no file, beside {source} or in the working directory. Correct the path. If "
            "the column holds no image for the model, rename it in data.transform"
        )
    if found[1:]:
        raise EpisodeError(f"The image {path!r} could be {found[0]} or {found[1]}. Give its whole path")
    try:
        with found[0].open("rb") as file:
            return file.read(IMAGE_BYTES + 1)
    except OSError as error:
        raise EpisodeError(f"Cannot read the image {found[0]}: {error.strerror}") from None


def has_images(row: Row) -> bool:
    return bool(_column(row)) or any(map(is_image, _parts(row.get("prompt"))))


def is_for_the_model(row: Row, source: str | None) -> bool:
    """For a task that writes its own opening, whose `image` may be something else, such as a container's name."""

    def is_file(value: Any) -> bool:
        if isinstance(value, dict):
            return any(map(is_file, value.values()))
        if isinstance(value, str) and not holds_pixels(value):
            return bool(source and _files_at(source, value))
        return holds_pixels(value)

    has_place = any(is_image(part) or PLACE in _text(part) for part in _parts(row.get("prompt")))
    return has_place or any(map(is_file, _column(row)))


def with_marks(row: Row, album: Album) -> Row:
    """The images of the row's column fill the prompt's places for them, in order.

    A place is a part such as {"type": "image"}, or <image> in a text. If there is none, they go in front of the
    user's first message, as in TRL.
    """
    marks = [album.add(image) for image in _column(row)]
    changed: Row = {}
    for name, value in row.items():
        if str(name).strip().lower() in COLUMNS and _listed(value):
            changed[name] = marks if isinstance(value, list | tuple) else marks[0]
    if (given := row.get("prompt")) is None:
        changed["prompt"] = "".join(marks)  # the task may add the text
    else:
        prompt = _filled(given, marks, album)
        # A list of messages may have come from another column, which must not keep the files either.
        changed |= {
            name: prompt for name, value in row.items() if value is given and not isinstance(given, str)
        }
        changed["prompt"] = prompt
    return row | changed


def _filled(prompt: Any, marks: list[str], album: Album) -> Any:
    places = sum(_is_place(part) + _text(part).count(PLACE) * bool(marks) for part in _parts(prompt))
    if places and places != len(marks):
        raise EpisodeError(
            f"The prompt has {places} places for images, and the row has {len(marks)}. Make them equal"
        )
    waiting = iter(marks)

    def fill(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(fill, part))
        if _is_place(part):
            return {"type": "text", "text": next(waiting)}
        if marks and PLACE in (text := _text(part)):
            text = re.sub(PLACE, lambda _: next(waiting), text)
            return text if isinstance(part, str) else part | {"text": text}
        return part

    if isinstance(prompt, str):
        return fill(prompt) if places else "".join(marks) + prompt
    if isinstance(prompt, list):
        prompt = [
            one | {"content": fill(one.get("content"))} if isinstance(one, dict) else one for one in prompt
        ]
    messages = as_messages(prompt, "The prompt", album)
    if marks and not places and not any(mark in one["content"] for one in messages for mark in marks):
        if (first := next((one for one in messages if one["role"] == "user"), None)) is None:
            raise EpisodeError("The prompt has no message of the user's to put its image in. Add one")
        first["content"] = "".join(marks) + first["content"]
    return messages


def _column(row: Row) -> list[Any]:
    single, several = (_listed(row.get(name)) for name in COLUMNS)
    if single and several:
        raise EpisodeError("It has both image and images. Keep one")
    return single or several


def _listed(value: Any) -> list[Any]:
    """An empty cell holds no image."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if (value.strip() if isinstance(value, str) else value is not None) else []


def _parts(prompt: Any) -> Iterator[Any]:
    """Each text and each part of the prompt, in order."""
    for message in prompt if isinstance(prompt, list) else [{"content": prompt}]:
        content = message.get("content") if isinstance(message, dict) else None
        yield from content if isinstance(content, list) else [content]


def _text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def _is_place(part: Any) -> bool:
    return isinstance(part, dict) and is_image(part) and not holder_in(part)
