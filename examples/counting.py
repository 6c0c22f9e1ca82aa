"""Count the dots in a picture. The pictures are drawn here, so there is nothing to download."""

import random
import re

from PIL import Image, ImageDraw

from rollout import Step

QUESTION = "How many dots are there? Answer with a number."
COLOURS = ("red", "blue", "green", "black", "orange", "purple")


def picture(dots: int, rng: random.Random) -> Image.Image:
    """The dots lie in random cells of a grid of 4 x 4."""
    image, colour = Image.new("RGB", (256, 256), "white"), rng.choice(COLOURS)
    for cell in rng.sample(range(16), dots):
        centre = [64 * place + 32 + rng.randint(-8, 8) for place in divmod(cell, 4)]
        ImageDraw.Draw(image).circle(centre, 20, fill=colour)
    return image


class Counting:
    @staticmethod
    def prompts(rows: int = 160) -> list[dict]:
        rng = random.Random(0)
        counts = [1 + row % 4 for row in range(rows)]
        return [{"prompt": QUESTION, "image": picture(count, rng), "answer": count} for count in counts]

    def __init__(self, row: dict, rows: int = 160) -> None:
        self.answer = row["answer"]

    def step(self, action: str) -> Step:
        return Step(reward=float(re.findall(r"\d+", action) == [str(self.answer)]), done=True)


class TwoPictures(Counting):
    """The second picture comes as an observation, after the model has counted the first."""

    def __init__(self, row: dict, rows: int = 160) -> None:
        self.answer, self.rng, self.is_last = row["answer"], random.Random(row["image"].tobytes()), False

    def step(self, action: str) -> Step:
        scored = super().step(action)
        if self.is_last:
            return scored
        self.answer, self.is_last = self.rng.randint(1, 4), True
        return Step(
            [{"role": "user", "content": [picture(self.answer, self.rng), "And here?"]}], scored.reward
        )
