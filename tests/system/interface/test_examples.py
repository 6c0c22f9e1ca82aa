"""Each example as it stands, with a tiny model in place of the real one."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from buffer.messages import unpack_groups
from tests.support import tiny
from tests.support.runs import Recorded, assert_accounted, lines, on_vllm, run_here
from tests.support.servers import ROOT
from tests.support.templates import tokenizer_for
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


async def test_tools(example, tool_model):
    trajectories = await example(
        "calculator", rows=4, **{"model.name": tool_model, "generator.max_new_tokens": 8}
    )
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(tool_model)
    texts = [tokenizer.decode(trajectory.sequences[0].tokens.tolist()) for trajectory in trajectories]
    assert any(f"<tool_response>\n{n * 1001}\n" in text for text in texts for n in range(1, 40))
    assert "done" in {trajectory.finish for trajectory in trajectories}


async def test_skyrl_on_parquet(example, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/skyrl_rows.py", tmp_path / "eggs.parquet"], check=True)
    assert {
        t.turns for t in await example("skyrl", rows=9, **{"data.train": str(tmp_path / "eggs.parquet")})
    } == {2}


async def test_an_agent_that_edits_its_history(example, server):
    for trajectory in await example("agent", rows=4, engine=on_vllm(server) if server else Recorded):
        assert (trajectory.turns, len(trajectory.sequences)) == (3, 2)
