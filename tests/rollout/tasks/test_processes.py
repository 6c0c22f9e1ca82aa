"""A task can hurt only its own prompt: real workers, Redis and task processes, around a fake engine."""

import json
import signal
import sys
from pathlib import Path

import anyio
import psutil
import pytest

from buffer.errors import ConfigError, first_error
from buffer.messages import Lease
from rollout.errors import EpisodeError
from rollout.groups import GroupMaker
from rollout.model.cores import usable_cores
from rollout.tasks.players import open_player
from tests.support.rig import RUN, FakeEngine, eventually, open_rig, prompt_at, rules, word_chat, worker_spec
from tests.support.scripted import Dictated, play_one
from tests.support.servers import Process, alive, wait_until
from tests.support.templates import chat_for, tokenizer_for

UNRULY = "tests.rollout.tasks.unruly"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere tasks are not forked")


def noted(folder, name):
    path = Path(folder, name)
    return list(map(int, path.read_text().split())) if path.exists() else []


def task(name, timeout_s=60.0, processes=None, **args):
    args = {key: str(value) if isinstance(value, Path) else value for key, value in args.items()}
    name = name if ":" in name else f"{UNRULY}:{name}"
    return {"name": name, "args": args, "timeout_s": timeout_s, "processes": processes}


async def play_groups(folder, env, groups, samples):
    """Returns the rewards, and the warnings."""
    spec, engine, rewards, warnings = (
        worker_spec(folder, env, n_samples_per_prompt=samples),
        FakeEngine(),
        [],
        set(),
    )
    engine.version = "run:a:0"

    async def play(ticket):
        group = await maker.make(Lease(str(ticket), prompt_at(ticket), "a", 0, 0), "w", "float32")
        rewards.extend(trajectory.reward for trajectory in group.trajectories)

    try:
        with anyio.fail_after(120):
            async with (
                open_player(spec, word_chat(), warnings.add) as player,
                anyio.create_task_group() as players,
            ):
                maker = GroupMaker("run", spec, player, engine)
                for ticket in range(10, 10 + groups):
                    players.start_soon(play, ticket)
    except ExceptionGroup as errors:
        raise first_error(errors) from None
    return rewards, warnings


CAUSES = {
    "spin": "took longer than env.timeout_s",
    "huge power": "held the GIL for longer than env.timeout_s",
    "segfault": "killed by SIGSEGV",
    "exit": "exited with code 3",
    "waits for a child": "took longer than env.timeout_s",
    "segfault with children": "killed by SIGSEGV",
}


@pytest.mark.parametrize(
    ("name", "fault", "processes"),
    [
        *(("reward", fault, None) for fault in CAUSES),
        *(
            ("Stateful", fault, None)
            for fault in ("spin", "huge power", "waits for a child", "segfault with children")
        ),
        ("Gathering", "spin", None),
        ("AsyncStateful", "segfault", 1),
        ("reward", "huge power", 1),
    ],
)
@pytest.mark.slow
async def test_only_the_guilty_prompt_is_skipped_and_nothing_of_it_lives_on(
    redis, tmp_path, name, fault, processes
):
    env = task(name, 1.5, processes, folder=tmp_path, fault=fault)
    async with open_rig(redis.url, tmp_path, rules(2, 6, bound=1, retries=0, lease_s=2), env=env) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train()
        assert (await rig.counts())["failed"] == 1 and "expired" not in await rig.counts()
        children = noted(tmp_path, "children")
        assert bool(children) == ("child" in fault)
        await eventually(lambda: not alive(children))  # while the worker is still running
        hosts = [psutil.Process(pid) for pid in alive(noted(tmp_path, "pids"))]
        await eventually(lambda: not any(host.is_running() and host.cpu_percent(0.1) > 50 for host in hosts))
    rig.assert_rules_held()
    (skip,) = rig.skipped
    assert skip.prompt_id == "3" and CAUSES[fault] in skip.error
    if (name, processes) != ("reward", 1):  # rewards that share one process cannot all have its main thread
        assert {trajectory.reward for group in rig.groups for trajectory in group.trajectories} == {1.0}
    assert not rig.failures and not alive(noted(tmp_path, "pids"))


