"""A real MCP server with state, whose tools can misbehave. With a port as its argument, it serves HTTP."""

import os
import subprocess
import sys

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, total = MCPServer("unruly", log_level="ERROR"), [0]
PIXEL = (
    "89504e470d0a1a0a0000000d49484452000000080000000808020000004b6d29dc00000011494441"
    "5478da63fccf801d30310c290900cd41010fbb7836aa0000000049454e44ae426082"
)  # a red PNG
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
        return Image(data=bytes.fromhex(PIXEL), format="png")
    if how == "secret":
        return os.environ.get("A_SECRET", "none") + os.environ["GIVEN"]
    if how == "die":
        os._exit(1)
    if how == "babble":
        os.write(OUTPUT, b"<html>\n")
    await anyio.sleep_forever()


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
