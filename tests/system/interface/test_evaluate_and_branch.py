"""Evaluating a model and branching a run, through settings and commands. The tests share one parent run."""

import asyncio
import json
import shutil
import signal
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from buffer.client.evaluation import Score
from buffer.errors import ConfigError
from tests.support import tiny
from tests.support.data import one_row
from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, run_here, tiny_settings
from tests.support.servers import RedisServer, alive, wait_until
from tests.trainer.report import folders
from trainer import evaluate, evaluation
from trainer.audit import audit
from trainer.config.parse import build
from trainer.launch.dry_run import dry_run
from trainer.launch.run import check
from trainer.report.page import render
from trainer.run_folder.episode_files import read_episodes
from trainer.run_folder.state import read_folder
from trainer.settings import TrainerSettings

ROWS, HELD_OUT, NEW_TOKENS = 20, 6, 6
TASK = """
def letters(completion, row):
    return sum(character.isalpha() for character in completion) / (len(completion) + 1)

def even(completion, row):
    return float(len(completion) % 2 == 0)

REWARDS = [letters, even]
"""


@pytest.fixture(scope="module")
def parent(model, tmp_path_factory):
    """The settings of a finished run of 6 steps, with a checkpoint after every second one."""
    folder = tmp_path_factory.mktemp("parent")
    (folder / "task.py").write_text(TASK)
    for name, numbers in (("train", range(ROWS)), ("eval", range(100, 100 + HELD_OUT))):
        (folder / f"{name}.csv").write_text("prompt\n" + "".join(f"Question {n}?\n" for n in numbers))
    changes = {
        "run.name": "parent",
        "env.name": f"{folder}/task.py:REWARDS",
        "env.reward_weights": [1.0, 0.25],
        "env.processes": 0,
        "data.train": f"{folder}/train.csv",
        "data.eval": f"{folder}/eval.csv",
        "eval.temperature": 0.0,
        "eval.pass_on": "even",
        "trainer.steps": 6,
        "trainer.lr_schedule": "linear",
        "trainer.eval_every": 4,
        "trainer.checkpoint_every": 2,
        "trainer.keep_checkpoints": 3,
    }
    settings, redis = tiny_settings(model, folder, changes), RedisServer(folder)
    try:
        asyncio.run(run_here(settings, redis))
    finally:
        redis.stop()
    return settings


def checkpoint(settings, step):
    return str(Path(settings["run.dir"], "checkpoints", f"step-{step:06d}"))


def branch_of(parent, folder, changes=None):
    named = {"run.name": folder.name, "run.dir": str(folder), "run.from": checkpoint(parent, 4)}
    return parent | named | (changes or {})


def weights(folder):
    return torch.cat([w.flatten() for _, w in sorted(load_file(Path(folder, "model.safetensors")).items())])


def files_of(settings):
    return {path: path.stat().st_mtime_ns for path in Path(settings["run.dir"]).rglob("*")}


def figures(result):
    return {key: value for key, value in result.items() if f"stderr/{key.removeprefix('stderr/')}" in result}


def assert_greedy(episodes, model):
    """Against the most likely tokens of the plain model, as transformers computes it."""
    tokenizer, plain = tiny.tokenizer(), tiny.plain_model(model)
    assert len(episodes) == HELD_OUT
    for episode in episodes:
        *asked, reply = episode.messages
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        new = []
        while len(new) < NEW_TOKENS and tokenizer.eos_token_id not in new:
            new.append(int(plain(torch.tensor([prompt + new])).logits[0, -1].argmax()))
        assert reply["content"] == tokenizer.decode(new, skip_special_tokens=True)