@pytest.mark.parametrize(("name", "crowd"), [("meet", 64), ("meet", 400), ("Meeting", 400)])
async def test_calls_that_only_wait_all_run_at_once(tmp_path, name, crowd):
    assert await play_groups(
        tmp_path, task(name, 60, 8 if crowd > 64 else None, folder=tmp_path, crowd=crowd), crowd // 8, 8
    ) == (
        [1.0] * crowd,
        set(),
    )


@pytest.mark.parametrize("processes", [None, 1])
async def test_calls_that_compute_use_the_cores_and_few_more_processes(tmp_path, processes):
    assert (await play_groups(tmp_path, task("compute", 60, processes, folder=tmp_path), 5, 8))[0] == [
        1.0
    ] * 40
    used = len(set(noted(tmp_path, "pids")))
    assert used == 1 if processes else min(usable_cores(), 8) <= used <= 4 * usable_cores()


MODEL_AT_IMPORT = f"""
import atexit, threading, time
from {UNRULY} import note, uses_signal
note(FOLDER, "imports")
atexit.register(note, FOLDER, "exits")
SETUP
def reward(completion, row):
    note(FOLDER, "pids")
    return uses_signal(completion, row)
"""


@pytest.mark.parametrize(
    ("setup", "processes", "imports", "warning"),
    [
        ("", None, 1, None),
        ("threading.Thread(target=time.sleep, args=(600,), daemon=True).start()", None, 1, "starts threads"),
        ("import socket; pair = socket.socketpair()", None, 1, "opens a connection"),
        ("import socket; pair = socket.socketpair()", 2, 2, None),
    ],
)
async def test_the_task_is_imported_once_and_signals_work_whether_or_not_it_can_be_forked(
    tmp_path, setup, processes, imports, warning
):
    (tmp_path / "task.py").write_text(
        MODEL_AT_IMPORT.replace("FOLDER", repr(str(tmp_path))).replace("SETUP", setup)
    )
    rewards, warnings = await play_groups(tmp_path, task("task.py:reward", 60, processes), 4, 8)
    assert (
        rewards == [1.0] * 32 and len(noted(tmp_path, "imports")) == len(noted(tmp_path, "exits")) == imports
    )
    assert [warning in text for text in warnings] == [True] * bool(warning)
    assert (len(set(noted(tmp_path, "pids"))) == 1) == bool(warning)


async def test_forks_draw_different_random_numbers(tmp_path):
    code = "import time, numpy.random\ndef reward(completion, row):\n    time.sleep(0.3); return numpy.random.rand()"
    (tmp_path / "task.py").write_text(code)
    assert len(set((await play_groups(tmp_path, task("task.py:reward"), 1, 6))[0])) == 6


async def test_an_environment_that_cannot_set_its_alarm_fails_and_is_not_scored_0(tmp_path):
    with pytest.raises(EpisodeError, match="plain reward functions get a main thread"):
        await play_groups(tmp_path, task("UsesSignal"), 1, 2)


