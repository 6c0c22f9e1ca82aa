"""A look-up task that a 135M model learns in minutes: a short stock list, then a question a turn."""

import random
import re

from rollout.chat.messages import Row
from rollout.tasks.step import Step

SYSTEM = "You keep the stock list of a small shop. Answer each question with one number, in digits."
PEOPLE = ("Ada", "Ben", "Cora", "Dev", "Emma", "Fred", "Gina", "Hugo", "Iris", "Jon", "Kim", "Leo")
THINGS = ("apples", "bags", "candles", "drums", "eggs", "forks", "jars", "lamps", "maps", "nails", "ropes")


class Stock:
    """A reply is right if its first integer is the count. Rewards add up to 1 for a perfect episode.

    A row has a `prompt` and its `answer`, and may have `followups`, each a `question` and `answer`.
    """

    def __init__(self, row: Row, turns: int = 2, entries: int = 4, rows: int = 512) -> None:
        self._asked = [row, *(row.get("followups") or [])]
        self._turn = 0

    @staticmethod
    def prompts(turns: int = 2, entries: int = 4, rows: int = 512) -> list[Row]:
        if not 1 <= turns <= entries <= 8:
            raise ValueError("env.args must have 1 <= turns <= entries <= 8")
        return [_row(random.Random(index), turns, entries) for index in range(rows)]

    @staticmethod
    def check_row(row: Row) -> None:
        for asked in (row, *(row.get("followups") or [])):
            if not str(asked.get("answer")).strip().isdecimal():
                raise ValueError("The stock task needs an `answer` column that holds a count in digits")

    async def step(self, action: str) -> Step:
        number = re.search(r"\d{1,18}", action)
        right = number is not None and int(number[0]) == int(self._asked[self._turn]["answer"])
        self._turn += 1
        following = self._asked[self._turn : self._turn + 1]
        observations = [{"role": "user", "content": asked["question"]} for asked in following]
        return Step(observations, right / len(self._asked), done=not following)


def _row(rng: random.Random, turns: int, entries: int) -> Row:
    people, things, counts = (rng.sample(pool, entries) for pool in (PEOPLE, THINGS, "23456789"))
    stock = list(zip(people, things, counts, strict=True))
    listing = " ".join(f"{person} has {count} {thing}." for person, thing, count in stock)
    first, *followups = (
        {"question": f"How many {thing} does {person} have?", "answer": count}
        for person, thing, count in rng.sample(stock, turns)
    )
    prompt = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{listing} {first['question']}"},
    ]
    return {"prompt": prompt, "answer": first["answer"], "followups": followups}
