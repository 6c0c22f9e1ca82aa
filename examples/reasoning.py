"""reasoning-gym's generated puzzles, but for those whose scorer would run the model's answer as Python."""

from functools import cache

import reasoning_gym
from reasoning_gym.utils import extract_answer

from rollout import Step

INSTRUCTION = "Give your final answer between <answer> and </answer>."
# In reasoning-gym 0.1.25 these pass the answer to `eval`, or to sympy's parser, which calls it.
RUNS_THE_ANSWER = {
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
}


@cache
def puzzles(name: str, size: int):
    if name in RUNS_THE_ANSWER:
        raise ValueError(f"The scorer of {name} runs the model's answer as Python. Choose another puzzle")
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
