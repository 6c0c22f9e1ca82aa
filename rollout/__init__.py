"""Workers, episodes, environments and engines."""

from rollout.tasks.step import Step
from rollout.tasks.tools import Tools

__all__ = ["Step", "Tools"]
