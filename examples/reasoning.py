"""Any of reasoning-gym's generated puzzles. A few of them `eval` the model's answer, so run those in a sandbox."""

from functools import cache

import reasoning_gym
from reasoning_gym.utils import extract_answer

from rollout import Step

INSTRUCTION = "Give your final answer between <answer> and </answer>."


@cache
def puzzles(name: str, size: int):
    return reasoning_gym.create_dataset(name, size=size, seed=0)


class Puzzle:
    def __init__(self, row: dict, name: str, size: int = 256):
        self.puzzles, self.index = puzzles(name, size), row["index"]

    @staticmethod
    def prompts(name: str, size: int = 256) -> list[dict]:
        entries = enumerate(puzzles(name, size))
        return [{"prompt": f"{entry['question']}\n{INSTRUCTION}", "index": index} for index, entry in entries]

    def step(self, action: str) -> Step:
        return Step(
            reward=self.puzzles.score_answer(extract_answer(action), self.puzzles[self.index]), done=True
        )
