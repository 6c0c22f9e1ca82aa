"""Each example as it stands, with a tiny model in place of the real one."""

import json
import runpy
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from buffer.messages import unpack_groups
from tests.support import tiny
from tests.support.runs import ASYNC, Recorded, as_arguments, assert_accounted, lines, on_vllm, run_here
from tests.support.scripted import Dictated, calling, play_one, results
from tests.support.servers import ROOT, running
from tests.support.services import VERIFIERS, openenv_server
from tests.support.templates import chat_for, tokenizer_for
from trainer.audit import audit
from trainer.config.parse import _flatten


def alternating(rewards):
    """A random model earns no reward, and the audit needs weights that change."""
    return np.resize([1.0, -1.0], len(rewards))


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    """Qwen's template, and single tokens that spell whole tool calls, so that random replies make some."""
    folder, tokenizer = tmp_path_factory.mktemp("tool-model"), tokenizer_for("qwen2_5")
    tokenizer.add_tokens(
        [
            f'<tool_call>{{"name": "multiply", "arguments": {{"a": {n}, "b": 1001}}}}</tool_call>'
            for n in range(40)
        ]
    )
    tiny.save_model(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def example(model, tmp_path, redis, monkeypatch):
    async def example(name, rows, engine=Recorded, **changes):
        monkeypatch.chdir(ROOT)
        settings = dict(_flatten(tomllib.loads((ROOT / "examples" / f"{name}.toml").read_text())))
        settings |= {
            "run.dir": str(tmp_path / "run"),
            "run.audit": True,
            "env.processes": None,
            "model.name": model,
            "trainer.lr": 3e-3,
        }
        settings |= {
            "trainer.advantage": f"{__name__}:alternating",
            "generator.n_samples_per_prompt": 4,
            **changes,
        }
        await run_here(settings, redis, engine)
        assert_accounted(settings, rows)
        assert {line["outcome"] for line in lines(settings, "ledger")} == {"trained"}
        assert all(line["grad_norm"] > 0 for line in lines(settings, "metrics"))
        result = audit(tmp_path / "run")
        assert result["ok"] and result["fresh"]["tokens"] and result["fresh"]["max_gap"] < 1e-4
        groups = [
            g for path in Path(tmp_path, "run", "audit").iterdir() for g in unpack_groups(path.read_bytes())
        ]
        return [trajectory for group in groups for trajectory in group.trajectories]

    return example


async def test_a_reward_function_on_a_csv(example):
    assert {trajectory.turns for trajectory in await example("codes", rows=6)} == {1}


async def test_a_multi_turn_class(example):
    assert max(trajectory.turns for trajectory in await example("guess", rows=9)) == 3


def multiplied(tool_model, trajectories):
    """Whether the tool ran, and the model was shown its result."""
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(tool_model)
    texts = [tokenizer.decode(trajectory.sequences[0].tokens.tolist()) for trajectory in trajectories]
    return any(f"<tool_response>\n{n * 1001}\n" in text for text in texts for n in range(1, 40))


async def test_tools(example, tool_model):
    trajectories = await example(
        "calculator", rows=4, **{"model.name": tool_model, "generator.max_new_tokens": 8}
    )
    assert multiplied(tool_model, trajectories)
    assert "done" in {trajectory.finish for trajectory in trajectories}


async def test_skyrl_on_parquet(example, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/skyrl_rows.py", tmp_path / "eggs.parquet"], check=True)
    assert {
        t.turns for t in await example("skyrl", rows=9, **{"data.train": str(tmp_path / "eggs.parquet")})
    } == {2}


async def test_an_agent_that_edits_its_history(example, server):
    for trajectory in await example("agent", rows=4, engine=on_vllm(server) if server else Recorded):
        assert (trajectory.turns, len(trajectory.sequences)) == (3, 2)


@pytest.mark.parametrize("name", ["agents_sdk", "anthropic_client"])
async def test_an_agent_on_an_sdk_calls_its_tool_and_trains(example, tool_model, name):
    trajectories = await example(name, rows=4, **{"model.name": tool_model, "generator.max_new_tokens": 8})
    assert {len(trajectory.sequences) for trajectory in trajectories} == {1}
    assert multiplied(tool_model, trajectories)
    assert "done" in {trajectory.finish for trajectory in trajectories}


def model_that_calls(folder, *calls):
    """As `tool_model`, on the examples' own template."""
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.add_tokens([f"{calls[n % len(calls)]}{' ' * n}" for n in range(40)])
    tiny.save_model(folder)
    tokenizer.save_pretrained(folder)
    return {"model.name": str(folder), "generator.max_new_tokens": 8, "trainer.steps": 2}


@pytest.mark.slow
async def test_a_class_in_tools_brings_its_rows(example, tmp_path):
    changes = model_that_calls(tmp_path / "m", calling("count", thing="keys")) | {"data.eval_fraction": 0}
    assert any(
        text.isdigit() for one in await example("lookup", rows=180, **changes) for text in results(one)
    )


@pytest.mark.slow
async def test_a_class_written_for_trl(example, tmp_path):
    trajectories = await example("dial", rows=9, **model_that_calls(tmp_path / "m", calling("turn", steps=2)))
    assert any(results(one)[:1] == ["2"] for one in trajectories)
    assert all(one.scored and one.rewards.keys() == {"Dial"} for one in trajectories)


@pytest.mark.slow
async def test_an_mcp_server_over_stdio(example, tmp_path):
    changes = model_that_calls(tmp_path / "m", calling("multiply", a=6, b=7)) | {"trainer.batch_size": 1}
    assert any("42" in results(one) for one in await example("mcp", rows=4, **changes))
    assert not running("examples/mcp_server.py")


@pytest.mark.slow
async def test_an_agent_that_summarises_is_trained_in_every_context(example):
    trajectories = await example("summarise", rows=3, **{"generator.max_new_tokens": 4, "trainer.steps": 2})
    assert all(one.finish == "done" and len(one.sequences) >= 3 for one in trajectories)


@pytest.mark.services
@pytest.mark.xdist_group("sandbox")
async def test_a_coding_agents_failing_test_can_be_read(example, tmp_path, start):
    wrong = calling("write", path="solution.py", text="double = last = evens = lambda n: 4")
    await example("coding", rows=3, **model_that_calls(tmp_path / "m", wrong))
    printed = start("trainer.episodes", tmp_path / "run", "--worst", 99).wait()
    assert "FAILED double(-3): expected -6, got 4" in printed and "NameError" in printed
    assert 'row | [tests] [{"call": "double(2)", "prints": "4"}' in printed


@pytest.mark.services
async def test_self_play(example, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".venv-services/python")
    changes = model_that_calls(tmp_path / "m", *(f"[{cell}]" for cell in range(9)))
    trajectories = await example("tictactoe", rows=1, **changes)
    assert any(one.role_rewards.keys() == {"first", "second"} for one in trajectories)
    for line in lines({"run.dir": tmp_path / "run"}, "metrics"):
        assert line["reward/first"] == -line["reward/second"]


@pytest.mark.services
async def test_an_openenv_server(example, tmp_path):
    with openenv_server(ROOT / "examples/openenv_server.py", tmp_path) as (url, _):
        changes = model_that_calls(tmp_path / "m", *(f" {n}" for n in range(1, 10)))
        changes |= {"env.name": f"openenv:{url}", "generator.max_new_tokens": 1}
        trajectories = await example("openenv", rows=1000, **changes)
    assert {"Higher.", "Lower."} & {message["content"] for one in trajectories for message in one.messages}


@pytest.mark.services
def test_a_verifiers_task_set(model, tmp_path, start):
    settings = {"model.name": model, "run.dir": str(tmp_path / "run"), "generator.n_samples_per_prompt": 2}
    path = f"{VERIFIERS}:{ROOT}/examples:{ROOT}"
    arguments = [ROOT / "examples/verifiers.toml", *as_arguments(settings)]
    start("trainer.main", *arguments, cold=True, PYTHONPATH=path, HOME=str(tmp_path)).wait()
    assert_accounted(
        settings | {"trainer.steps": 3, "trainer.batch_size": 2, f"{ASYNC}.max_staleness_steps": 1}, 10
    )
    assert all(line["metric/right"] == line["reward_mean"] for line in lines(settings, "metrics"))


SEND_SAMPLING_SETTINGS = """
import openai
async def agent(row, base_url):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        messages = [{"role": "user", "content": "?"}]
        await client.chat.completions.create(
            model="policy", messages=messages, top_p=0.5, logit_bias={"1": 5}, logprobs=True
        )
    return 0
"""


async def test_the_trainer_names_once_each_field_that_an_agent_sent_in_vain(example, tmp_path, caplog):
    (tmp_path / "sampling.py").write_text(SEND_SAMPLING_SETTINGS)
    await example("agent", rows=4, **{"env.name": f"{tmp_path}/sampling.py:agent", "trainer.steps": 1})
    printed = [record.message for record in caplog.records if record.name.startswith("trainer.")]
    for name in ("top_p", "logit_bias", "logprobs"):
        assert sum(f"An agent sent {name}," in line for line in printed) == 1


@pytest.mark.services
async def test_reasoning_gym(example, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".venv-services/python")
    import reasoning_gym

    await example("reasoning", rows=64, **{"generator.max_new_tokens": 4})
    chat = chat_for(tokenizer_for("qwen2_5"))
    env, entry = {"args": {"name": "chain_sum"}}, reasoning_gym.create_dataset("chain_sum", seed=0)[5]
    for answer, reward in ((entry["answer"], 1), ("no idea", 0)):
        engine, row = Dictated(chat, [f"So <answer>{answer}</answer><|im_end|>"]), {"prompt": "?", "index": 5}
        played = await play_one(tmp_path, chat, engine, "examples/reasoning.py:Puzzle", row, env)
        assert played.reward == reward


@pytest.mark.services
def test_the_reasoning_example_refuses_exactly_the_puzzles_that_would_run_an_answer(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".venv-services/python")
    from reasoning_gym.factory import DATASETS, create_dataset

    example, run_it = runpy.run_path(str(ROOT / "examples/reasoning.py")), set()
    plain_eval = eval

    def noted_eval(source, *namespaces):
        if "987654321" in str(source):
            run_it.add(name)
        return plain_eval(source, *namespaces) if namespaces else plain_eval(source, {})

    for name in DATASETS.keys() - {"composite"}:  # which needs arguments that the example does not pass
        puzzles = create_dataset(name, size=1, seed=0)
        entry = puzzles[0]
        with monkeypatch.context() as patch:
            patch.setattr("builtins.eval", noted_eval)
            for answer in ("987654321", "[987654321]"):
                with suppress(Exception):
                    puzzles.score_answer(answer, entry)
    assert run_it == example["RUNS_THE_ANSWER"]
    with pytest.raises(ValueError, match="runs the model's answer"):
        example["Puzzle"].prompts("countdown")


GRADE_THE_REFERENCE = """
import runpy
reward = runpy.run_path("examples/maths.py")["reward"]
def reference(completion, row):
    return reward(row["answer"], row) - reward("#### 7", row)
"""


async def test_math_verify_scores_a_right_answer_1_and_a_wrong_one_0_through_a_run(example, tmp_path):
    answers = ["2 * 9 = <<2*9=18>>18\n#### 18", "Half of 2,500 is 1,250.\n#### 1,250", "#### -3"]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"question": "?", "answer": a}) + "\n" for a in answers)
    )
    (tmp_path / "grade.py").write_text(GRADE_THE_REFERENCE)
    changes = {"data.train": str(tmp_path / "rows.jsonl"), "env.name": f"{tmp_path}/grade.py:reference"}
    trajectories = await example("maths", rows=3, **changes, **{"generator.max_new_tokens": 4})
    assert {trajectory.reward for trajectory in trajectories} == {1}
