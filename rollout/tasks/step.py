"""What the user's code hands back: an environment's step, and the score of a reward function or an agent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout.chat.messages import Message
from rollout.errors import EpisodeError
from rollout.limits import as_reward


@dataclass(frozen=True)
class Step:
    """The outcome of one action. A trajectory's reward is the sum over its steps."""

    observations: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
    metrics: Mapping[str, Any] = field(default_factory=dict)  # numbers to log, which are not trained on
    rewards: Mapping[str, float] = field(default_factory=dict)  # the parts of `reward` by name, to log
    notes: Mapping[str, Any] = field(
        default_factory=dict
    )  # text to keep with the episode, for people to read


def score_and_metrics(value: Any) -> tuple[float | None, dict[str, Any]]:
    """None abstains. A reward may come as a dict, as in verl: `score` is the reward, and the rest are logged."""
    given = value if isinstance(value, dict) else {"score": value}
    if "score" not in given:
        raise EpisodeError(
            f'A reward must be a finite number, or a dict with one as "score", not {value!r:.80}'
        )
    score = None if given["score"] is None else as_reward(given["score"])
    return score, {name: item for name, item in given.items() if name != "score"}


def apart_from_notes(logged: Iterable[tuple[Any, Any]]) -> tuple[list[tuple[Any, Any]], dict[str, str]]:
    """Of the values that come with a score, text is a note and the rest are metrics."""
    metrics, notes = [], defaultdict(list)
    for name, value in logged:
        if isinstance(value, str):
            notes[str(name)].append(value)
        else:
            metrics.append((name, value))
    return metrics, {name: "\n".join(texts) for name, texts in notes.items()}
