"""The arguments of a reward function in our own form, TRL's or verl's. Its parameters' names declare which."""

import inspect
import itertools
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from rollout.chat.messages import Row
from rollout.tasks.submission import Submission

REASONING = "reasoning_content"  # a parameter of this name gets a reply's reasoning, apart from its answer
TRANSCRIPT = "transcript"  # and one of this name gets all the episode's messages
_DICT = re.compile(r"'?([\w.]+\.)?(dict|Dict|Mapping)\b")  # an annotation, which may be in quotes

Logged = list[tuple[str, Any]]
"""The metrics of one episode, as names and values. A name may come more than once."""


@dataclass(frozen=True)
class TrainerState:
    """The parts of transformers' class of this name that a reward's schedule needs."""

    global_step: int
    max_steps: int


def is_trl(function: Callable[..., Any]) -> bool:
    return bool({"completions", "completion_ids", "prompts"} & inspect.signature(function).parameters.keys())


def takes_reasoning(function: Callable[..., Any]) -> bool:
    return REASONING in inspect.signature(function).parameters


def takes_messages(function: Callable[..., Any]) -> bool:
    return is_trl(function) or TRANSCRIPT in inspect.signature(function).parameters


def ground_truth(row: Row) -> Any:
    for column in ("reward_spec", "reward_model"):
        if isinstance(row.get(column), dict) and row[column].get("ground_truth") is not None:
            return row[column]["ground_truth"]
    return row.get("answer")


def bind(
    function: Callable[..., Any], args: dict[str, Any], row: Row, shown: list[Submission], logs: list[Logged]
) -> Callable[[], Any]:
    """The call that scores `shown`. Raises TypeError if it cannot be made.

    Only TRL's form takes more than one episode. What it logs for each is added to `logs`.
    """
    signature = inspect.signature(function)
    parameters = signature.parameters
    # One of `env.args` with that name takes the parameter first. In TRL's form, so does a column.
    apart = REASONING in parameters and not (REASONING in args or (REASONING in row and is_trl(function)))
    text, reasoning = (shown[0].content, {REASONING: shown[0].reasoning}) if apart else (shown[0].text, {})
    # These two go only to a function that names them, and only if no column has the name.
    extras: dict[str, Callable[[Submission], Any]] = {
        TRANSCRIPT: lambda one: deepcopy([*one.prompt, *one.messages]),
        "environment": attrgetter("environment"),
    }
    asked_for = {
        name: list(map(get, shown)) for name, get in extras.items() if name in parameters.keys() - row.keys()
    }
    if not (has_instance := shown[0].environment is not None):
        asked_for.pop("environment", None)
    named = reasoning | {name: values[0] for name, values in asked_for.items()}
    positional: list[Any] = []
    if is_trl(function):
        offered = _in_trl_form(row, shown, logs, apart=apart) | asked_for
        if has_instance:
            offered["environments"] = [one.environment for one in shown]
            offered["prompts"] = [deepcopy(one.prompt) for one in shown]
    elif "solution_str" in parameters:
        offered = {name: row.get(name) for name in ("data_source", "extra_info")}
        offered |= {"solution_str": text, "ground_truth": ground_truth(row)} | named
    else:
        taken = {*args, *named, *getattr(function, "keywords", ())}  # the last are a partial's
        positional, offered = _in_our_form(list(parameters.values()), text, row, taken)
        offered |= named
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    signature.bind(*positional, **offered | args)
    return partial(function, *positional, **offered | args)


def _in_our_form(
    parameters: list[inspect.Parameter], text: str, row: Row, taken: set[str]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments by position, and those by name. Names in `taken` get their values elsewhere.

    With the reply "7" and the row {"prompt": "8-1", "answer": "7"}:

        def reward(prompt, completion, row)    prompt="8-1", completion="7", row=row
        def reward(text, answer)               text="7", answer="7"
        def reward(text, example: dict)        text="7", example=row
        def reward(*args)                      "7", row
    """
    names = [parameter.name for parameter in parameters]
    by_position = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    if "completion" not in names and names[:1] == ["prompt"]:
        raise TypeError("its first parameter is `prompt`, so name the one for the reply `completion`")

    # A function that takes the whole row gets only the columns that it names, and not the rest in its **kwargs.
    given = {name: value for name, value in row.items() if name in names or "row" not in names}
    given |= {"row": row} if "row" in names else {}
    given = {name: value for name, value in given.items() if name not in taken}
    given["completion" if "completion" in names or not by_position else names[0]] = text

    for second in by_position[1:2]:
        unclaimed = second.name not in {*given, *taken} and second.default is second.empty
        is_for_row = second.name.startswith("_") or _DICT.match(inspect.formatannotation(second.annotation))
        if unclaimed and is_for_row:
            given[second.name] = row
    if any(p.kind is p.VAR_POSITIONAL for p in by_position[:2]):
        return [text, row], {name: given[name] for name in names[len(by_position) :] if name in given}
    return [given.pop(p.name) for p in by_position if p.kind is p.POSITIONAL_ONLY and p.name in given], given


def _in_trl_form(row: Row, shown: list[Submission], logs: list[Logged], *, apart: bool) -> dict[str, Any]:
    def log_metric(name: str, value: Any) -> None:
        for logged in logs:
            logged.append((name, value))

    def log_extra(column: str, values: list[Any]) -> None:
        for logged, value in zip(itertools.cycle(logs), values):
            logged.append((column, value))

    def completion(one: Submission) -> Any:
        if isinstance(row.get("prompt"), str) and one.environment is None:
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
