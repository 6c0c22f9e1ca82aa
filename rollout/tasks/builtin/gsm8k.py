"""Grade-school maths in GSM8K's form: a `question`, and an `answer` that ends in `#### 42`."""

import re
from decimal import Decimal

from rollout.chat.messages import Row
from rollout.tasks.step import Step

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")


def final_number(text: str) -> Decimal | None:
    """The number after the last `####` or `\\boxed{`, or else the last one in the text."""
    *before, after = re.split(r"####|\\boxed\{", text)
    marked = _NUMBER.findall(after)[:1] if before else []
    numbers = marked or _NUMBER.findall(text)[-1:]
    return Decimal(re.sub("[$,]", "", numbers[0])) if numbers else None


class Gsm8k:
    """One turn. The reward is 1 if the reply's final number is the answer's. Its reasoning does not count."""

    def __init__(self, row: Row) -> None:
        self._answer = final_number(str(row["answer"]))

    @staticmethod
    def check_row(row: Row) -> None:
        if final_number(str(row.get("answer"))) is None:
            raise ValueError("The gsm8k task needs an `answer` column that ends in a number")

    async def step(self, action: str, reasoning_content: str = "") -> Step:
        return Step(reward=float(final_number(action) == self._answer), done=True)
