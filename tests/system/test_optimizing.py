"""Real runs with several updates a batch, with epochs, and with the settings that a resume keeps."""

from pathlib import Path

import pytest
import tomli_w

from buffer.errors import ConfigError
from tests.support.runs import assert_accounted, lines, run_here, tiny_settings
from tests.support.tasks import ROWS
from trainer import plan
from trainer.audit import audit
from trainer.config.parse import build, from_arguments
from trainer.distributed.tensor_files import read_tensors
from trainer.run_folder.config_files import read_config


async def test_several_updates_a_batch_publish_one_version_and_resume(model, tmp_path, redis, caplog):
    changes = {"trainer.updates_per_batch": 2, "trainer.batch_size": 4, "run.audit": True}
    settings = tiny_settings(model, tmp_path, changes | {"trainer.steps": 3, "trainer.kl_coef": 0.01})
    await run_here(settings | {"trainer.steps": 2}, redis)
    await run_here(settings, redis)
    assert_accounted(settings, ROWS)
    state = read_tensors(tmp_path / "run/checkpoints/step-000003", "optimizer")
    assert {value.item() for name, value in state if name.startswith("step/")} == {6}
    # The second update's tokens differ from the engine's, and that is no sign of a stale engine.
    assert all(
        line["logprob_gap_fresh"] < 1e-5 < 1e-3 < line["logprob_gap"] for line in lines(settings, "metrics")
    )
    assert audit(tmp_path / "run")["ok"] and "stale KV" not in caplog.text


async def test_epochs_take_the_place_of_steps_and_can_be_raised(model, tmp_path, redis):
    settings = tiny_settings(model, tmp_path, {"trainer.batch_size": ROWS - 1})
    for epochs, steps in ((1, 2), (2, 3)):
        await run_here(settings | {"trainer.epochs": epochs}, redis)
        assert_accounted(settings | {"trainer.steps": steps}, ROWS)
    assert from_arguments([str(tmp_path / "run/config.toml"), "trainer.steps=9"]).trainer.epochs is None
    with pytest.raises(ConfigError, match="trainer.optimizer was null"):
        await run_here(settings | {"trainer.epochs": 3, "trainer.optimizer": "torch.optim:SGD"}, redis)


def test_a_file_may_not_have_both_steps_and_epochs_but_a_command_line_overrides_either(tmp_path):
    (path := tmp_path / "run.toml").write_text('model.name = "m"\ntrainer.epochs = 2\n')
    assert from_arguments([str(path), "trainer.steps=5"]).trainer.epochs is None
    path.write_text(path.read_text() + "trainer.steps = 5")
    with pytest.raises(ConfigError, match="both trainer.steps and trainer.epochs"):
        from_arguments([str(path)])


async def test_a_resumed_run_keeps_the_bounds_that_an_earlier_release_gave_its_loss(model, tmp_path, redis):
    settings = tiny_settings(model, tmp_path, {"trainer.steps": 1, "trainer.loss": "gspo"})
    await run_here(settings, redis)
    stored = read_config(folder := Path(settings["run.dir"]))
    assert stored["trainer"].pop("loss_average") == "sequence"
    stored["trainer"] |= {"clip_low": 0.2, "clip_high": 0.2}
    (folder / "config.toml").write_text(tomli_w.dumps(stored))

    def loss(changes):
        trainer = build(tiny_settings(model, tmp_path, changes)).trainer
        return trainer.loss, *trainer.clip, trainer.loss_average

    assert loss({}) == loss({"trainer.loss": "gspo"}) == ("gspo", 0.2, 0.2, "token")
    assert loss({"trainer.clip_high": 0.3}) == ("gspo", 0.2, 0.3, "token")
    assert loss({"trainer.loss": "cispo"}) == ("cispo", 1, 4, "token")


def test_another_loss_does_not_inherit_the_bounds_in_a_runs_config(tmp_path):
    stored = {"loss": "gspo", "clip_low": 3e-4, "clip_high": 0.5, "loss_average": "sequence"}
    (path := tmp_path / "config.toml").write_text(tomli_w.dumps({"model": {"name": "m"}, "trainer": stored}))
    changed = from_arguments([str(path), "trainer.loss=ppo"]).trainer
    assert (changed.clip, changed.loss_average) == ((0.2, 0.5), "token")
    assert from_arguments([str(path), "trainer.loss=gspo"]).trainer.clip == (3e-4, 0.5)


def test_epochs_reach_a_trainer_of_your_own_and_are_refused_in_a_branch(model, tmp_path, redis):
    settings = tiny_settings(model, tmp_path, {"trainer.epochs": 3, "trainer.batch_size": ROWS})
    assert plan(settings | {"redis.url": redis.url}).rules.steps == 3
    with pytest.raises(ConfigError, match="cannot take trainer.epochs"):
        build(settings | {"run.from": str(tmp_path)})


def right(completion, row):
    """Even rows are always right, and odd ones only sometimes."""
    return float(row["n"] % 2 == 0 or len(completion) % 2)


def brief(completion, row):
    return -len(completion) / 100


WITH_A_PENALTY = [right, brief]


async def test_replacement_can_look_past_a_length_penalty(model, tmp_path, redis):
    (rows := tmp_path / "rows.jsonl").write_text(
        "".join(f'{{"prompt": "{n}?", "n": {n}}}\n' for n in range(40))
    )
    changes = {
        "env.name": f"{__name__}:WITH_A_PENALTY",
        "data.train": str(rows),
        "trainer.max_replacements": 20,
    }
    settings = tiny_settings(model, tmp_path, changes | {"trainer.replace_on": "right"})
    await run_here(settings, redis)
    assert any(line["outcome"] == "zero_variance" for line in lines(settings, "ledger"))
    assert all(0 < line["reward/right"] < 1 for line in lines(settings, "metrics"))
    assert all(
        int(line["prompt_id"]) % 2 for line in lines(settings, "ledger") if line["outcome"] == "trained"
    )
    with pytest.raises(ConfigError, match="names no reward function. Use: brief, right"):
        await run_here(settings | {"trainer.replace_on": "rihgt", "trainer.steps": 9}, redis)
