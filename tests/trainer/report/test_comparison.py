"""The comparison of several runs."""

from tests.trainer.report.folders import run_folder
from tests.trainer.report.test_curves import values
from trainer.report import charts, curves
from trainer.report.comparison import compare
from trainer.report.seeds import Seeds
from trainer.report.settings import differences
from trainer.report.summary import RunSummary


def test_only_settings_that_differ_are_listed_and_a_missing_one_is_its_default(tmp_path):
    configs = {
        "old": {"trainer": {"lr": 1e-6, "kl_coef": 0}, "env": {"args": {"turns": 2, "same": 1}}},
        "new": {
            "run": {"from": "step-2", "episodes_mb": 2000.0},
            "trainer": {"lr": 1e-5, "lr_schedule": "cosine", "kl_coef": 0.0},
            "env": {"args": {"same": 1}},
        },
        "lost": None,
    }
    runs = [run_folder(tmp_path / name, {1: {}}, config) for name, config in configs.items()]
    (runs[2] / "config.toml").unlink()
    assert differences(runs) == {
        "env.args.turns": ["2", "unset", "unknown"],
        "run.from": ["unset", '"step-2"', "unknown"],
        "trainer.lr": ["1e-06", "1e-05", "unknown"],
        "trainer.lr_schedule": ['"constant"', '"cosine"', "unknown"],
    }


def test_each_run_keeps_its_own_steps_and_its_colour(tmp_path):
    trunk = run_folder(tmp_path / "trunk", {1: {}, 2: {}})
    evaluation = {"step": 2, "reward_mean": 1, "reward/new": 2}
    branch = run_folder(tmp_path / "branch", {3: {}, 4: {"reward/new": 1}}, evaluations=[evaluation])
    sections = curves.of_runs({"trunk": Seeds([RunSummary(trunk)]), "branch": Seeds([RunSummary(branch)])})
    drawn = values(sections)
    assert drawn["Reward"] == {
        "trunk": ["step 1: 0.5", "step 2: 0.5"],
        "branch": ["step 3: 0.5", "step 4: 0.5"],
    }
    assert drawn["reward/new"] == {"branch": ["step 4: 1"]}
    assert drawn["reward/new, evaluation"] == {"branch": ["step 2: 2"]}
    colours = {(line.name, line.colour) for one in sections for chart in one.charts for line in chart.lines}
    assert colours == {("trunk", 0), ("branch", 1)}
    assert curves.of_run(RunSummary(branch))[0].charts[0].x_ticks[0] == (charts.LEFT, "2")


def test_runs_with_one_name_are_told_apart_and_a_repeated_folder_counts_once(tmp_path):
    same = {"run": {"name": "demo"}}
    first = run_folder(tmp_path / "a/run", {1: {}}, same)
    second = run_folder(tmp_path / "b/run", {1: {"grad_norm": 0}}, same)
    (tmp_path / "latest").symlink_to(second)
    page = compare([first, second, tmp_path / "latest"])
    assert "<title>demo (a/run) against demo (b/run) ·" in page
    assert "demo (b/run): Every step had no gradient" in page and "demo (a/run): " not in page


def test_the_command_says_where_it_wrote_and_leaves_each_report_alone(tmp_path, start):
    runs = [run_folder(tmp_path / name, {1: {}}) for name in ("a", "b")]
    for run in runs:
        (run / "report.html").write_text("its own")
    assert start("trainer.report", "a", "b").wait().strip() == "a/comparison.html"
    assert start("trainer.report", "a", "b", "--output", "both.html").wait().strip() == "both.html"
    assert (tmp_path / "both.html").read_text() == (runs[0] / "comparison.html").read_text() == compare(runs)
    assert "a run's own report" in start("trainer.report", "a", "b", "--output", "b/report.html").wait(code=2)
    assert "does not end in .html" in start("trainer.report", "a", "--output", "a/run.json").wait(code=2)
    assert [(run / "report.html").read_text() for run in runs] == ["its own"] * 2
