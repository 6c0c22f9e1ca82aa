import json
import math
import sqlite3
import subprocess
import sys
import time
from decimal import Decimal

import anyio
import pytest
from msgspec.structs import replace

from buffer.errors import ConfigError
from buffer.messages import Lease, Prompt
from rollout import Step
from rollout.engines.base import Completion
from rollout.errors import BadSample, EpisodeError
from rollout.settings import EnvSettings
from rollout.tasks.builtin.gsm8k import final_number
from rollout.tasks.builtin.stock import Stock
from rollout.tasks.registry import Tasks
from tests.support.rig import worker_spec
from tests.support.scripted import local_maker
from tests.support.servers import ROOT
from trainer.model_files.tokenizer import load_tokenizer

ROW = {"prompt": "Hello?"}
CLOSED = []


class Scripted:
    """Gives a fixed reply on each turn, one version newer than on the last."""

    def __init__(self, reply, **changes):
        self.reply, self.changes, self.requests = list(reply), changes, []

    async def generate(self, request):
        self.requests.append(request)
        tokens = self.reply[: request.max_tokens]
        turn = sorted({len(r.tokens) for r in self.requests}).index(len(request.tokens))
        reply = Completion(
            tokens=tokens, logprobs=[-1.0] * len(tokens), versions=[(f"run:a:{3 + turn}", len(tokens))]
        )
        await anyio.lowlevel.checkpoint()
        return replace(reply, **self.changes)


class Talk:
    def __init__(self, row, fault=None):
        self.fault, self.turn = fault, 0
        self.database = sqlite3.connect(":memory:")  # usable only on the thread that opened it

    def step(self, action):
        self.turn += self.database.execute("select 1").fetchone()[0]
        if self.fault:
            return FAULTS[self.fault]()
        return Step([{"role": "user", "content": f"Turn {self.turn}."}], 0.25, self.turn == 3)

    def close(self):
        CLOSED.append(self.turn)


FAULTS = {
    "raises": lambda: 1 / 0,
    "exits": sys.exit,
    "blocks": lambda: time.sleep(5),
    "nan": lambda: Step(reward=math.nan),
    "none": lambda: Step(reward=None),
    "tuple": lambda: ([], 0.0, True),
    "observations": lambda: Step([{"text": "?"}]),
}


class OwnOpening:
    def __init__(self, row):
        pass

    async def reset(self):
        return [{"role": "user", "content": "Mine."}]

    async def step(self, action):
        return Step(reward=len(action), done=True)


def reward(completion, row, scale=1):
    return scale * len(completion + row["prompt"])


async def blocking_reward(completion, row):
    time.sleep(0.6)


@pytest.fixture(scope="module")
def described(model):
    return load_tokenizer(model)


@pytest.fixture
def play(described, tmp_path):
    _, _, chat = described

    async def play(name="Talk", engine=None, env=None, **options):
        spec = worker_spec(tmp_path, {"name": f"{__name__}:{name}"} | (env or {}), **options)
        engine = engine or Scripted([*chat.encode("Hi"), 2])
        maker = local_maker(spec, chat, engine)
        return await maker.make(Lease("id", Prompt(0, "0", 0, json.dumps(ROW)), "a", 3, 0), "w", "float32")

    return play


@pytest.mark.parametrize("ending", [[2], []], ids=["stopped", "cut off"])
async def test_turns_join_up_as_in_a_full_render_and_only_sampled_tokens_carry_loss(play, described, ending):
    _, tokenizer, chat = described
    reply = [*chat.encode("Hi"), *ending]
    trajectory = (await play(engine=Scripted(reply))).trajectories[0]
    texts = ["Hello?", "Hi", "Turn 1.", "Hi", "Turn 2."]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    (sequence,) = trajectory.sequences
    full = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert sequence.tokens.tolist() == full + reply
    assert sequence.tokens[sequence.sampled()].tolist() == reply * 3
    assert (trajectory.reward, trajectory.turns, trajectory.cut_turns) == (0.75, 3, 0 if ending else 3)


async def test_sampled_ids_are_kept_even_where_the_tokenizer_would_choose_others(play, described):
    chat = described[2]
    spelled = [token for letter in " stock" for token in chat.encode(letter)]
    assert spelled != list(chat.encode(" stock"))
    engine = Scripted([*spelled, 2])
    sequence = (await play(engine=engine)).sequences[0]
    assert sequence.tokens[sequence.sampled()].tolist() == [*spelled, 2] * 3
    assert all(list(r.tokens) == sequence.tokens[: len(r.tokens)].tolist() for r in engine.requests)


@pytest.mark.parametrize(("use_salt", "salt"), [(True, "rig:a:v3"), (False, None)])
async def test_one_salt_is_sent_on_every_turn_across_syncs(play, use_salt, salt):
    engine = Scripted([9, 2])
    group = await play(engine=engine, use_cache_salt=use_salt)
    assert [request.salt for request in engine.requests] == [salt] * 6
    assert (group.salt, group.start_version, group.end_version) == (salt, 3, 5)
    assert len({request.seed for request in engine.requests}) == 6


