"""What a researcher reads off the pages: error bars, the best step, resumes, and the mean of several seeds."""

import pytest

from tests.trainer.report.folders import run_folder
from tests.trainer.report.test_report import chart, chromium  # noqa: F401
from trainer.report import curves
from trainer.report.comparison import compare
from trainer.report.page import render
from trainer.report.seeds import Seeds, by_seed
from trainer.report.summary import RunSummary, rounded


def seed_run(folder, name, seed, steps=4, lr=0.1):
    def figures(reward):
        return {
            "reward_mean": reward,
            "reward/right": reward,
            "loss": -reward,
            "kl": reward / 9,
            "turns_mean": 1 + reward,
        }

    metrics = {
        step: figures(step / 10 + seed / 5) | ({"resumed": True} if step == 3 else {})
        for step in range(1, steps + 1)
    }
    evaluations = [
        {
            "step": step,
            "reward_mean": value + seed / 10,
            "stderr/reward_mean": 0.05,
            "pass@1": value + seed / 10,
        }
        for step, value in ((0, 0.1), (2, 0.6), (4, 0.5))
    ]
    return run_folder(
        folder / name, metrics, {"run": {"name": name, "seed": seed}, "trainer": {"lr": lr}}, evaluations
    )


def test_only_runs_that_differ_in_their_seed_alone_are_averaged(tmp_path):
    runs = [("a", 0, 4, 0.1), ("b", 2, 3, 0.1), ("c", 1, 4, 0.2), ("d", 0, 4, 0.1), ("e", 1, 4, 0.1)]
    found = by_seed([RunSummary(seed_run(tmp_path, *run)) for run in runs])
    assert [[run.name for run in seeds.runs] for seeds in found] == [["a", "b", "e"], ["c"], ["d"]]
    curve = found[0].curve("reward_mean")
    assert curve.points == [(step, pytest.approx(step / 10 + 0.2)) for step in (1, 2, 3)]
    assert curve.spread[0] == pytest.approx((1, 0.1, 0.5)) and not curve.bars
    assert found[1].curve("eval/reward_mean").spread[0] == pytest.approx((0, 0.15, 0.25))


def test_no_curve_is_drawn_twice(tmp_path):
    run = RunSummary(seed_run(tmp_path, "a", 0))
    for sections in (curves.of_run(run), curves.of_runs({"a": Seeds([run])})):
        titles = [one.title for section in sections for one in section.charts]
        assert {"Reward", "Loss", "KL", "Turns"} <= set(titles)
        assert [title for section in sections for title, _ in section.repeats] == ["reward/right", "pass@1"]
        assert not {"reward/right", "pass@1"} & set(titles)


@pytest.mark.services
def test_in_a_browser(tmp_path, chromium):  # noqa: F811
    folders = [seed_run(tmp_path, name, seed) for seed, name in enumerate("abc")]
    with chromium.new_context(offline=True) as context:
        (page := context.new_page()).set_content(render(folders[0]))
        headline = " ".join(page.locator(".figures").inner_text().split())
        assert "Held-out reward 0.10 → 0.50 at step 4, ± 0.05" in headline and "Best step 2" in headline
        reward = chart(page, "Reward")
        bars, best = reward.locator(".bar"), reward.locator(".best line").bounding_box()
        assert bars.count() == 3 and bars.nth(1).bounding_box()["height"] > 5
        middle = bars.nth(1).bounding_box()
        assert middle["x"] < best["x"] < middle["x"] + middle["width"]
        assert reward.locator(".resumed line").get_attribute("x1") == reward.locator(
            ".best line"
        ).get_attribute("x1")

        page.set_content(compare([*folders, seed_run(tmp_path, "other", 0, lr=0.5)]))
        first = " ".join(page.locator("#runs tbody tr").first.inner_text().split())
        assert first.startswith("a and 2 more seeds") and "0.6 (0.5 to 0.7) at step 4" in first
        assert chart(page, "Reward").locator("polyline").count() == 2
        assert chart(page, "Reward").locator("polygon").bounding_box()["height"] > 20


def test_a_small_figure_is_not_shown_as_zero():
    assert list(map(rounded, [1.389, 0.00425, -0.00022, 0])) == ["1.39", "0.0043", "-0.00022", "0.00"]
    assert rounded(0.1 + 0.2 - 0.3) == "0.00"
