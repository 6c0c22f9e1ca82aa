"""From a task's name to the kind of environment that plays it."""

import difflib
import inspect
from collections.abc import Callable
from copy import copy
from typing import Any, Literal, Protocol

from msgspec import Struct

from buffer.errors import ConfigError
from buffer.messages import Lease
from rollout.chat.messages import Row
from rollout.errors import EpisodeError
from rollout.settings import EnvSettings, RewardWeights
from rollout.tasks.adapters import rewards, skyrl
from rollout.tasks.adapters.agent import AgentEnvironment
from rollout.tasks.adapters.tools import ToolEnvironment
from rollout.tasks.base import REASONING, ClassEnvironment, Environment
from rollout.tasks.loading import load_object
from rollout.tasks.step import Submission
from rollout.tasks.tools import Tools
from rollout.tasks.user_code import TaskCaller, format_error, is_async

BUILT_IN = {
    "stock": "rollout.tasks.builtin.stock:Stock",
    "gsm8k": "rollout.tasks.builtin.gsm8k:Gsm8k",
    "none": "rollout.tasks.builtin.none:no_reward",
}


class TaskForm(Struct, frozen=True):
    """What a worker must know of a task that it does not import."""

    kind: Literal["class", "reward", "tools", "agent"]
    tools: list[dict[str, Any]] | None = None
    # Whether any function that scores an episode is not async. None: it has no such function.
    plain_reward: bool | None = None
    plain_group_reward: bool | None = None  # the same, of the functions that score a whole group
    parses_replies: bool = True


class TaskPlayer(Protocol):
    async def environment(self, row: Row, lease: Lease, max_turns: int) -> Environment:
        """A new one, of the row's task. None of the task's code has run yet."""


class Task:
    def __init__(
        self,
        name: str,
        args: dict[str, Any],
        workdir: str,
        weights: RewardWeights = None,
        *,
        groups: bool | None = None,
    ) -> None:
        if ":" not in name and name not in BUILT_IN:
            near = difflib.get_close_matches(name, BUILT_IN, 1)
            raise ConfigError(
                f"A task's name must be {', '.join(BUILT_IN)}, module:attr, file.py:attr or skyrl:<id>, not {name!r}."
                + (f" Did you mean {near[0]}?" if near else "")
            )
        self._name = name
        self._args = args
        self._kind: type[Environment] = skyrl.SkyrlEnvironment
        if name.startswith("skyrl:"):
            self._target: Any = skyrl.registered(name.removeprefix("skyrl:"))
        else:
            self._target = load_object("env.name", BUILT_IN.get(name, name), workdir)
            self._kind = self._kind_of(self._target)
        self.rewards: list[rewards.Reward] = []
        if self._kind is rewards.RewardEnvironment:
            self._target = self.rewards = rewards.weighted(
                self._target, weights, name, groups=groups is not False
            )
        elif self._kind is ToolEnvironment:
            # Unless asked otherwise, a reward runs on its episode's thread and can read what the tools left there.
            self._target = copy(self._target)
            self._target.reward = self.rewards = rewards.weighted(
                self._target.reward, weights, name, groups=bool(groups)
            )
        step = self._target.step if self._kind is ClassEnvironment else None
        self._parses_replies = bool(self.rewards) or (
            callable(step) and REASONING in inspect.signature(step).parameters
        )
        self._checked_columns: set[tuple[str, ...]] = set()
        self.tools = self._target.schemas if self._kind is ToolEnvironment else None
        self.opens_itself = self._kind is AgentEnvironment or (
            self._kind is ClassEnvironment and hasattr(self._target, "reset")
        )
        """Whether an episode's first messages are known only once it runs."""

    def own_rows(self) -> list[Row] | None:
        """The rows that the task brings, through a static or class method `prompts(**args)`."""
        prompts = self._hook("prompts")
        try:
            return list(prompts(**self._args)) if prompts else None
        except Exception as error:
            raise ConfigError(f"{self._name} could not make its prompts. {format_error(error)}") from None

    def check_row(self, row: Row) -> None:
        """Whether the reward functions can take the row, and a static `check_row(row)` accepts it."""
        if tuple(row) not in self._checked_columns:
            for function in self.reward_functions():
                try:
                    rewards.bind(function, self._args, row, [Submission()], [])
                except (TypeError, ValueError) as error:
                    raise EpisodeError(
                        f"{self._name} cannot score this row ({error}). A reward function takes the completion, and "
                        "then by name the whole `row`, env.args, or any of its columns: "
                        f"{', '.join(map(str, row)):.200}. In TRL's form it takes (completions, **columns)"
                    ) from None
            self._checked_columns.add(tuple(row))
        try:
            if check := self._hook("check_row"):
                check(row)
        except Exception as error:
            raise EpisodeError(str(error) if isinstance(error, ValueError) else format_error(error)) from None

    def form(self) -> TaskForm:
        kinds: dict[type[Environment], Any] = {
            rewards.RewardEnvironment: "reward",
            ToolEnvironment: "tools",
            AgentEnvironment: "agent",
        }
        plain: dict[bool, bool] = {}
        for reward in self.rewards:
            plain[reward.sees_group] = plain.get(reward.sees_group) or not is_async(reward.function)
        return TaskForm(
            kinds.get(self._kind, "class"),
            self.tools,
            plain.get(False),
            plain.get(True),
            self._parses_replies,
        )

    def environment(self, row: Row, caller: TaskCaller, max_turns: int) -> Environment:
        environment = self._kind(self._target, self._args, row, caller, max_turns)
        environment.scores_groups = any(reward.sees_group for reward in self.rewards)
        environment.scores_episodes = not all(reward.sees_group for reward in self.rewards)
        environment.parses_replies = self._parses_replies
        return environment

    def reward_functions(self) -> list[Any]:
        return [reward.function for reward in self.rewards]

    def _kind_of(self, target: Any) -> type[Environment]:
        if isinstance(target, Tools):
            if not (scorers := rewards.functions_of(target.reward)) or not all(map(callable, scorers)):
                raise ConfigError(
                    f"{self._name} must give Tools a reward function or a list of them, not {target.reward!r:.80}."
                )
            return ToolEnvironment
        if skyrl.is_skyrl_class(target):
            return skyrl.SkyrlEnvironment
        if inspect.isclass(target) and hasattr(target, "step"):
            self._check_call("row")
            return ClassEnvironment
        functions = rewards.functions_of(target)
        if inspect.isclass(target) or not functions or not all(map(callable, functions)):
            raise ConfigError(
                f"{self._name} must be a class with a step method, a reward function, an agent or Tools."
            )
        names = list(inspect.signature(target).parameters) if callable(target) else []
        if (
            names[1:]
            and "url" in names[1].lower()
            and "completion" not in names
            and not rewards.is_trl(target)
        ):
            self._check_call("row", "base_url")
            return AgentEnvironment
        return rewards.RewardEnvironment

    def _check_call(self, *positional: str) -> None:
        try:
            inspect.signature(self._target).bind(*positional, **self._args)
        except TypeError as error:
            call = ", ".join([*positional, *(f"{key}=..." for key in self._args)])
            raise ConfigError(
                f"Cannot call {self._name}({call}): {error}. Correct it, or env.args."
            ) from None

    def _hook(self, name: str) -> Callable[..., Any] | None:
        """An ordinary method of that name is the environment's own business."""
        found = inspect.getattr_static(self._target, name, None)
        return getattr(self._target, name) if isinstance(found, staticmethod | classmethod) else None


