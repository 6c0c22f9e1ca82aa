"""What an environment hands back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout.chat.messages import Message, as_reward
from rollout.errors import EpisodeError

LARGEST_METRIC = 1e100  # so that no sum of metrics, or of their squares, overflows


@dataclass(frozen=True)
class Step:
    """The outcome of one action. A trajectory's reward is the sum over its steps."""

    observations: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
    metrics: Mapping[str, Any] = field(default_factory=dict)  # numbers to log, which are not trained on
    rewards: Mapping[str, float] = field(default_factory=dict)  # the parts of `reward` by name, to log


@dataclass(frozen=True)
class GroupScores:
    steps: list[Step]  # one for each reply that was scored
    warnings: list[str]


def as_metrics(values: Any, what: str) -> dict[str, float | None]:
    """None stands for a value that is no finite number, or is too large. The worker warns of those."""
    if not isinstance(values, Mapping):
        raise EpisodeError(f"{what} must be a dict from names to numbers, not {values!r:.80}")
    return {str(name): as_number(value) for name, value in values.items()}


def score_and_metrics(value: Any) -> tuple[Any, dict[str, Any]]:
    """A reward may come as a dict, as in verl: `score` is the reward, and the rest are metrics."""
    if not isinstance(value, dict):
        return value, {}
    if "score" not in value:
        raise EpisodeError(
            f'A reward must be a finite number, or a dict with one as "score", not {value!r:.80}'
        )
    return value["score"], {name: item for name, item in value.items() if name != "score"}


def as_number(value: Any) -> float | None:
    try:
        number = as_reward(value)
    except EpisodeError:
        return None
    return number if abs(number) < LARGEST_METRIC else None
