"""A task that cannot be solved without its tool: every episode has new stock, which only `count` can see."""

import random
import re

from rollout import Tools

THINGS = """apples bags beads bells belts boats bolts books boots bowls boxes bricks brooms candles cards chairs clocks
coats combs cups desks doors drums eggs fans flags forks gloves hats hooks jars keys kites lamps lemons locks maps mats
mugs nails nets pans pears pens pins pipes plates pots rings ropes rugs shoes socks spoons tents tiles tins towels
vases wheels""".split()  # noqa: SIM905
QUESTIONS = ("How many {} are in stock?", "What is our stock of {}?", "I need the number of {} that we have.")


class Shop:
    @staticmethod
    def prompts() -> list[dict]:
        return [
            {"prompt": question.format(thing), "thing": thing} for thing in THINGS for question in QUESTIONS
        ]

    def __init__(self) -> None:
        self.stock = {thing: random.randrange(100, 1000) for thing in THINGS}

    def count(self, thing: str) -> int:
        """The stock of a thing."""
        return self.stock[thing]


def right(completion: str, thing: str, environment: Shop) -> float:
    return float(re.findall(r"\d+", completion) == [str(environment.stock[thing])])


task = Tools([Shop], right)
