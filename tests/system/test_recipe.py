"""Resting and the best model across resumes, and the recipes of published methods."""

import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from buffer.errors import ConfigError
from tests.support.runs import assert_accounted, lines, run_here, tiny_settings
from tests.support.servers import ROOT
from tests.support.tasks import ROWS, Chatter, letters
from tests.system.test_supervised import weights
from trainer.config.parse import _flatten
from trainer.run_folder.best import BestModel, read_best
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.saved_model import find_model
from trainer.run_folder.versions import published, version_path
from trainer.settings import LoraSettings


class HalfSolved(Chatter):
    async def step(self, action):
        step = await super().step(action)
        return type(step)(
            [], 1.0 if self.row["prompt"][1]["content"][-2] in "02468" else letters(action, None), True
        )


async def test_a_resumed_run_rests_the_same_prompts(model, tmp_path, redis, caplog):
    caplog.set_level("INFO")
    changes = {"env.name": f"{__name__}:HalfSolved", "data.rest_epochs": 2, "trainer.steps": 14}
    whole, parts = (tiny_settings(model, tmp_path / name, changes | {"run.name": name}) for name in "ab")
    await run_here(whole, redis)
    await run_here(parts | {"trainer.checkpoint_every": 6, "trainer.keep_checkpoints": 9}, redis)
    for later in (12, 14):
        shutil.rmtree(tmp_path / f"b/run/checkpoints/step-{later:06d}")
    await run_here(parts | {"trainer.steps": 15}, redis)
    ledgers = [
        [(line["epoch"], line["prompt_id"], line["outcome"]) for line in lines(one, "ledger")]
        for one in (whole, parts)
    ]
    assert set(ledgers[0]) < set(ledgers[1]) and len(set(ledgers[1])) == len(ledgers[1])
    assert_accounted(whole, ROWS)
    rested = sum(outcome == "rested" for *_, outcome in ledgers[0])
    assert rested == sum(line["rested_prompts"] for line in lines(whole, "metrics")) > 5
    assert "Finished. The trained model" in caplog.text and "were skipped" not in caplog.text


async def test_the_best_model_outlives_a_rollback_and_a_change_of_figure(model, tmp_path, redis):
    changes = {
        "data.eval_fraction": 0.3,
        "trainer.eval_every": 1,
        "trainer.checkpoint_every": 1,
        "run.audit": True,
    }
    changes |= {"trainer.keep_best": "reward_mean", "trainer.keep_checkpoints": 9, "trainer.steps": 6}
    await run_here(settings := tiny_settings(model, tmp_path, changes), redis)
    folder, top = (
        Path(settings["run.dir"]),
        max(lines(settings, "eval"), key=lambda line: line["reward_mean"]),
    )
    best = read_best(folder / "best")
    assert (best.step, best.value) == (top["step"], top["reward_mean"]) and best.step > 1
    [(lineage, _)] = dict(published(folder)).items()
    kept = weights(folder / "best")
    assert torch.equal(kept, weights(version_path(folder, lineage, best.step)))
    assert find_model(str(folder / "best"), LoraSettings()).step == best.step

    for later in range(2, 7):
        shutil.rmtree(folder / f"checkpoints/step-{later:06d}")
    await run_here(settings | {"trainer.lr": 0.0, "trainer.steps": 7}, redis)
    assert max(line["reward_mean"] for line in lines(settings, "eval")) < best.value
    assert read_best(folder / "best") == best and torch.equal(weights(folder / "best"), kept)

    await run_here(settings | {"trainer.steps": 8, "trainer.keep_best": "pass@1"}, redis)
    assert read_best(folder / "best").step == 8 and torch.equal(
        weights(folder / f"best-step-{best.step}"), kept
    )


def test_a_kill_at_any_point_leaves_a_best_model(tmp_path, monkeypatch):
    def consider(best, step):
        best.consider(
            {"step": step, "a": step, "stderr/a": 0},
            lambda path: path.mkdir() or (path / "w").write_text(str(step)),
        )

    def rename(*paths, really=Path.rename):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return really(*paths)

    for renames in range(4):
        with (folder := RunFolder(tmp_path / str(renames))).owned(10):
            consider(best := BestModel(folder, "a", "x"), 1)
            left = iter(range(renames))
            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                patch.setattr(Path, "rename", rename)
                consider(best, 2)
            BestModel(folder, "a", "x")
            step = read_best(folder.path / "best").step
            assert (folder.path / "best/w").read_text() == str(step) and step == (2 if renames else 1)
    with pytest.raises(ConfigError, match="no figure of the evaluation. Use: a"), folder.owned(10):
        consider(BestModel(folder, "b", "x"), 3)


@pytest.mark.parametrize("name", ["dapo", "dr-grpo", "gspo"])
async def test_a_recipe_trains(model, tmp_path, redis, name):
    recipe = dict(_flatten(tomllib.loads((ROOT / f"recipes/{name}.toml").read_text())))
    own = {key: value for key, value in recipe.items() if key.startswith("trainer.")}
    small = {"trainer.steps": 1, "trainer.batch_size": own["trainer.updates_per_batch"], "env.args.turns": 1}
    await run_here(
        settings := tiny_settings(model, tmp_path, own | small | {"trainer.mask_truncated": False}), redis
    )
    assert lines(settings, "metrics")[0]["grad_norm"] > 0
