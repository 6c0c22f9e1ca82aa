"""A real MCP server with state, whose tools can misbehave. With a port as its argument, it serves HTTP."""

import os
import subprocess
import sys

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, total = MCPServer("unruly", log_level="ERROR"), [0]
OUTPUT = os.dup(1)


@server.tool()
def add(n: int) -> int:
    total[0] += n
    return total[0]


@server.tool()
async def act(how: str):
    if how == "refuse":
        raise ToolError("not now")
    if how == "spawn":
        return subprocess.Popen(["sleep", "87654"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).pid
    if how == "picture":
        return Image(data=b"x", format="png")
    if how == "secret":
        return os.environ.get("A_SECRET", "none") + os.environ["GIVEN"]
    if how == "die":
        os._exit(1)
    if how == "babble":
        os.write(OUTPUT, b"<html>\n")
    await anyio.sleep_forever()


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
