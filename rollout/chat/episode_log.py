"""What an episode leaves for people to read: its messages, its named rewards and its metrics."""

import json
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from buffer.text import printable
from rollout.chat.messages import Message
from rollout.limits import check_names


class EpisodeLog:
    def __init__(self) -> None:
        self.rewards: dict[str, float] = {}  # each summed over the turns
        self.unusable: set[str] = set()  # metrics that were given something other than a number
        self._messages: list[Message] = []
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def add_turn(self, shown: list[Message], reply: str) -> None:
        self._messages += [*shown, {"role": "assistant", "content": reply}]

    def add_figures(self, rewards: Mapping[str, float], metrics: Mapping[str, float | None]) -> None:
        if rewards or metrics:
            check_names(
                {*self.rewards, *self._metrics, *self.unusable, *map(_name, (*rewards, *metrics))},
                "The episode",
            )
        for name, reward in rewards.items():
            self.rewards[_name(name)] = self.rewards.get(_name(name), 0.0) + reward
        for name, value in metrics.items():
            if value is None:
                self.unusable.add(_name(name))
            else:
                self._metrics[_name(name)].append(value)

    def forget_figures(self) -> None:
        self.rewards.clear()
        self._metrics.clear()

    @property
    def metrics(self) -> dict[str, float]:
        """Each is the mean over the turns that gave it."""
        return {name: fmean(values) for name, values in self._metrics.items()}

    @property
    def messages(self) -> list[Message]:
        """A task may have put any object or a huge integer in a message. Here those become text, for MessagePack."""
        text = json.dumps(self._messages, default=str, skipkeys=True, ensure_ascii=False)
        messages: list[Message] = json.loads(
            text.encode(errors="replace"),
            parse_int=lambda digits: int(digits) if len(digits) < 19 else digits,
        )
        return messages


def _name(name: str) -> str:
    return printable(name).replace("\n", "\\n")
