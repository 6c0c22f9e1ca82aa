"""What an episode leaves for people to read: its messages, named rewards, metrics and notes, and our remarks."""

import json
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from buffer.messages import Remark
from buffer.text import printable, shortened
from rollout.chat.messages import Message
from rollout.limits import NOTE_CHARS, check_names


class EpisodeLog:
    def __init__(self) -> None:
        self.rewards: dict[str, float] = {}  # each summed over the turns
        self.unusable: set[str] = set()  # metrics that were given something other than a number
        self.notes: dict[str, str] = {}
        self.remarks: list[Remark] = []
        self.replies: list[int] = []  # the index of each among the messages
        self.tools: list[Message] = []  # of the first context
        self._messages: list[Message] = []
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def add_turn(self, shown: list[Message], reply: str) -> None:
        self._messages += [*shown, {"role": "assistant", "content": reply}]
        self.replies.append(len(self._messages) - 1)

    def note_tools(self, tools: list[Message] | None) -> None:
        if tools and not self.replies:
            self.tools = _as_data(tools)

    def remark(self, text: str, unseen: list[Message] | None = None) -> None:
        if not self.remarks or (self.remarks[-1].after, self.remarks[-1].text) != (len(self._messages), text):
            self.remarks.append(Remark(len(self._messages), text, _as_data(unseen or [])))

    def add_notes(self, notes: Mapping[str, Any]) -> None:
        """A note whose name is taken goes on a new line of the earlier one."""
        check_names({*self.notes, *(_name(str(name)) for name in notes)}, "The episode's notes")
        for name, note in ((_name(str(name)), note) for name, note in notes.items()):
            text = f"{self.notes[name]}\n{note}" if name in self.notes else str(note)
            self.notes[name] = shortened(text, NOTE_CHARS).encode(errors="replace").decode()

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
        return _as_data(self._messages)


def _as_data(messages: list[Message]) -> list[Message]:
    """A task may have put any object or a huge integer in a message. Here those become text, for MessagePack."""
    text = json.dumps(messages, default=str, skipkeys=True, ensure_ascii=False)
    data: list[Message] = json.loads(
        text.encode(errors="replace"), parse_int=lambda digits: int(digits) if len(digits) < 19 else digits
    )
    return data


def _name(name: str) -> str:
    return printable(name).replace("\n", "\\n")
