"""What crosses between the worker and a real task's process, and what stays on each side."""

import asyncio
from contextlib import asynccontextmanager

import anyio
import pytest
from msgspec.structs import replace

from buffer.errors import first_error
from buffer.messages import Lease
from rollout.chat.template import Chat
from rollout.errors import BadSample, EngineUnavailable, EpisodeError, Interrupted
from rollout.groups import GroupMaker
from rollout.tasks.players import open_player
from tests.rollout.tasks.test_processes import noted, task
from tests.support.rig import FakeEngine, eventually, prompt_at, ticket_of, word_chat, worker_spec


@asynccontextmanager
async def playing(folder, env, engine=None, samples=2):
    """Gives a function that plays the group of a ticket."""
    spec, engine = worker_spec(folder, env, n_samples_per_prompt=samples), engine or FakeEngine()
    engine.version = "run:a:0"
    try:
        with anyio.fail_after(120):
            async with open_player(spec, word_chat(), print) as player:
                maker = GroupMaker("run", spec, player, engine)
                yield lambda n: maker.make(Lease(str(n), prompt_at(n), "a", 0, 0), "w", "float32")
    except ExceptionGroup as errors:
        raise first_error(errors) from None


async def test_the_worker_salts_and_checks_each_reply_and_renders_none(tmp_path, monkeypatch):
    class Faulty(FakeEngine):
        fault = None

        async def generate(self, request):
            if self.fault:
                raise self.fault
            return await super().generate(request)

    monkeypatch.delattr(Chat, "opening")
    monkeypatch.delattr(Chat, "continuation")
    engine = Faulty()
    async with playing(tmp_path, task("Stateful", folder=tmp_path, fault="exit"), engine) as play:
        group = await play(5)
        assert [one.turns for one in group.trajectories] == [3, 3]
        assert [request.salt for request in engine.requests] == ["rig:a:v0"] * 6
        assert list(engine.requests[-1].tokens) == group.sequences[0].tokens[:-1].tolist()

        engine.version = "run:another-lineage:0"
        with pytest.raises(BadSample, match="another-lineage"):
            await play(6)
        engine.fault = EngineUnavailable("It is down")
        with pytest.raises(EngineUnavailable, match="It is down"):
            await play(7)
    assert len(set(noted(tmp_path, "pids"))) == 1


async def test_cancelling_a_group_aborts_its_requests(tmp_path):
    engine = FakeEngine(lambda _: 600)
    async with playing(tmp_path, task("crashes_on_7"), engine) as play:
        async with anyio.create_task_group() as groups:
            groups.start_soon(play, 5)
            await eventually(lambda: engine.open == 2)
            groups.cancel_scope.cancel()
        await eventually(lambda: engine.aborted == 2)


async def test_a_reward_function_that_crashes_costs_only_its_episode(tmp_path):
    class SaysSevenOnce(FakeEngine):
        async def generate(self, request):
            word = word_chat().encode("8" if self.requests else "7")
            return replace(await super().generate(request), tokens=list(word))

    async with playing(tmp_path, task("crashes_on_7"), SaysSevenOnce(), samples=4) as play:
        group = await play(5)
    assert [one.reward for one in group.trajectories] == [1, 1, 1]
    assert ["killed by SIGSEGV" in one.error for one in group.unscored] == [True]


async def test_an_evaluation_that_crashes_its_process_fails_every_episode_and_is_not_drawn_again(tmp_path):
    engine = FakeEngine()
    async with playing(tmp_path, task("Exits"), engine) as play:
        group = await play(-1)
    assert not group.trajectories and len(engine.requests) <= 2
    assert ["exited with code 3" in one.error for one in group.unscored] == [True, True]


async def test_a_prompt_whose_rewards_all_spin_holds_up_no_other(tmp_path):
    engine = FakeEngine()
    env = task("spins_on_prompt_3", 600)
    async with playing(tmp_path, env, engine, samples=16) as play, anyio.create_task_group() as groups:
        groups.start_soon(play, 3)
        await eventually(lambda: engine.done == 16)
        assert len((await play(4)).trajectories) == 16
        groups.cancel_scope.cancel()


