"""Real runs with a judge, turn credit, a teacher and truncated sampling."""

from pathlib import Path
from statistics import fmean

import pytest

from buffer.errors import ConfigError
from tests.support.runs import ASYNC, Recorded, lines, load_into, on_vllm, run_here, tiny_settings
from trainer.audit import audit


def prefers_letters(completions, **_):
    """Each completion's share of the group that it beats. Alone, every one would get 0."""
    counts = [sum(map(str.isalpha, text)) for text in completions]
    return [fmean(other < count for other in counts) for count in counts]


def letter_count(completion, row):
    return sum(map(str.isalpha, completion))


JUDGED = [prefers_letters, letter_count]


def curve(settings, name):
    return [line[name] for line in lines(settings, "metrics")]


def one_prompt(folder):
    (folder / "rows.jsonl").write_text('{"prompt": "Hello"}')
    return {"data.train": str(folder / "rows.jsonl"), "generator.n_samples_per_prompt": 16}


async def test_a_ranking_judge_alone_teaches_the_model(model, tmp_path, redis):
    changes = {"env.name": f"{__name__}:JUDGED", "env.reward_weights": [1, 0], "trainer.steps": 10}
    settings = tiny_settings(model, tmp_path, one_prompt(tmp_path) | changes)
    await run_here(settings, redis)
    letters = curve(settings, "reward/letter_count")
    assert letters[-1] > 1.5 * letters[0]


async def test_top_p_leaves_fresh_samples_a_ratio_of_1(model, tmp_path, redis, server):
    changes = {
        "generator.top_p": 0.9,
        "generator.temperature": 0.7,
        "trainer.credit": "turn",
        "trainer.loss": "token_mask",
        "trainer.kl_coef": 0.01,
        "run.audit": True,
        f"{ASYNC}.max_staleness_steps": 2,
        f"{ASYNC}.pace": False,
    }
    settings = tiny_settings(model, tmp_path, changes)
    await run_here(settings, redis, on_vllm(server) if server else Recorded)
    result, first, *later = audit(Path(settings["run.dir"])), *lines(settings, "metrics")
    assert result["ok"] and result["fresh"]["tokens"] and result["fresh"]["max_gap"] < 1e-4
    assert first["logprob_gap_fresh"] < 1e-5 and first["clip_fraction"] == 0 < first["grad_norm"]
    assert 0 < max(line["clip_fraction"] for line in later) < 1
    with pytest.raises(ConfigError, match="generator.top_p"):
        await run_here(settings | {"generator.top_p": 0.8, "trainer.steps": 5}, redis)


async def test_a_teacher_alone_draws_the_student_to_itself(versions, tmp_path, redis, server):
    if server:
        await load_into(server, versions[0])
    teacher = {"teacher.url": server.url} if server else {"teacher.name": versions[0]}
    changes = {"env.name": "none", "trainer.steps": 8, "trainer.lr": 2e-4, "generator.max_new_tokens": 3}
    changes |= one_prompt(tmp_path) | teacher | {"generator.n_samples_per_prompt": 64}
    settings = tiny_settings(versions[1], tmp_path, changes)
    await run_here(settings, redis)
    distances = curve(settings, "teacher_kl")
    assert fmean(distances[-3:]) < 0.7 * fmean(distances[:3])
