"""A task that has been loaded, and the base class of the adapters that play its episodes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from buffer.errors import ConfigError
from rollout.chat.conversation import Conversation, Reply
from rollout.chat.messages import Message, Row, ToolSchemas, row_messages
from rollout.errors import EpisodeError
from rollout.tasks.calls import Caller
from rollout.tasks.reward_forms import bind
from rollout.tasks.rewards import Reward
from rollout.tasks.submission import Submission
from rollout.tasks.tools.declared import Tools
from rollout.tasks.tracebacks import format_error


@dataclass(eq=False)
class Task:
    name: str
    target: Any  # what the name points to: a class, a function, a list of functions, or Tools
    args: dict[str, Any]
    environment: "type[Environment]"  # the adapter for that form of task
    rewards: list[Reward] = field(default_factory=list)  # none if the environment gives rewards as it goes
    tools: ToolSchemas = None  # those that are known before an episode begins
    parses_replies: bool = False  # whether it needs a reply's reasoning, answer and calls apart
    # Whether an episode's first messages are known only once it runs. If so, the trainer cannot check its prompts.
    opens_itself: bool = False
    toolset: Tools | None = None
    rows: Callable[[], list[Row]] | None = (
        None  # makes the rows of a task that has no `prompts` method to do so
    )
    _checked_columns: set[tuple[str, ...]] = field(default_factory=set)

    @property
    def scores_groups(self) -> bool:
        return any(reward.sees_group for reward in self.rewards)

    def own_rows(self) -> list[Row] | None:
        """The rows that the task brings, through a static or class method `prompts(**args)`."""
        prompts = self._hook("prompts")
        try:
            return list(prompts(**self.args)) if prompts else self.rows() if self.rows else None
        except Exception as error:
            raise ConfigError(f"{self.name} could not make its prompts. {format_error(error)}") from None

    def check_row(self, row: Row) -> None:
        """Raises EpisodeError if a reward function cannot take the row, or the task's own `check_row` rejects it."""
        if tuple(row) not in self._checked_columns:
            instance = self.toolset and self.toolset.tool_class  # it only stands in for one
            for reward in self.rewards:
                try:
                    bind(reward.function, self.args, row, [Submission(environment=instance)], [])
                except (TypeError, ValueError) as error:
                    raise EpisodeError(
                        f"{self.name} cannot score this row ({error}). A reward function takes the completion, and "
                        "then by name the whole `row`, env.args, or any of its columns: "
                        f"{', '.join(map(str, row)):.200}. In TRL's form it takes (completions, **columns). "
                        "An agent takes (row, base_url)"
                    ) from None
            self._checked_columns.add(tuple(row))
        try:
            if check := self._hook("check_row"):
                check(row)
        except Exception as error:
            raise EpisodeError(str(error) if isinstance(error, ValueError) else format_error(error)) from None

    def _hook(self, name: str) -> Callable[..., Any] | None:
        """Only a static or class method counts. An ordinary method of that name is the environment's own."""
        owner = self.toolset.tool_class.kind if self.toolset and self.toolset.tool_class else self.target
        found = inspect.getattr_static(owner, name, None)
        return getattr(owner, name) if isinstance(found, staticmethod | classmethod) else None


class Environment:
    """One episode of a task. An adapter overrides `step`, and reaches the user's code only through `caller`.

    There are two ways to reward it. The adapter may call `conversation.add_score` as it goes, as `ClassEnvironment`
    does. Or it fills in `submission`, as `FunctionsEnvironment` does, and the task's `rewards` score that at the end.
    """

    def __init__(self, task: Task, row: Row, caller: Caller, conversation: Conversation) -> None:
        self.task = task
        self.row = row
        self.caller = caller
        self.conversation = conversation
        self.tools = task.tools
        self.submission = Submission()  # for the task's reward functions, if it has any
        # Whether the task's code has run, and may have left something for those functions to read.
        self.has_state = False

    async def play(self) -> None:
        conversation = self.conversation
        shown = await self.reset()
        context = await conversation.opening(shown, self.tools)
        while True:
            reply = await conversation.ask(context, shown)
            observations = await self.step(reply)
            if observations is None:
                return
            if conversation.lacks_turns(observations):
                conversation.finish = "max_turns"
                return
            context, shown = await conversation.after(reply, observations), observations
            if conversation.lacks_room(context, shown):
                conversation.finish = "length"
                return

    async def reset(self) -> list[Message]:
        """The opening messages."""
        return row_messages(self.row)

    async def step(self, reply: Reply) -> list[Message] | None:
        """The messages that the model sees next, or None if the episode is done."""
        raise NotImplementedError

    async def close(self) -> None:
        """Called however the episode ends."""
