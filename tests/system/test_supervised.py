"""Whole runs of `trainer.sft`, and RL before and after them."""

import json
import signal
from pathlib import Path

import anyio
import psutil
import pytest
import torch
from safetensors.torch import load_file

from buffer.errors import ConfigError
from tests.support import tiny
from tests.support.data import write_rows
from tests.support.runs import as_arguments, lines, run_here, tiny_settings
from tests.support.scripted import sampled_text
from tests.support.servers import torchrun, wait_until
from tests.support.tiny_vision import picture
from trainer.config.parse import build
from trainer.data.conversations import sequence_of
from trainer.launch.run import check, run
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.records import audited_groups
from trainer.run_folder.state import read_folder
from trainer.status.diagnosis import diagnose_folder


@pytest.fixture
def settings(model, tmp_path):
    rows = [
        {"prompt": f"Question {n}?", "completion": "It is " + "very " * (n % 3) + "good"} for n in range(20)
    ]
    return {
        "model.name": model,
        "run.dir": str(tmp_path / "sft"),
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "data.eval_fraction": 0.2,
        "trainer.steps": 8,
        "trainer.batch_size": 4,
        "trainer.lr": 3e-3,
        "trainer.eval_every": 2,
        "trainer.keep_best": "loss",
    }


def train(settings):
    assert run(build(settings | {"trainer.loss": "sft"}))
    return Path(settings["run.dir"])


def weights(folder):
    return torch.cat(
        [
            w.flatten()
            for path in sorted(folder.glob("*.safetensors"))
            for _, w in sorted(load_file(path).items())
        ]
    )


async def test_it_learns_resumes_exactly_and_starts_an_rl_run(settings, tmp_path, redis, capsys):
    whole = await anyio.to_thread.run_sync(train, settings | {"run.dir": str(tmp_path / "whole")})
    settings["generator.temperature"] = 0.5  # which is only for sampling
    for steps in (3, 8):
        folder = await anyio.to_thread.run_sync(train, settings | {"trainer.steps": steps})
    assert torch.equal(weights(folder / "final"), weights(whole / "final"))
    assert [line.get("resumed") for line in lines(settings, "metrics")] == [None] * 3 + [True] + [None] * 4
    ledger = lines(settings, "ledger")
    assert len({(line["epoch"], line["prompt_id"]) for line in ledger}) == len(ledger) == 32

    first, *_, last = lines(settings, "eval")
    assert last["loss"] < first["loss"] / 2 and "eval after step 8: loss" in capsys.readouterr().out
    checked = await anyio.to_thread.run_sync(check, build(settings | {"trainer.loss": "sft"}))
    model, losses = tiny.plain_model(folder / "best"), []
    for number in range(4):
        sequence = sequence_of(checked.evaluation.evaluation_prompt(number).row, {}, checked.chat)
        losses += (-tiny.plain_logprobs(model, sequence.tokens)[sequence.sampled() - 1]).tolist()
    assert sum(losses) / len(losses) == pytest.approx(
        min(line["loss"] for line in lines(settings, "eval")), abs=1e-4
    )
    assert "Held-out loss" in (folder / "report.html").read_text()

    await run_here(rl := tiny_settings(str(folder / "final"), tmp_path, {"trainer.steps": 1}), redis)
    assert lines(rl, "metrics")[0]["logprob_gap_fresh"] < 1e-4
    with pytest.raises(ConfigError, match="data.train has other rows|env.name"):
        await anyio.to_thread.run_sync(train, settings | {"run.dir": rl["run.dir"]})


def test_lora_and_images(settings, vision_model, tmp_path):
    for number in range(4):
        picture(number).save(tmp_path / f"{number}.png")
    rows = [{"prompt": "Which?", "completion": "abcd"[n], "image": f"{n}.png"} for n in range(4)]
    changes = {
        "model.name": vision_model("qwen3_vl"),
        "data.train": write_rows(tmp_path / "seen.jsonl", rows),
    }
    changes |= {
        "data.eval_fraction": 0,
        "trainer.keep_best": None,
        "trainer.lora.rank": 8,
        "trainer.lr": 1e-2,
    }
    folder = train(settings | changes | {"trainer.steps": 60})
    # Without the picture, one of four letters and a sure stop token would cost log(4) / 2 a token at best.
    assert lines(settings, "metrics")[-1]["loss"] < 0.5 and (folder / "final/adapter_config.json").exists()