def assert_figures(result, samples):
    """Every figure, computed again from the episodes that were kept."""
    by_prompt = defaultdict(list)
    for episode in read_episodes(Path(result["dir"]), result["step"], evaluation=True):
        by_prompt[episode.prompt_id].append(episode.rewards)
    assert [len(group) for group in by_prompt.values()] == [samples] * HELD_OUT
    for key, of_group in {
        "reward/letters": lambda group: statistics.fmean(one["letters"] for one in group),
        "reward_mean": lambda group: statistics.fmean(one["letters"] + 0.25 * one["even"] for one in group),
        "pass@1": lambda group: statistics.fmean(one["even"] for one in group),
        f"pass@{samples}": lambda group: max(one["even"] for one in group),
    }.items():
        values = [of_group(group) for group in by_prompt.values()]
        assert result[key] == pytest.approx(statistics.fmean(values))
        assert result[f"stderr/{key}"] == pytest.approx(statistics.stdev(values) / HELD_OUT**0.5)


@pytest.fixture
def evaluate_here(monkeypatch, capsys):
    """The command inside this process, which saves its start-up. Returns what it printed."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["evaluate", *map(str, arguments)])
        capsys.readouterr()
        evaluate.main()
        return capsys.readouterr().out

    return command


def test_training_evaluates_greedily_and_by_named_reward(parent, model):
    results = lines(parent, "eval")
    assert [(r["step"], r["samples_per_prompt"]) for r in results] == [(0, 1), (4, 1), (6, 1)]
    for result, folder in zip(results, (model, f"{checkpoint(parent, 4)}/model"), strict=False):
        assert_greedy(read_episodes(Path(parent["run.dir"]), result["step"], evaluation=True), folder)
        assert_figures(result | {"dir": parent["run.dir"]}, 1)
    assert all(line["entropy"] > 1 for line in lines(parent, "metrics"))  # training still samples


def test_a_checkpoint_scores_what_it_did_in_training_and_its_run_is_left_alone(parent, evaluate_here):
    before, config = files_of(parent), Path(parent["run.dir"], "config.toml")
    result = json.loads(evaluate_here(config, f"model.name={checkpoint(parent, 4)}", "--json"))
    base, middle, _ = lines(parent, "eval")
    assert result["step"] == 4 and figures(result) == pytest.approx(figures(middle))
    assert figures(result) != pytest.approx(figures(base))
    assert files_of(parent) == before
    assert not list(Path(result["dir"]).rglob("*.safetensors"))
    for read in (read_folder, render):
        with pytest.raises(ConfigError, match=r"holds .*evaluation, and no .* figures are in eval.jsonl"):
            read(Path(result["dir"]))


def test_the_base_model_is_evaluated_by_pass_at_k(parent, evaluate_here):
    printed = evaluate_here(*as_arguments(parent), "eval.temperature=1", "generator.eval_samples=8")
    (result,) = lines({"run.dir": printed.split()[-1]}, "eval")
    assert_figures(result, 8)
    assert result["pass@1"] < result["pass@2"] < result["pass@4"] <= result["pass@8"]
    rows = [line.split() for line in printed.splitlines()]
    for key in ("reward_mean", "reward/letters", "reward/even", "pass@8"):
        assert [key, f"{result[key]:.4f}", f"{result[f'stderr/{key}']:.4f}"] in rows


def test_sources_with_tasks_of_their_own_are_evaluated_each_by_its_own(parent, evaluate_here):
    task, rows = parent["env.name"].removesuffix(":REWARDS"), parent["data.eval"]
    sources = ", ".join(f'{{name="{n}", path="{rows}", task="{task}:{n}"}}' for n in ("letters", "even"))
    plain = {key: value for key, value in parent.items() if key not in ("env.reward_weights", "eval.pass_on")}
    result = json.loads(evaluate_here(*as_arguments(plain), f"data.eval=[{sources}]", "--json"))
    base = lines(parent, "eval")[0]
    for name in ("letters", "even"):
        assert result[f"task/{name}/reward_mean"] == pytest.approx(base[f"reward/{name}"])


@pytest.mark.vllm
def test_the_base_model_and_a_checkpoint_are_evaluated_on_vllm(parent, model, vllm, start):
    arguments = [*as_arguments(parent | {"engine.urls": [vllm.url]}), "--json"]
    for name, folder in ((model, model), (checkpoint(parent, 4), f"{checkpoint(parent, 4)}/model")):
        greedy, sampled = (
            json.loads(
                start("trainer.evaluate", *arguments, f"model.name={name}", how).wait().splitlines()[-1]
            )
            for how in ("eval.temperature=0", "eval.temperature=1")
        )
        assert_greedy(read_episodes(Path(greedy["dir"]), greedy["step"], evaluation=True), folder)
        assert_figures(sampled, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("eval.pass_on=odd", "names no reward .* Choose from even, letters"),
        ("data.eval=", "nothing to evaluate on"),
        ("model.name={run}/checkpoints/step-000003", "has kept step-000002, step-000004, step-000006"),
        ("env.args.api_key=<secret>", "env.args.api_key holds <secret>"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused(parent, evaluate_here, tmp_path, change, message):
    with pytest.raises(ConfigError, match=message):
        evaluate_here(*as_arguments(parent), f"run.dir={tmp_path}/run", change.format(run=parent["run.dir"]))
    assert not list(tmp_path.iterdir())


def test_a_run_folder_in_place_of_the_config_file_is_told_where_it_goes(parent, evaluate_here):
    with pytest.raises(ConfigError, match="config file first, and then the weights as model.name="):
        evaluate_here(parent["run.dir"])


async def test_a_branch_with_another_learning_rate_is_compared_with_its_parent(
    parent, tmp_path, redis, start
):
    before = files_of(parent)
    same = branch_of(parent, tmp_path / "same")
    slow = branch_of(parent, tmp_path / "slow", {"trainer.lr": 3e-4})
    await run_here(same, redis)
    await run_here(slow, redis)
    assert files_of(parent) == before

    def trained(settings):
        return sorted((line["step"], line["prompt_id"]) for line in lines(settings, "ledger"))

    def lineages(settings):
        return {line["salt"].split(":")[1] for line in lines(settings, "ledger")}

    assert trained(slow) == trained(parent)[8:] and not lineages(slow) & lineages(parent)
    assert [line["lr"] for line in lines(slow, "metrics")] == pytest.approx([3e-4 * 2 / 6, 3e-4 / 6])
    assert figures(lines(slow, "eval")[0]) == pytest.approx(figures(lines(parent, "eval")[1]))
    middle = weights(f"{checkpoint(parent, 4)}/model")
    moved, moved_same, moved_slow = (weights(f"{s['run.dir']}/final") - middle for s in (parent, same, slow))
    assert (moved_same - moved).norm() < 1e-3 * moved.norm()  # so the optimizer's state came along
    assert 0.05 < moved_slow.norm() / moved.norm() < 0.2

    page = tmp_path / "both.html"
    start("trainer.report", parent["run.dir"], slow["run.dir"], "--output", page).wait()
    differences = page.read_text().partition('id="differences"')[2].partition("</table>")[0]
    assert all(text in differences for text in ("trainer.lr<", "0.003<", "0.0003<", "run.from"))
    assert "1 to 6" in page.read_text() and "5 to 6" in page.read_text()


async def test_a_branch_takes_other_data_and_sizes_and_outlives_its_parent(parent, tmp_path, redis, caplog):
    source = shutil.copytree(checkpoint(parent, 2), tmp_path / "moved")
    (tmp_path / "other.csv").write_text("prompt\n" + "".join(f"Other {n}?\n" for n in range(9)))
    changes = {
        "run.from": str(source),
        "run.audit": True,
        "data.train": f"{tmp_path}/other.csv",
        "env.reward_weights": [1.0, 0.0],
        "trainer.batch_size": 3,
        "trainer.steps": 3,
        f"{ASYNC}.max_staleness_steps": 1,
    }
    settings = branch_of(parent, tmp_path / "branch", changes)
    await run_here(settings, redis)
    shutil.rmtree(source)
    await run_here(settings | {"trainer.steps": 5}, redis)
    assert "trainer.steps was 3, so the linear schedule now runs to step 5" in caplog.text
    assert [line["step"] for line in lines(settings, "metrics")] == [3, 4, 5]
    assert sorted(line["prompt_id"] for line in lines(settings, "ledger")) == list("012345678")
    assert audit(tmp_path / "branch")["ok"]


def test_a_branch_that_cannot_work_is_refused(parent, versions, tmp_path):
    run = parent["run.dir"]
    damaged = shutil.copytree(checkpoint(parent, 2), tmp_path / "damaged")
    (damaged / "model" / "model.safetensors").write_bytes(b"")
    for changes, message in [
        ({"run.from": f"{run}/final"}, "is not a checkpoint.* go in model.name"),
        ({"run.from": f"{run}/checkpoints/step-000001"}, "has kept step-000002"),
        ({"run.from": str(damaged)}, "is damaged"),
        ({"run.from": run}, "includes its 6 steps. Set at least 7"),
        ({"run.dir": run, "run.name": "parent"}, "is no branch.* set another run.name"),
        ({"model.name": versions[1]}, "does not have the same files"),
        ({"model.name": checkpoint(parent, 4)}, "give it in run.from"),
        ({"model.name": run}, "give it in run.from"),
        ({"trainer.lora.rank": 4}, "trained with trainer.lora.rank = 0"),
    ]:
        with pytest.raises(ConfigError, match=message):
            check(build(branch_of(parent, tmp_path / "branch", changes)))
    assert not (tmp_path / "branch").exists()


def test_a_hold_out_of_rows_that_the_weights_have_trained_on_is_refused(parent, evaluate_here, tmp_path):
    held_out = {"data.eval": [], "data.eval_fraction": 0.2}
    with pytest.raises(ConfigError, match="have seen rows that 0.2 would hold out"):
        check(build(branch_of(parent, tmp_path / "branch", held_out)))
    with pytest.raises(ConfigError, match="has trained on every one of these prompts"):
        evaluate_here(*as_arguments(parent | held_out | {"model.name": f"{parent['run.dir']}/final"}))


def test_a_later_evaluation_set_loses_the_rows_that_the_weights_have_trained_on(
    parent, evaluate_here, tmp_path
):
    (tmp_path / "later.csv").write_text("prompt\nQuestion 3?\nNew?\nNewer?\n")
    later = {"data.eval": f"{tmp_path}/later.csv", "trainer.steps": 8}
    for settings in (parent | later, branch_of(parent, tmp_path / "branch", later)):
        run = check(build(settings))
        assert (len(run.dataset), len(run.evaluation)) == (ROWS, 2)
    arguments = as_arguments(parent | later | {"model.name": parent["run.dir"]})
    assert json.loads(evaluate_here(*arguments, "--json"))["prompts"] == 2


async def test_rows_that_were_left_out_stay_out_on_a_resume_and_in_a_branch(parent, tmp_path, redis):
    (tmp_path / "first.csv").write_text("prompt\nQuestion 3?\nNew?\n")
    first = {"run.dir": f"{tmp_path}/run", "data.eval": f"{tmp_path}/first.csv", "trainer.steps": 1}
    await run_here(parent | first, redis)
    later = {"data.eval": parent["data.eval"], "trainer.steps": 2}
    branch = {"run.from": first["run.dir"], "run.dir": f"{tmp_path}/branch"}
    for changes in (first | {"trainer.steps": 2}, first | later, later | branch):
        run = await asyncio.to_thread(check, build(parent | changes))
        order = [run.dataset.prompt_at(ticket).prompt_id for ticket in range(2 * ROWS)]
        assert order[:2] == [line["prompt_id"] for line in lines(first, "ledger")]
        assert set(map(str, range(ROWS))) - set(order) == {"3"}
        assert len(run.evaluation) == (HELD_OUT if changes["data.eval"] == parent["data.eval"] else 2)


def test_several_greedy_samples_get_a_warning(parent, caplog):
    check(build(parent))
    assert "is greedy" not in caplog.text
    check(build(parent | {"generator.eval_samples": 8}))
    assert "8 samples are alike" in caplog.text


async def test_a_reward_that_is_missing_from_a_later_evaluation_ends_no_run(caplog):
    async def play(prompts):
        return [Score(-1, [0.5], episodes=[folders.episode(0.5)])]

    given = (SimpleNamespace(evaluate=play), one_row({"prompt": "Why?"}))
    with pytest.raises(ConfigError, match="Choose from correct"):
        await evaluation.evaluate(*given, 0, TrainerSettings(), "judge")
    result, _ = await evaluation.evaluate(*given, 25, TrainerSettings(), "judge")
    assert result["reward_mean"] == 0.5 and "pass@1" not in result and "has no pass@k" in caplog.text


def test_check_warns_of_a_reward_that_an_environment_does_not_name(parent, tmp_path, caplog):
    settings = tiny_settings(parent["model.name"], tmp_path, {"data.eval_fraction": 0.5, "env.processes": 0})
    dry_run(check(build(settings | {"eval.pass_on": "solved"})))
    assert "earned no reward named eval.pass_on = 'solved'" in caplog.text


def test_a_resume_with_other_reward_weights_is_refused(parent):
    with pytest.raises(ConfigError, match=r"Cannot resume .*: env.reward_weights was \[1.0, ?0.25\]"):
        check(build(parent | {"trainer.steps": 8, "env.reward_weights": [1.0, 0.5]}))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4], ids=["whole", "lora"])
def test_a_live_runs_checkpoint_is_evaluated_and_its_schedule_survives_a_kill(parent, tmp_path, start, rank):
    changes = {
        "run.dir": str(tmp_path / "run"),
        "redis.lease_s": 2,
        "trainer.lora.rank": rank,
        "trainer.steps": 12,
        "trainer.warmup_steps": 2,
        "trainer.lr_schedule": "cosine",
        "trainer.lr": 2e-2,
        "trainer.keep_checkpoints": 6,
    }
    settings = parent | changes
    trainer = start("trainer.main", *as_arguments(settings))
    wait_until(lambda: len(lines(settings, "metrics")) >= 5 or not trainer.running)
    trainer.signal(signal.SIGSTOP)  # or it would finish before the evaluation has started
    arguments = [*as_arguments(settings), f"model.name={checkpoint(settings, 4)}", "--json"]
    greedy, sampled = (
        json.loads(start("trainer.evaluate", *arguments, how).wait().splitlines()[-1])
        for how in ("eval.temperature=0", "eval.temperature=1")
    )
    trainer.kill()
    assert "resuming after step" in start("trainer.main", *as_arguments(settings)).wait()

    assert_accounted(settings, ROWS)
    base, middle, *_ = lines(settings, "eval")
    assert figures(greedy) == pytest.approx(figures(middle)) and figures(middle) != figures(base)
    assert_figures(sampled, 4)
    falling = [1e-2 * (1 + torch.cos(torch.tensor(step / 11 * torch.pi)).item()) for step in range(11)]
    assert [line["lr"] for line in lines(settings, "metrics")] == pytest.approx([1e-2, *falling], rel=1e-4)


@pytest.mark.slow
def test_an_interrupted_evaluation_leaves_no_process_and_no_weights(parent, tmp_path, start):
    arguments = as_arguments(parent | {"run.dir": str(tmp_path / "run"), "generator.eval_samples": 1000})
    command = start("trainer.evaluate", *arguments, cold=True)
    wait_until(lambda: list(tmp_path.glob("run-eval/*/weights/v*")) or not command.running)
    children = psutil.Process(command.popen.pid).children(recursive=True)
    command.signal(signal.SIGINT)
    assert "Traceback" not in command.wait(130) and children
    wait_until(lambda: not alive([c.pid for c in children]), 5)
    assert not list(tmp_path.rglob("*.safetensors"))
