"""Tasks whose rewards vary even for a random model, so that every step has a gradient."""

import asyncio
import ctypes
import random
import subprocess
import time
from pathlib import Path

from rollout import Step

ROWS = 10
SYSTEM = "You keep the stock list of a small shop. Answer each question with one number, in digits. " * 2


def letters(completion, row):
    return sum(character.isalpha() for character in completion) / (len(completion) + 1)


class Chatter:
    def __init__(self, row, turns=2, pause=0.0):
        self.row, self.turns, self.pause = row, turns, pause

    @staticmethod
    def prompts(**_):
        system = {"role": "system", "content": SYSTEM}
        return [{"prompt": [system, {"role": "user", "content": f"Question {n}?"}]} for n in range(ROWS)]

    async def step(self, action):
        await asyncio.sleep(self.pause * random.random())
        self.turns -= 1
        return Step(
            [{"role": "user", "content": "And then?"}], letters(action, self.row), done=not self.turns
        )


class Looker(Chatter):
    """Its prompts differ only in their pictures. After the first reply it shows one more, the same to all episodes."""

    @staticmethod
    def prompts(**_):
        return [{"prompt": "What is it?", "image": _picture(n)} for n in range(ROWS)]

    async def step(self, action):
        step = await super().step(action)
        if self.turns == 1:
            step.observations[0]["content"] = ["And this?", self.row["image"].rotate(90, expand=True)]
        return step


def _picture(seed):
    from PIL import Image

    return Image.frombytes("RGB", (24, 16), random.Random(seed).randbytes(24 * 16 * 3))


class Broken(Chatter):
    async def step(self, action):
        return self.row["no such column"]


class Keyed(Chatter):
    def __init__(self, row, api_key):
        super().__init__(row, pause=0.1)


class Unruly(Chatter):
    """Every two seconds, one call somewhere computes, spins, leaks a child or crashes."""

    def __init__(self, row, folder, pause):
        super().__init__(row, pause=pause)
        self.folder = Path(folder)

    def reset(self):
        try:
            (self.folder / f"slot-{time.time() // 2}").touch(exist_ok=False)
        except FileExistsError:
            return
        kind = ("compute", "spin", "leak", "crash")[len(list(self.folder.glob("slot-*"))) % 4]
        (self.folder / kind).touch()
        if kind in ("leak", "crash"):
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            (self.folder / f"child-{child.pid}").touch()
        if kind == "crash":
            ctypes.string_at(0)
        end = time.thread_time() + {"compute": 0.3, "spin": 600}.get(kind, 0)
        while time.thread_time() < end:
            pass


class UnrulyLooker(Unruly, Looker):
    pass
