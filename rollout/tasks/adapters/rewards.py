"""Reward functions, in our own form, TRL's or verl's. The parameters' names tell which."""

import inspect
import itertools
import re
from collections.abc import Callable, Sized
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.conversation import Reply
from rollout.chat.messages import Row
from rollout.errors import EpisodeError
from rollout.settings import RewardWeights
from rollout.tasks.base import REASONING, Environment
from rollout.tasks.step import Step, Submission, Verdict, as_metric, as_metrics, as_reward, score_and_metrics

_DICT = re.compile(r"'?([\w.]+\.)?(dict|Dict|Mapping)\b")  # an annotation, which may be in quotes


def functions_of(target: Any) -> list[Any]:
    return list(target) if isinstance(target, list | tuple) else [target]


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    sees_group: bool = False  # it is called once, with all of a group's episodes


def weighted(target: Any, weights: RewardWeights, task: str, *, groups: bool = True) -> list[Reward]:
    """The functions of `target`, each under a name of its own. With `groups`, those in TRL's form see the group."""
    functions: dict[str, Any] = {}
    for function in functions_of(target):
        inner = getattr(function, "func", function)  # a partial has the function in `func`
        name = str(getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__))
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        functions[next(n for n in itertools.chain([name], numbered) if n not in functions)] = function
    if isinstance(weights, list):
        if len(weights) != len(functions):
            raise ConfigError(
                f"env.reward_weights has {len(weights)} weights, and {task} has {len(functions)} reward functions "
                f"({', '.join(functions)}). Give one for each, or a table by name."
            )
        weights = dict(zip(functions, weights, strict=True))
    return [
        Reward(name, function, (weights or {}).get(name, 1.0), groups and is_trl(function))
        for name, function in functions.items()
    ]


def is_trl(function: Callable[..., Any]) -> bool:
    return bool({"completions", "completion_ids", "prompts"} & inspect.signature(function).parameters.keys())


@dataclass(frozen=True)
class TrainerState:
    """The parts of transformers' class of this name that a reward's schedule needs."""

    global_step: int
    max_steps: int


@dataclass
class Scores:
    """What the reward functions have given one episode so far."""

    parts: dict[str, float] = field(default_factory=dict)
    logged: list[tuple[str, Any]] = field(default_factory=list)
    partial: bool = False
    error: str = ""

    def add(self, name: str, value: Any) -> None:
        try:
            score, metrics = score_and_metrics(value)
        except EpisodeError as error:
            self.error = str(error)
            return
        self.logged += metrics.items()
        if score is not None:
            self.parts[name] = score

    def verdict(self, rewards: list[Reward]) -> Verdict:
        total = sum(reward.weight * self.parts.get(reward.name, 0.0) for reward in rewards)
        try:
            return Verdict(
                reward=as_reward(total) if self.parts else None,
                rewards=self.parts,
                metrics=as_metrics(_means(self.logged), "What the reward functions logged"),
                partial=self.partial,
                error=self.error,
            )
        except EpisodeError as error:
            return Verdict(error=str(error))


def bind(
    function: Callable[..., Any],
    args: dict[str, Any],
    row: Row,
    shown: list[Submission],
    scores: list[Scores],
) -> Callable[[], Any]:
    """The call that scores `shown`, and logs to `scores`. Raises TypeError if it cannot be made.

    Only TRL's form takes more than one episode.
    """
    signature = inspect.signature(function)
    parameters = signature.parameters
    # It asks for the reasoning by naming the parameter, unless that is one of `env.args` or, in TRL's form, a column.
    apart = REASONING in parameters and not (REASONING in args or (REASONING in row and is_trl(function)))
    text, reasoning = (shown[0].content, {REASONING: shown[0].reasoning}) if apart else (shown[0].text, {})
    positional: list[Any] = []
    if is_trl(function):
        offered = _as_in_trl(row, shown, scores, apart=apart)
    elif "solution_str" in parameters:
        offered = {name: row.get(name) for name in ("data_source", "extra_info")}
        offered |= {"solution_str": text, "ground_truth": ground_truth(row)} | reasoning
    else:
        bound = {*args, *reasoning, *getattr(function, "keywords", ())}  # the last are a partial's
        positional, offered = _by_name(list(parameters.values()), text, row, bound)
        offered |= reasoning
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    signature.bind(*positional, **offered | args)
    return partial(function, *positional, **offered | args)


