"""Real OpenEnv servers, run by the Python that has that package. The arguments are the port and the kind."""

import os
import sys
import time

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Move(Action):
    how: str
    points: float | None


class Seen(Observation):
    seed: int
    level: int


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, level=0):
        self.seen = {"seed": seed, "level": level}
        return Seen(**self.seen, metadata={"answer": "swordfish"})

    def step(self, action):
        if action.how == "die":
            os._exit(1)
        if action.how == "raise":
            raise RuntimeError("the board is broken")
        time.sleep(4 * (action.how == "hang"))
        return Seen(**self.seen, reward=action.points, done=action.how == "end")


class Shop(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("shop")

        @tools.tool
        def buy(count: int) -> str:
            """Buy some."""
            return f"Bought {count}"

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **options):
        seen = await super().step_async(action, **options)
        if isinstance(action, CallToolAction) and not seen.error:
            seen.reward, seen.done = action.arguments["count"], action.arguments["count"] == 0
        return seen


apps = {"game": (Game, Move, Seen, 64), "shop": (Shop, CallToolAction, CallToolObservation)}
uvicorn.run(
    create_fastapi_app(*apps[sys.argv[2]]),
    host="127.0.0.1",
    port=int(sys.argv[1]),
    log_level="error",
    ws_ping_interval=0.2,
    ws_ping_timeout=1,
)
