"""The charts, and the notice of steps with no gradient."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.trainer.report.folders import run_folder
from trainer.report import charts, curves
from trainer.report.notices import notices
from trainer.report.page import render
from trainer.report.summary import RunSummary


def values(sections):
    """What hovering shows, by chart and line."""
    return {
        chart.title: {line.name: [text for _, _, text in line.points] for line in chart.lines}
        for section in sections
        for chart in section.charts
    }


def test_each_metric_has_a_curve_over_the_steps_that_logged_it(tmp_path):
    plain = {"entropy": 2, "reply_tokens_mean": 3, "lr": 1e-6, "zero_variance_fraction": 0, "env_seconds": 5}
    steps = {
        1: plain | {"reward/format": 0.25, "task/org/set/reward_mean": 1},
        2: {"entropy": None, "reward/format": 0.75, "metric/tool\ncalls": 7},
    }
    evaluation = {
        "step": 0,
        "reward_mean": 0,
        "reward/format": 0.125,
        "task/held/reward_mean": 2,
        "pass@4": 1,
    }
    drawn = values(curves.of_run(RunSummary(run_folder(tmp_path / "run", steps, evaluations=[evaluation]))))
    assert drawn == {
        "Reward": {"training": ["step 1: 0.5", "step 2: 0.5"], "evaluation": ["step 0: 0"]},
        "Entropy": {"": ["step 1: 2"]},
        "Reply length": {"": ["step 1: 3"]},
        "Groups with no variance": {"": ["step 1: 0"]},
        "Learning rate": {"": ["step 1: 1e-06"]},
        "Gradient norm": {"": ["step 1: 1", "step 2: 1"]},
        "reward/format": {"training": ["step 1: 0.25", "step 2: 0.75"], "evaluation": ["step 0: 0.125"]},
        "task/held/reward_mean": {"evaluation": ["step 0: 2"]},
        "task/org/set/reward_mean": {"training": ["step 1: 1"]},
        "pass@4": {"": ["step 0: 1"]},
        "metric/tool\ncalls": {"training": ["step 2: 7"]},
        "Staleness": {"highest": ["step 1: 0", "step 2: 0"]},
        "Environment time": {"": ["step 1: 5"]},
    }


def test_a_long_run_with_many_metrics_makes_a_small_page(tmp_path):
    steps = {step: {f"metric/m{n}": step % (n + 2) for n in range(50)} for step in range(1, 10_001)}
    page = render(run_folder(tmp_path / "run", steps))
    assert all(f"<h3>metric/m{n}</h3>" in page for n in range(50))
    assert len(page) < 10**6 and "the mean of neighbouring steps" in page


@pytest.mark.parametrize("kl_coef", [0, 0.1])
def test_the_gradient_of_a_kl_term_alone_counts_as_none(tmp_path, kl_coef):
    steps = {1: {"grad_norm": 0.01, "zero_variance_fraction": 1}}
    page = render(run_folder(tmp_path / "run", steps, {"trainer": {"kl_coef": kl_coef}}))
    assert ("learned nothing from its rewards" in page) == bool(kl_coef)


def test_names_beyond_the_most_charts_are_listed(tmp_path):
    page = render(run_folder(tmp_path / "run", {1: {f"metric/{n:03}": n for n in range(102)}}))
    assert page.count("<h3>metric/") == 100 and "not drawn: metric/100, metric/101<" in page


@pytest.mark.parametrize(
    "norms, shares, expected",
    [
        ([1, None, 1e-9], [0, 0, 0], None),
        (
            [0, 0],
            [1, 1],
            "Every step had no gradient, so the model learned nothing from its rewards. In all of",
        ),
        ([0, 0, 0, 1, 0], [1, 1, 0.5, 0, 1], "4 of 5 steps had no gradient: 1 to 3, 5. In 3 of them, each"),
        ([0, 1] * 8, [None] * 16, "8 of 16 steps had no gradient: 1, 3, 5, 7, 9, 11 and later ones."),
    ],
)
def test_steps_with_no_gradient_are_named_above_the_figures(tmp_path, norms, shares, expected):
    steps = {
        step: {"grad_norm": norm, "zero_variance_fraction": share}
        for step, (norm, share) in enumerate(zip(norms, shares, strict=True), 1)
    }
    run = run_folder(tmp_path / "run", steps)
    top = render(run).partition('<dl class="figures">')[0]
    assert expected in top if expected else not notices(RunSummary(run))


@pytest.mark.parametrize(
    ("trainer", "teacher", "equal_share", "idle"),
    [
        ({}, {}, 1, True),
        ({}, {}, 0.5, False),
        ({"credit": "turn"}, {}, 1, False),
        ({"advantage": "none"}, {}, 0.5, True),
        ({}, {"name": "a/b", "weight": 1}, 1, False),
        ({}, {"name": "a/b", "weight": 0}, 1, True),
    ],
)
def test_the_gradient_of_a_kl_term_alone_does_not_count(tmp_path, trainer, teacher, equal_share, idle):
    config = {"trainer": {"kl_coef": 0.1} | trainer, "teacher": teacher}
    run = run_folder(tmp_path / "run", {1: {"zero_variance_fraction": equal_share}}, config)
    assert bool(notices(RunSummary(run))) == idle


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=600),
    st.sampled_from(["number", "amount", "count", "percent", "log"]),
    st.integers(0, 10**6),
)
def test_every_point_falls_inside_its_chart(numbers, unit, first):
    points = list(enumerate(numbers, first + 1))
    (line,) = charts.chart("", "", {"": charts.Curve(points)}, (first, first + len(points)), unit).lines
    assert 1 <= len(line.points) <= charts.MOST_POINTS
    for x, y, _ in line.points:
        assert charts.LEFT <= x <= charts.WIDTH and charts.TOP <= y <= charts.HEIGHT - charts.BOTTOM


def test_thinning_a_long_run_keeps_its_highest_staleness():
    points = [(step, 9 if step == 4321 else 1) for step in range(1, 10**4)]
    (line,) = charts.chart("", "", {"highest": charts.Curve(points)}, (0, 10**4), "count").lines
    assert [text for _, _, text in line.points if text.endswith(": 9")]