@pytest.mark.parametrize(
    ("code", "message"),
    [("1 / 0", "ZeroDivisionError"), ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV")],
)
async def test_a_task_that_fails_as_it_is_imported_is_named(tmp_path, code, message):
    (tmp_path / "task.py").write_text(code)
    with pytest.raises(ConfigError, match=message):
        await play_groups(tmp_path, task("task.py:reward"), 1, 2)


@pytest.mark.parametrize("processes", [None, 0])
async def test_half_a_surrogate_pair_in_a_tool_call_is_shown_to_the_model_as_its_mistake(tmp_path, processes):
    chat = chat_for(tokenizer_for("qwen2_5"))
    calls = [{"a": 1, "\ud835": 2}, {"a": "\ud835", "b": 2}, {"a": 20, "b": 22}]
    replies = [
        f"<tool_call>{json.dumps({'name': 'add', 'arguments': arguments})}</tool_call>" for arguments in calls
    ]
    engine = Dictated(chat, [f"{reply}<|im_end|>" for reply in (*replies, "Done")])
    played = await play_one(tmp_path, chat, engine, f"{UNRULY}:TOOLS", env={"processes": processes})
    text = chat.decode(played.sequences[0].tokens.tolist())
    assert text.count("is malformed") == 2 and "\n42\n" in text
    assert played.reward == (processes is None)  # in a process, the reward function has a main thread


async def test_a_reply_that_breaks_our_own_code_costs_only_its_prompt(redis, tmp_path):
    class Odd(FakeEngine):
        async def generate(self, request):
            reply = await super().generate(request)
            return (
                reply
                if request.tokens[1] != 2 + 3
                else type(reply)(tokens=[-1], logprobs=[0.0], versions=reply.versions)
            )

    async with open_rig(redis.url, tmp_path, rules(3, 2)) as rig:
        await rig.add_worker(Odd())
        await rig.train()
    (skip,) = rig.skipped
    assert (
        skip.prompt_id == "3" and "The worker could not play this prompt" in skip.error and not rig.failures
    )


async def test_a_reward_function_sees_what_its_episodes_tools_left(tmp_path):
    chat = chat_for(tokenizer_for("qwen2_5"))
    call = json.dumps({"name": "remember", "arguments": {"a": 20, "b": 22}})
    engine = Dictated(chat, [f"<tool_call>{call}</tool_call><|im_end|>", "Done<|im_end|>"])
    assert (
        await play_one(tmp_path, chat, engine, f"{UNRULY}:REMEMBERING", env={"processes": None})
    ).reward == 42


async def test_a_coroutine_that_cancels_itself_is_an_error_and_no_hang(tmp_path):
    with pytest.raises(EpisodeError, match="cancelled the call"):
        await play_groups(tmp_path, task("cancels_itself"), 1, 2)


async def test_a_log_that_the_task_opened_at_import_loses_no_line(tmp_path):
    code = (
        f"log = open('{tmp_path}/log', 'a'); log.write('0\\n')\ndef reward(*_):\n    return log.write('1\\n')"
    )
    (tmp_path / "task.py").write_text(code)
    await play_groups(tmp_path, task("task.py:reward"), 2, 4)
    assert noted(tmp_path, "log") == [0] + [1] * 8


async def test_a_worker_that_is_stopped_closes_its_environments(redis, tmp_path):
    async with open_rig(redis.url, tmp_path, rules(1, 2), env=task("Closing", folder=tmp_path)) as rig:
        await rig.add_worker(FakeEngine())
        await eventually(lambda: len(noted(tmp_path, "steps")) == 4)
    assert len(noted(tmp_path, "closed")) == 4


WORKER = """
import anyio, sys
from buffer.client.producer import Producer
from rollout.service import Worker
from tests.support.rig import RUN, FakeEngine
async def main():
    producer = Producer(sys.argv[1], RUN, sys.argv[2])
    await Worker(producer, lambda *_: FakeEngine(lambda _: 0.05)).run(await producer.beat())
anyio.run(main)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
async def test_no_process_of_a_task_outlives_its_worker(redis, tmp_path, how):
    async with open_rig(redis.url, tmp_path, rules(1, 2), env=task("never_returns", folder=tmp_path)):
        worker = Process([sys.executable, "-c", WORKER, redis.url, "w"], tmp_path / "worker.log")
        try:
            await eventually(lambda: len(noted(tmp_path, "children")) == 8)
            family = [child.pid for child in psutil.Process(worker.popen.pid).children(recursive=True)]
            assert set(noted(tmp_path, "children") + noted(tmp_path, "pids")) <= set(family)
            worker.signal(how)
            wait_until(lambda: not alive(family), 15)
        finally:
            worker.kill()


@pytest.mark.slow
async def test_a_prompt_that_keeps_killing_its_worker_is_found_and_skipped(redis, tmp_path):
    env, workers = task("kills_the_worker", processes=0, folder=tmp_path), []

    async def keep_a_worker():
        while True:
            workers.append(
                Process([sys.executable, "-c", WORKER, redis.url, len(workers)], tmp_path / "worker.log")
            )
            await eventually(lambda: not workers[-1].running)

    try:
        async with open_rig(redis.url, tmp_path, rules(2, 8, retries=0, lease_s=0.5), 120, env=env) as rig:
            rig.tasks.start_soon(keep_a_worker)
            await rig.train()
    finally:
        workers[-1].kill()
    rig.assert_rules_held()
    (skip,) = rig.skipped
    assert skip.prompt_id == "3" and "3 times while playing only this prompt: it died or froze" in skip.error
    assert len(workers) <= 6 and not redis.client.keys(f"saltstream:{RUN}:ticket:3")
