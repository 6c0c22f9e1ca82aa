"""What an environment hands back, and what reward functions are shown and hand back."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from rollout.chat.messages import Message
from rollout.errors import EpisodeError
from rollout.limits import LARGEST_METRIC, LARGEST_REWARD, check_names


@dataclass(frozen=True)
class Step:
    """The outcome of one action. A trajectory's reward is the sum over its steps."""

    observations: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
    metrics: Mapping[str, Any] = field(default_factory=dict)  # numbers to log, which are not trained on
    rewards: Mapping[str, float] = field(default_factory=dict)  # the parts of `reward` by name, to log


class Submission(Struct, frozen=True, kw_only=True):
    """An episode that has ended, in each of the forms that reward functions take."""

    text: str = ""  # the last reply, as it was sampled
    content: str = ""  # its answer alone
    reasoning: str = ""
    plain_text: str = ""  # the last reply without special tokens
    messages: list[Message] = []  # all that follow the prompt, as TRL has them
    tokens: list[int] = []  # likewise
    finished: bool = True  # False if a limit ended it
    version: int = 0  # of the weights that it began with
    steps: int = 0  # in the whole run


class Verdict(Struct, frozen=True, kw_only=True):
    """What some of a task's reward functions, or an agent, made of an episode."""

    reward: float | None = None  # weighted. None: all of them abstained
    rewards: dict[str, float] = {}
    metrics: dict[str, float | None] = {}
    partial: bool = False  # one of them was not called, because it scores only finished episodes
    error: str = ""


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


def score_and_metrics(value: Any) -> tuple[float | None, dict[str, Any]]:
    """None abstains. A reward may come as a dict, as in verl: `score` is the reward, and the rest are metrics."""
    given = value if isinstance(value, dict) else {"score": value}
    if "score" not in given:
        raise EpisodeError(
            f'A reward must be a finite number, or a dict with one as "score", not {value!r:.80}'
        )
    score = None if given["score"] is None else as_reward(given["score"])
    return score, {name: item for name, item in given.items() if name != "score"}


def _number(value: Any, largest: float) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(value) and abs(float(value)) <= largest:
            return float(value)
    return None
