"""Limits on what a task or a row may hand us. Each is checked where the data enters, and costs one episode."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollout.errors import EpisodeError

MAX_TEXT = 2**20  # characters in a row, or in the messages of one step, with all their fields
LARGEST_RAW_ROW = 2**25  # as it is in its file, before data.transform may drop columns
MAX_DEPTH = 64  # of nested lists and objects. Far deeper ones would overflow the stack of whatever reads them
LARGEST_REWARD = 1e15  # so that an advantage and its square fit in float32
LARGEST_METRIC = 1e100  # so that no sum of metrics, or of their squares, overflows
MOST_NAMES = 256  # of metrics and named rewards in one episode
NAME_CHARS = 100  # in each of those names
IMAGE_BYTES = 2**25  # of an image's file
IMAGE_PIXELS = 2**26  # a phone's largest photos have 50 million
NOTE_CHARS = 2**16  # of each note. The rest is cut from its middle
ERROR_CHARS = 3000  # of an error's text. The rest is cut from its middle


def check_size(value: Any, what: str) -> None:
    """Stops at the first limit that it passes, so it is quick even on a list that holds itself."""
    room = MAX_TEXT

    def visit(item: Any, depth: int) -> None:
        nonlocal room
        if isinstance(item, dict | list | tuple):
            if depth > MAX_DEPTH:
                raise EpisodeError(
                    f"{what} is nested too deeply, and the limit is {MAX_DEPTH} levels. Flatten it"
                )
            room -= 1
            for inner in (*item, *item.values()) if isinstance(item, dict) else item:
                visit(inner, depth + 1)
        else:
            room -= len(item if isinstance(item, str | bytes) else str(item)) or 1
        if room < 0:
            raise EpisodeError(f"{what} has too many characters, and the limit is {MAX_TEXT}. Shorten it")

    visit(value, 1)


def check_names(names: Any, what: str) -> None:
    if len(names) > MOST_NAMES:
        raise EpisodeError(f"{what} has {len(names)} names, and the limit is {MOST_NAMES}. Log fewer")
    if long := [name for name in map(str, names) if len(name) > NAME_CHARS]:
        raise EpisodeError(
            f"{what} has a name of over {NAME_CHARS} characters, which begins {long[0][:40]!r}. Shorten it"
        )


def as_reward(value: Any) -> float:
    if (number := _number(value, LARGEST_REWARD)) is None:
        raise EpisodeError(
            f"A reward must be a finite number, not {value!r:.80}. The limit is {LARGEST_REWARD:g} either side of 0"
        )
    return number


def as_metric(value: Any) -> float | None:
    """None stands for a value that is no finite number, or is too large. The worker warns of those."""
    return _number(value, LARGEST_METRIC)


def as_metrics(values: Any, what: str) -> dict[str, float | None]:
    if not isinstance(values, Mapping):
        raise EpisodeError(f"{what} must be a dict from names to numbers, not {values!r:.80}")
    check_names(values, what)
    return {str(name): as_metric(value) for name, value in values.items()}


def _number(value: Any, largest: float) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(value) and abs(float(value)) <= largest:
            return float(value)
    return None
