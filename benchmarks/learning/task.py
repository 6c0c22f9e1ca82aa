"""The stock task with an environment that takes time, so that episodes outlast a training step."""

import anyio

from rollout import Step
from rollout.tasks.builtin.stock import Stock


class SlowStock(Stock):
    def __init__(self, row: dict, pause: float, turns: int) -> None:
        super().__init__(row)
        self._pause = pause

    @staticmethod
    def prompts(pause: float, turns: int) -> list[dict]:
        return Stock.prompts(turns)

    async def step(self, action: str) -> Step:
        step = await super().step(action)
        await anyio.sleep(0 if step.done else self._pause)
        return step
