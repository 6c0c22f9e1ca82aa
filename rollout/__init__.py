"""Workers, episodes, environments and engines."""

from rollout.step import Step
from rollout.tools import Tools

__all__ = ["Step", "Tools"]
