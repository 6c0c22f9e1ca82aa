"""What a task hands over is refused past a limit: quickly, in little memory, and at the cost of that episode."""

import resource

import psutil

from rollout import Step
from tests.support.scripted import Dictated, play_group
from tests.support.templates import chat_for, tokenizer_for

CHAT = chat_for(tokenizer_for("qwen2_5"))


def nested(levels, width=1):
    value = "x"
    for _ in range(levels):
        value = [value] * width
    return value


def observing(**fields):
    return Step([{"role": "user", "content": "Go on."} | fields])


def fail(text):
    raise OSError(text)


STEPS = {
    "deep": (lambda: observing(extra=nested(975)), "limit is 64 levels"),
    "wide": (lambda: observing(extra=nested(40, 9)), "limit is 1048576"),
    "long": (lambda: observing(extra="x" * 280 * 10**6), "limit is 1048576"),
    "film": (lambda: observing(content=[{"type": "video", "text": ""}]), "type 'video'"),
    "reward": (lambda: Step(reward=-1e308), "limit is 1e+15"),
    "sum": (lambda: Step([{"role": "user", "content": "?"}], -9e14), "limit is 1e+15"),
    "name": (lambda: Step(metrics={"x" * 100 + end: 1 for end in "ab"}), "over 100 characters"),
    "names": (lambda: Step(metrics=dict.fromkeys(range(40_000), "?")), "limit is 256"),
    "error": (lambda: fail("x" * 10**8), "OSError: xxx"),
}


class Hands:
    def __init__(self, row):
        self.first = None
        room = psutil.Process().memory_info().vms + 10**9
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_CPU, (30, resource.RLIM_INFINITY))

    def step(self, action):
        self.first = self.first or action
        return STEPS[self.first][0]() if self.first in STEPS else Step(reward=1.0, done=True)


async def test_each_is_refused_in_a_process_whose_memory_and_time_are_capped(tmp_path):
    names = list(STEPS)
    engine = Dictated(CHAT, [f"{reply}<|im_end|>" for reply in (*names, "fine")])
    group = await play_group(
        tmp_path,
        CHAT,
        engine,
        f"{__name__}:Hands",
        env={"processes": 1},
        n_samples_per_prompt=len(names) + 1,
        max_turns=3,
    )
    assert [one.reward for one in group.trajectories] == [1]
    errors = {one.messages[1]["content"]: one.error for one in group.unscored}
    assert {
        name: STEPS[name][1] in error and len(error) < 4000 for name, error in errors.items()
    } == dict.fromkeys(names, True)
