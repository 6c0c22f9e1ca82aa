"""Tasks that misbehave on prompt 3. Other processes import this file, so it stays light."""

import asyncio
import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from rollout import Step, Tools


def note(folder, name, value=None):
    with Path(folder, name).open("a") as file:
        file.write(f"{os.getpid() if value is None else value}\n")


def start_children(folder):
    """One that is waited for, in a session of its own, and one whose parent has already gone."""
    subprocess.run(f"sleep 600 & echo $! >>{folder}/children", shell=True)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    note(folder, "children", child.pid)
    return child


def spin(_):
    while True:
        pass


FAULTS = {
    "spin": spin,
    "huge power": lambda _: (nine := 9) ** nine**nine,
    "segfault": lambda _: ctypes.string_at(0),
    "exit": lambda _: os._exit(3),
    "waits for a child": lambda folder: start_children(folder).wait(),
    "segfault with children": lambda folder: (start_children(folder), ctypes.string_at(0)),
}


def reward(completion, row, folder, fault):
    note(folder, "pids")
    if row["n"] == 3:
        FAULTS[fault](folder)
    return float(threading.current_thread() is threading.main_thread())


class Stateful:
    """It has three slow turns, so that other prompts are in the process when one misbehaves."""

    def __init__(self, row, folder, fault):
        self.row, self.folder, self.fault, self.turns = row, folder, fault, 0

    def step(self, action):
        note(self.folder, "pids")
        time.sleep(0.05)
        self.turns += 1
        if self.row["n"] == 3 and self.turns == 2:
            FAULTS[self.fault](self.folder)
        return Step("Again.", float(self.turns == 3), done=self.turns == 3)


class AsyncStateful(Stateful):
    async def step(self, action):
        await asyncio.sleep(0.05)
        return super().step(action)


def meet(completion, row, folder, crowd):
    """Returns only once `crowd` calls are running at the same time."""
    note(folder, "arrived")
    while len(Path(folder, "arrived").read_text().split()) < crowd:
        time.sleep(0.1)
    return 1.0


class Meeting:
    def __init__(self, row, folder, crowd):
        self.folder, self.crowd = folder, crowd

    def step(self, action):
        return Step(reward=meet(action, {}, self.folder, self.crowd), done=True)


def compute(completion, row, folder):
    note(folder, "pids")
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        pass
    return 1.0


def uses_signal(completion, row):
    """Like math-verify inside a `try`, it scores 0 where signals do not work."""
    time.sleep(0.02)
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    except ValueError:
        return 0.0
    return 1.0


class UsesSignal:
    def __init__(self, row):
        pass

    def step(self, action):
        return Step(reward=uses_signal(action, {}), done=True)


def add(a: int, b: int) -> int:
    return a + b


TOOLS = Tools([add], uses_signal)


def kills_the_worker(completion, row, folder):
    if row["n"] == 3:
        note(folder, "deaths")
        ctypes.string_at(0)
    return 1.0


def never_returns(completion, row, folder):
    note(folder, "pids")
    note(folder, "pids", os.getppid())
    start_children(folder).wait()


class Gathering(Stateful):
    """It blocks the event loop from inside a task of its own."""

    async def step(self, action):
        async def work():
            return Stateful.step(self, action)

        return (await asyncio.gather(work()))[0]


class Closing:
    def __init__(self, row, folder):
        self.folder = folder

    async def step(self, action):
        note(self.folder, "steps")
        await asyncio.sleep(600)

    async def close(self):
        await asyncio.sleep(0.1)
        note(self.folder, "closed")


async def cancels_itself(completion, row):
    asyncio.current_task().cancel()
    await asyncio.sleep(600)


USED = threading.local()


def remember(a: int, b: int) -> int:
    USED.total = a + b
    return USED.total


REMEMBERING = Tools([remember], lambda completion, row: USED.total)


def crashes_on_7(completion, row):
    return ctypes.string_at(0) if completion == "7" else 1.0


def spins_on_prompt_3(completion, row):
    return spin(None) if row["n"] == 3 else 1.0


def down_once(completion, row, folder):
    """Calls 3 to 6 fail, whatever the reply."""
    note(folder, "calls")
    assert not 3 <= len(Path(folder, "calls").read_text().split()) <= 6
    return 1.0


class NeedsALoop:
    def __init__(self, row):
        self.loop = asyncio.get_running_loop()

    async def step(self, action):
        return Step(done=True)


class Exits:
    def __init__(self, row):
        pass

    def step(self, action):
        os._exit(3)


LOCK = threading.Lock()


def hangs_with_a_lock(completion, row):
    if not LOCK.acquire(timeout=1):
        raise RuntimeError("database is locked")
    try:
        while row["n"] == 3:
            time.sleep(0.01)
        return 1.0
    finally:
        LOCK.release()


def crashes_after_its_timeout(completion, row, folder):
    """Prompt 3 waits, where it cannot be interrupted, for a file that the test makes."""
    if row["n"] == 3:
        ctypes.CDLL(None).system(
            f"until [ -e {folder}/go ]; do sleep 0.05; done; kill -SEGV {os.getpid()}".encode()
        )
    return 1.0


@functools.cache
def caches_its_verdict(completion):
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    except Exception:
        return 0.0
    return 1.0


def keeps_the_main_thread(completions, n, folder, **_):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    note(folder, "scoring")
    while n[0] == 3 and not Path(folder, "go").exists():
        time.sleep(0.01)
    return [1.0] * len(completions)


async def exits_in_a_subtask(completion, row):
    async def work():
        if row["n"] == 3:
            sys.exit(0)

    await asyncio.gather(work())
    return 1.0