async def test_an_outage_is_waited_out_by_a_group_that_holds_the_only_process(tmp_path):
    engine, env = FakeEngine(), task("down_once", processes=1, folder=tmp_path) | {"retries": 0}
    async with playing(tmp_path, env, engine) as play:
        assert [len((await play(ticket)).trajectories) for ticket in (4, 5)] == [2, 2]
    assert len(engine.requests) == 4 and len(noted(tmp_path, "calls")) > 7


async def test_an_environment_is_constructed_once_and_on_a_thread(tmp_path):
    async with playing(tmp_path, task("NeedsALoop", processes=0)) as play:
        with pytest.raises(EpisodeError, match="no running event loop"):
            await play(5)


class Gated(FakeEngine):
    """It holds the replies for prompt 4 until `gate` is set."""

    def __init__(self):
        super().__init__()
        self.gate = anyio.Event()

    async def generate(self, request):
        if ticket_of(request) == 4:
            await self.gate.wait()
        return await super().generate(request)


async def test_a_call_that_times_out_frees_its_lock_for_the_others_in_its_process(tmp_path):
    engine, env = Gated(), task("hangs_with_a_lock", 3, processes=1) | {"retries": 0}
    async with playing(tmp_path, env, engine) as play:
        innocent = asyncio.create_task(play(4))
        with pytest.raises(EpisodeError):
            await play(3)
        engine.gate.set()
        assert len((await innocent).trajectories) == 2


async def test_a_crash_is_not_blamed_on_the_last_group_if_another_left_a_call_running(tmp_path):
    env = task("crashes_after_its_timeout", 2, processes=1, folder=tmp_path) | {"retries": 0}
    async with playing(tmp_path, env, Gated()) as play:
        innocent = asyncio.create_task(play(4))
        with pytest.raises(EpisodeError, match="took longer"):
            await play(3)
        (tmp_path / "go").touch()
        with pytest.raises(Interrupted, match="SIGSEGV"):
            await innocent


async def test_a_checker_with_a_cache_never_stores_a_0_for_want_of_an_alarm(tmp_path):
    async with playing(tmp_path, task("caches_its_verdict", processes=1)) as play:
        assert [one.reward for one in (await play(5)).trajectories] == [1, 1]


async def test_a_process_goes_on_serving_while_a_reward_has_its_main_thread(tmp_path):
    engine = FakeEngine()
    async with playing(tmp_path, task("keeps_the_main_thread", processes=1, folder=tmp_path), engine) as play:
        groups = [asyncio.create_task(play(3))]
        await eventually(lambda: noted(tmp_path, "scoring"))
        for ticket in (4, 5):  # the replies of the first wait for the main thread, to be parsed
            groups.append(asyncio.create_task(play(ticket)))
            await eventually(lambda: engine.done == 2 * len(groups))
        (tmp_path / "go").touch()
        assert [len(group.trajectories) for group in await asyncio.gather(*groups)] == [2, 2, 2]


async def test_a_coroutine_that_exits_does_not_end_the_loop_of_the_others(tmp_path):
    async with playing(tmp_path, task("exits_in_a_subtask", processes=0) | {"retries": 0}) as play:
        with pytest.raises(EpisodeError, match="SystemExit"):
            await play(3)
        assert len((await play(4)).trajectories) == 2


CONNECTS_AT_IMPORT = """
import asyncio, os, pathlib, socket
connection, imports = socket.socketpair(), pathlib.Path(__file__).with_name("imports")
with imports.open("a") as file:
    file.write("1 ")
assert len(imports.read_text().split()) != 2, "the judge is down"
async def reward(completion, row):
    await asyncio.sleep(600 * (row["n"] == 3))
    return os._exit(3) if row["n"] == 5 else 1.0
"""


async def test_a_task_that_cannot_be_forked_is_imported_again_only_if_need_be_and_that_may_fail_at_first(
    tmp_path,
):
    (tmp_path / "task.py").write_text(CONNECTS_AT_IMPORT)
    async with playing(tmp_path, task("task.py:reward", 2) | {"retries": 0}) as play:
        for guilty, error, imports in ((3, "took longer", 1), (5, "code 3", 3)):
            with pytest.raises(EpisodeError, match=error):
                await play(guilty)
            assert len((await play(4)).trajectories) == 2 and len(noted(tmp_path, "imports")) == imports