@pytest.mark.slow
def test_a_runs_episodes_can_be_trained_on(model, tmp_path, start):
    rl = tiny_settings(model, tmp_path, {"trainer.steps": 1, "run.audit": True})
    start("trainer.main", *as_arguments(rl)).wait()
    (rows := tmp_path / "episodes.jsonl").write_text(
        start("trainer.episodes", rl["run.dir"], "--jsonl").wait()
    )
    settings = {
        "model.name": model,
        "data.train": str(rows),
        "run.dir": str(tmp_path / "sft"),
        "trainer.epochs": 1,
    }
    assert "step 1/1  loss" in start("trainer.sft", *as_arguments(settings)).wait()
    checked = check(build(settings | {"trainer.loss": "sft"}))
    played = [one for group in audited_groups(Path(rl["run.dir"]))[1] for one in group.sequences]
    for number, sequence in enumerate(played):
        ours = sequence_of(checked.dataset.evaluation_prompt(number).row, {}, checked.chat)
        assert checked.chat.decode(ours.tokens.tolist()) == checked.chat.decode(sequence.tokens.tolist())
        assert sampled_text(checked.chat, ours) == sampled_text(checked.chat, sequence)
    refused = start("trainer.main", *as_arguments(settings | {"env.name": "none"})).wait(code=2)
    assert "is a supervised one" in refused


@pytest.mark.slow
def test_two_ranks_that_are_killed_and_stopped_end_where_one_does(settings, tmp_path, start):
    settings |= {"trainer.steps": 10**4, "trainer.checkpoint_every": 2, "trainer.lr": 1e-4}
    command = torchrun(2, "trainer.sft", *as_arguments(settings))
    job = start(*command, CUDA_VISIBLE_DEVICES="")
    wait_until(lambda: "step     5/" in job.output or not job.running)
    for rank in psutil.Process(job.popen.pid).children():
        rank.kill()
    job.wait(code=1)
    job = start(*command, CUDA_VISIBLE_DEVICES="")
    wait_until(lambda: "/10000" in job.output or not job.running)
    job.signal(signal.SIGINT)
    assert "resuming after" in (output := job.wait(code=1)) and "Stopped after step" in output
    settings["trainer.steps"] = len(lines(settings, "metrics")) + 2
    folder, alone = train(settings), train(whole := settings | {"run.dir": str(tmp_path / "alone")})
    for name in ("metrics", "eval"):
        assert [line["loss"] for line in lines(settings, name)] == pytest.approx(
            [line["loss"] for line in lines(whole, name)], abs=1e-3
        )
    assert (
        json.loads((folder / "best/best.json").read_text())["step"]
        == json.loads((alone / "best/best.json").read_text())["step"]
    )


@pytest.mark.parametrize(
    "name", ["run.audit", "trainer.updates_per_batch", "data.rest_epochs", "trainer.keep_best"]
)
def test_what_only_rl_can_do_is_refused_by_name(settings, name):
    value = {"run.audit": True, "trainer.keep_best": "pass@1"}.get(name, 2)
    with pytest.raises(ConfigError, match=name):
        train(settings | {name: value})


def test_a_live_run_is_not_taken_for_frozen_though_it_has_no_redis(settings):
    folder = train(settings | {"trainer.steps": 1})
    with RunFolder(folder).owned(10):
        assert diagnose_folder(read_folder(folder)).kind == "training"


def test_rl_refuses_to_keep_the_lowest_loss_before_it_starts(settings):
    with pytest.raises(ConfigError, match="keep_best = loss is for supervised training"):
        build(settings)
