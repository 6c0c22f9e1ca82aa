"""A multi-turn environment: find a number from hints."""

import re

from rollout import Step


class Guess:
    def __init__(self, row: dict, highest: int = 9):
        self.secret, self.highest = row["secret"], highest

    @staticmethod
    def prompts(highest: int = 9) -> list[dict]:
        return [{"secret": secret} for secret in range(1, highest + 1)]

    async def reset(self) -> list[dict]:
        return [{"role": "user", "content": f"Guess my number, from 1 to {self.highest}. Reply in digits."}]

    async def step(self, action: str) -> Step:
        guess = re.search(r"\d{1,9}", action)
        if guess and int(guess[0]) == self.secret:
            return Step(reward=1.0, done=True)
        hint = "Digits, please." if not guess else "Higher." if int(guess[0]) < self.secret else "Lower."
        return Step([{"role": "user", "content": hint}], reward=0.0 if guess else -0.1)
