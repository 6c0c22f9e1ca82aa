"""Workers, episodes, environments and engines."""

from rollout.step import Step

__all__ = ["Step"]
