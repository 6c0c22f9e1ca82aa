"""Workers, episodes, environments and engines."""

from rollout.tasks.step import Step
from rollout.tasks.tools.declared import Tools
from rollout.tasks.tools.mcp_server import MCP
from rollout.tasks.tools.sandbox import Sandbox

__all__ = ["MCP", "Sandbox", "Step", "Tools"]
