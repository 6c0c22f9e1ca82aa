"""A task's reward functions: their names and weights, and the sum of what they give an episode."""

import itertools
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from msgspec import Struct

from buffer.errors import ConfigError
from rollout.chat.messages import Row
from rollout.errors import EpisodeError
from rollout.limits import as_metric, as_metrics, as_reward
from rollout.settings import RewardWeights
from rollout.tasks.calls import Caller, is_async
from rollout.tasks.reward_forms import Logged, bind, is_trl, takes_messages
from rollout.tasks.step import apart_from_notes, score_and_metrics
from rollout.tasks.submission import Submission


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float
    in_trl_form: bool
    sees_group: bool  # it is called once, with all of a group's episodes
    takes_messages: bool


class Verdict(Struct, frozen=True, kw_only=True):
    """What some of a task's reward functions made of an episode."""

    reward: float | None = None  # the weighted sum. None: all of them abstained
    parts: dict[str, float] = {}  # each function's own score, by its name
    metrics: dict[str, float | None] = {}
    notes: dict[str, str] = {}
    partial: bool = False  # one of them was not called, because it scores only finished episodes
    error: str = ""  # one of them gave this episode something that is no score


def named_rewards(functions: list[Any], weights: RewardWeights, task: str, *, groups: bool) -> list[Reward]:
    """Gives each function a name of its own, and its weight. With `groups`, those in TRL's form see the group."""
    by_name: dict[str, Any] = {}
    for function in functions:
        inner = getattr(function, "func", function)  # a partial has the function in `func`
        name = str(getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__))
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        by_name[next(n for n in itertools.chain([name], numbered) if n not in by_name)] = function
    if isinstance(weights, list):
        if len(weights) != len(by_name):
            raise ConfigError(
                f"env.reward_weights has {len(weights)} weights, and {task} has {len(by_name)} reward functions "
                f"({', '.join(by_name)}). Give one for each, or a table by name."
            )
        weights = dict(zip(by_name, weights, strict=True))
    return [_reward(name, function, weights, groups=groups) for name, function in by_name.items()]


def own_reward(name: str, get_reward: Callable[..., Any], weights: RewardWeights) -> Reward:
    """A class's `get_reward()`. As in TRL, it also scores unfinished episodes, and a list of weights leaves it out."""

    def plain(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [one.get_reward() for one in environments]

    async def awaited(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [await one.get_reward() for one in environments]

    return _reward(name, awaited if is_async(get_reward) else plain, weights, groups=False)


def _reward(name: str, function: Callable[..., Any], weights: RewardWeights, *, groups: bool) -> Reward:
    weight = weights.get(name, 1.0) if isinstance(weights, dict) else 1.0
    return Reward(
        name, function, weight, is_trl(function), groups and is_trl(function), takes_messages(function)
    )


async def score(
    rewards: list[Reward], args: dict[str, Any], row: Row, shown: list[Submission], caller: Caller
) -> list[Verdict]:
    """Call `rewards` in order. `shown` is one episode, unless they all see the group."""
    tallies = [_Tally() for _ in shown]
    for reward in rewards:
        # TRL scores an episode that a limit ended. A function in another form expects a final answer.
        if not (shown[0].finished or reward.in_trl_form):
            tallies[0].partial = True
            continue
        call = bind(reward.function, args, row, shown, [tally.logged for tally in tallies])
        result = await caller.call_reward(call, len(shown))
        is_list = reward.sees_group or (reward.in_trl_form and not isinstance(result, dict))
        for tally, value in zip(
            tallies, _one_for_each(result, len(shown)) if is_list else [result], strict=True
        ):
            tally.add(reward.name, value)
    return [tally.verdict(rewards) for tally in tallies]


@dataclass
class _Tally:
    """What the reward functions have given one episode so far."""

    parts: dict[str, float] = field(default_factory=dict)
    logged: Logged = field(default_factory=list)
    partial: bool = False
    error: str = ""

    def add(self, name: str, value: Any) -> None:
        try:
            number, metrics = score_and_metrics(value)
        except EpisodeError as error:
            self.error = str(error)
            return
        self.logged += metrics.items()
        if number is not None:
            self.parts[name] = number

    def verdict(self, rewards: list[Reward]) -> Verdict:
        total = sum(reward.weight * self.parts.get(reward.name, 0.0) for reward in rewards)
        metrics, notes = apart_from_notes(self.logged)
        try:
            return Verdict(
                reward=as_reward(total) if self.parts else None,
                parts=self.parts,
                metrics=as_metrics(_means(metrics), "What the reward functions logged"),
                notes=notes,
                partial=self.partial,
                error=self.error,
            )
        except EpisodeError as error:
            return Verdict(error=str(error))


def _one_for_each(values: Any, count: int) -> list[Any]:
    with suppress(TypeError):  # a tensor of no dimensions has no length
        if isinstance(values, Sized) and not isinstance(values, str | dict) and len(values) == count:
            return list(values)  # type: ignore[call-overload, no-any-return]
    raise EpisodeError(
        f"A function of `completions` must return a reward for each of the {count}, not {values!r:.80}"
    )


def _means(logged: Logged) -> dict[str, float | None]:
    """A name that is logged several times gets the mean, as in TRL."""
    by_name: dict[str, list[Any]] = {}
    for name, value in logged:
        by_name.setdefault(str(name), []).append(as_metric(value))
    return {name: None if None in values else fmean(values) for name, values in by_name.items()}
