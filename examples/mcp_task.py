"""An MCP server's tools. It is started for each episode. A URL, such as MCP("http://host:8000/mcp"), works too."""

import sys
from pathlib import Path

from rollout import MCP, Tools


def reward(completion: str, row: dict) -> float:
    return float(row["answer"] in completion.replace(",", ""))


task = Tools([MCP([sys.executable, Path(__file__).with_name("mcp_server.py")])], reward)