@pytest.mark.parametrize(
    "changes",
    [{"versions": [(version, 2)]} for version in ("default", "run:a:2", "run:b:3", "other:a:3")]
    + [{"logprobs": [-1.0, math.nan]}, {"logprobs": [-1.0]}, {"versions": []}],
    ids=str,
)
async def test_a_reply_that_cannot_be_trusted_voids_its_group(play, changes):
    with pytest.raises(BadSample):
        await play(engine=Scripted([9, 2], **changes))


async def test_an_overflowing_observation_ends_the_episode_and_keeps_its_turns(play):
    whole = (await play()).sequences[0]
    trajectory = (await play(context=whole.spans[2].start)).trajectories[0]
    assert (trajectory.finish, trajectory.turns, trajectory.reward) == ("length", 2, 0.5)
    assert trajectory.sequences[0].tokens.tolist() == whole.tokens[: whole.spans[1].end].tolist()
    assert (await play(max_turns=2)).trajectories[0].finish == "max_turns"


async def test_reward_functions_and_own_openings(play, described):
    assert (await play("reward", env={"args": {"scale": 2}})).trajectories[0].reward == 16
    group = await play("OwnOpening")
    assert "Mine." in described[2].decode(group.sequences[0].tokens.tolist())
    assert group.trajectories[0].reward == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"(?s)ZeroDivisionError.*test_groups.py.*1 / 0"),
        ("exits", "SystemExit"),
        ("blocks", r"(?s)step\(\) took longer than env.timeout_s.*time.sleep\(5\)"),
        ("nan", "finite number, not nan"),
        ("none", "finite number, not None"),
        ("tuple", "must return a rollout.Step"),
        ("observations", "Step.observations must be"),
    ],
)
async def test_a_failure_is_an_error_and_the_environment_is_still_closed(play, fault, message):
    CLOSED.clear()
    with pytest.raises(EpisodeError, match=message):
        await play(env={"args": {"fault": fault}, "timeout_s": 0.5})
    assert 1 in CLOSED


async def test_a_coroutine_that_blocks_still_times_out(play):
    with pytest.raises(EpisodeError, match=r"(?s)took longer.*time.sleep\(0.6\)"):
        await play("blocking_reward", env={"timeout_s": 0.2})


def test_a_task_loads_from_a_file_with_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_task.py").write_text("ROWS = [{'prompt': 'x'}]")
    (tmp_path / "my task.py").write_text(
        "import neighbour_of_task as n\nclass T:\n  def __init__(self, row): ...\n  step = None\n"
        "  prompts = staticmethod(lambda: n.ROWS)"
    )
    assert Tasks(EnvSettings(name="my task.py:T"), str(tmp_path)).only.own_rows() == [{"prompt": "x"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "stok"}, "Did you mean stock"),
        ({"name": "nowhere.py:f"}, "nowhere.py, which is not in"),
        ({"name": "no_such_module:f"}, "No module named"),
        ({"name": f"{__name__}:rewards"}, "Did you mean reward"),
        ({"name": f"{__name__}:ROW"}, "class with a step method"),
        ({"name": "stock", "args": {"turn": 2}}, "unexpected keyword argument 'turn'"),
    ],
)
def test_a_task_that_cannot_run_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Tasks(EnvSettings(**settings), ".")


async def test_stock_asks_a_new_question_each_turn_and_scores_the_first_integer():
    row = Stock.prompts(turns=3)[0]
    stock, listing = Stock(row), row["prompt"][1]["content"]
    answers = [row["answer"], *(followup["answer"] for followup in row["followups"])]
    steps = [await stock.step(text) for text in (f"It is {answers[0]}.", f"1 or {answers[1]}", answers[2])]
    assert [(step.reward, step.done) for step in steps] == [(1 / 3, False), (0, False), (1 / 3, True)]
    _, _, thing, _, person, _ = steps[0].observations[0]["content"].split()
    assert f"{person} has {answers[1]} {thing}." in listing


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 3\n#### 1,250 eggs in 2 days", "1250"),
        ("So $18.00.", "18"),
        ("\\boxed{-7} of 9", "-7"),
        ("9-4", "4"),
    ],
)
def test_gsm8k_finds_the_final_number(text, number):
    assert final_number(text) == Decimal(number)


def test_a_worker_that_drives_vllm_loads_no_torch():
    check = "import sys, rollout.worker, rollout.tasks.builtin.stock; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


async def test_env_seconds_counts_the_tasks_time_and_not_the_engines(play):
    class Slow(Scripted):
        async def generate(self, request):
            await anyio.sleep(2)
            return await super().generate(request)

    group = await play("slow_reward", engine=Slow([9, 2]))
    assert all(0.3 <= trajectory.env_seconds <= group.seconds - 2 for trajectory in group.trajectories)


def slow_reward(completion, row):
    time.sleep(0.3)
    return 1.0
