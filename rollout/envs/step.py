"""What an environment hands back."""

from dataclasses import dataclass, field

from rollout.chat.messages import Message


@dataclass(frozen=True)
class Step:
    """The outcome of one action. A trajectory's reward is the sum over its steps."""

    observations: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
