"""Workers, episodes, environments and engines."""

from rollout.envs.step import Step
from rollout.envs.tools import Tools

__all__ = ["Step", "Tools"]