def _by_name(
    parameters: list[inspect.Parameter], text: str, row: Row, taken: set[str]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a function in our own form: those by position, and those by name.

    The reply goes to `completion`, or else to the first parameter. The others get the columns that they are named for,
    unless those are `taken` by other values.
    """
    names = [parameter.name for parameter in parameters]
    given = {name: value for name, value in row.items() if name in names or "row" not in names}
    given |= {"row": row} if "row" in names else {}
    given = {name: value for name, value in given.items() if name not in taken}
    leading = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    if "completion" not in names and names[:1] == ["prompt"]:
        raise TypeError("its first parameter is `prompt`, so name the one for the reply `completion`")
    given["completion" if "completion" in names or not leading else names[0]] = text
    for second in leading[1:2]:
        unclaimed = second.name not in {*given, *taken} and second.default is second.empty
        if unclaimed and (
            second.name.startswith("_") or _DICT.match(inspect.formatannotation(second.annotation))
        ):
            given[second.name] = row
    if leading and leading[-1].kind is leading[-1].VAR_POSITIONAL and len(leading) <= 2:
        return [text, row], {name: given[name] for name in names[len(leading) :] if name in given}
    return [given.pop(p.name) for p in leading if p.kind is p.POSITIONAL_ONLY and p.name in given], given


def _as_in_trl(row: Row, shown: list[Submission], scores: list[Scores], *, apart: bool) -> dict[str, Any]:
    def log_metric(name: str, value: Any) -> None:
        for one in scores:
            one.logged.append((name, value))

    def log_extra(column: str, values: list[Any]) -> None:
        for one, value in zip(itertools.cycle(scores), values):
            one.logged.append((column, value))

    def completion(one: Submission) -> Any:
        if isinstance(row.get("prompt"), str):
            return one.content if apart else one.plain_text
        *earlier, last = deepcopy(one.messages) or [{}]
        return [*earlier, last | {"content": one.content} if apart else last]

    rows = [deepcopy(row) for _ in shown]  # a function may change each prompt in place
    columns = {name: [one[name] for one in rows] for name in row if name not in ("prompt", "completion")}
    return columns | {
        "prompts": [one.get("prompt") for one in rows],
        "completions": list(map(completion, shown)),
        "completion_ids": [list(one.tokens) for one in shown],
        "trainer_state": TrainerState(shown[0].version, shown[0].steps),
        "log_metric": log_metric,
        "log_extra": log_extra,
        **({REASONING: [one.reasoning for one in shown]} if apart else {}),
    }


def ground_truth(row: Row) -> Any:
    for column in ("reward_spec", "reward_model"):
        if isinstance(row.get(column), dict) and row[column].get("ground_truth") is not None:
            return row[column]["ground_truth"]
    return row.get("answer")


def _one_for_each(values: Any, count: int) -> list[Any]:
    with suppress(TypeError):  # a tensor of no dimensions has no length
        if isinstance(values, Sized) and not isinstance(values, str | dict) and len(values) == count:
            return list(values)  # type: ignore[call-overload, no-any-return]
    raise EpisodeError(
        f"A function of `completions` must return a reward for each of the {count}, not {values!r:.80}"
    )


def _means(logged: list[tuple[str, Any]]) -> dict[str, float | None]:
    """A name that is logged several times gets the mean, as in TRL."""
    by_name: dict[str, list[Any]] = {}
    for name, value in logged:
        by_name.setdefault(str(name), []).append(as_metric(value))
    return {name: None if None in values else fmean(values) for name, values in by_name.items()}


class RewardEnvironment(Environment):
    """One turn, which reward functions then score."""

    @property
    def _rewards(self) -> list[Reward]:
        return list(self._target)

    async def step(self, reply: Reply) -> Step:
        return Step(done=True)

    async def score(self, shown: list[Submission], together: bool) -> list[Verdict]:
        rewards = [reward for reward in self._rewards if reward.sees_group == together]
        scores = [Scores() for _ in shown]
        self._caller.allow_for(len(shown))
        for reward in rewards:
            if not (shown[0].finished or is_trl(reward.function)):
                scores[0].partial = True
                continue
            call = bind(reward.function, self._args, self._row, shown, scores)
            result = await self._caller.score("The reward function", call)
            listed = is_trl(reward.function) and (together or not isinstance(result, dict))
            for one, value in zip(
                scores, _one_for_each(result, len(shown)) if listed else [result], strict=True
            ):
                one.add(reward.name, value)
        return [one.verdict(rewards) for one in scores]