class Tasks:
    """A run's tasks: the one in `env.name`, or else the one that each row names in `env_class`.

    A row can choose among built-ins, SkyRL's ids and `env.routes`. It can never name code to import.
    """

    def __init__(self, settings: EnvSettings, workdir: str) -> None:
        self._settings = settings
        self._workdir = workdir
        self._loaded: dict[tuple[str, str], Task] = {}
        self.only = self._task(settings.name, settings.args) if settings.name else None
        for key, value in settings.args.items():
            if not self.only and not isinstance(value, dict):
                raise ConfigError(
                    f"env.args.{key} has no task. Set env.name, or write env.args.<env_class>.{key}."
                )
        for route, name in settings.routes.items():
            self._load(route, name)
        self._check_weights()

    def forms(self) -> dict[str, TaskForm]:
        """By `env_class`, or under "" if one task plays every row."""
        return (
            {"": self.only.form()}
            if self.only
            else {route: task.form() for (route, _), task in self._loaded.items()}
        )

    def reward_functions(self) -> list[Any]:
        return [reward.function for reward in self.rewards()]

    def rewards(self) -> list[rewards.Reward]:
        return [
            reward
            for task in ([self.only] if self.only else self._loaded.values())
            for reward in task.rewards
        ]

    async def environment(self, row: Row, lease: Lease, max_turns: int) -> Environment:
        """On threads of this process."""
        return self.of(row).environment(row, TaskCaller(self._settings.timeout_s, lease.id), max_turns)

    def of(self, row: Row) -> Task:
        if self.only:
            return self.only
        route = row.get("env_class")
        if not isinstance(route, str) or not route:
            raise EpisodeError("It names no task. Set env.name, or give each row an env_class")
        if route in self._settings.routes:
            return self._load(route, self._settings.routes[route])
        if ":" in route.removeprefix("skyrl:"):
            raise EpisodeError(f"A row cannot name code to import. Give {route!r} a short name in env.routes")
        built_in = route in BUILT_IN and not row.get("reward_spec")
        return self._load(route, route if built_in else f"skyrl:{route.removeprefix('skyrl:')}")

    def _check_weights(self) -> None:
        weights, names = self._settings.reward_weights, [reward.name for reward in self.rewards()]
        if weights and not names:
            raise ConfigError(
                "env.reward_weights weighs reward functions, and the task has none. Leave it out, or point "
                "env.name to a list of functions."
            )
        tasks = [self.only] if self.only else self._loaded.values()
        lists = {tuple(reward.name for reward in task.rewards) for task in tasks if task.rewards}
        if isinstance(weights, list) and len(lists) > 1:
            raise ConfigError(
                "env.reward_weights is a list, and the tasks have different reward functions, so its order is "
                f"ambiguous. Give a table by name, from: {', '.join(dict.fromkeys(names))}."
            )
        if isinstance(weights, dict) and (unknown := sorted(weights.keys() - names)):
            raise ConfigError(
                f"env.reward_weights names {unknown[0]!r}, which is no reward function. Use: {', '.join(names)}."
            )

    def _load(self, route: str, name: str) -> Task:
        if (route, name) not in self._loaded:
            self._loaded[route, name] = self._task(name, self._settings.args.get(route, {}))
        return self._loaded[route, name]

    def _task(self, name: str, args: dict[str, Any]) -> Task:
        settings = self._settings
        return Task(name, args, self._workdir, settings.reward_weights, groups=settings.group_rewards)
