import importlib
import pkgutil
from statistics import fmean

import pytest

import benchmarks
from benchmarks.learning import proxy, rules


@pytest.mark.parametrize(
    "name", [found.name for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
)
def test_a_benchmark_still_finds_what_it_imports(name):
    assert importlib.import_module(name).__name__ == name


@pytest.mark.slow
def test_the_losses_that_the_manual_advises_learn_more_from_stale_samples_than_those_it_warns_of():
    """The study's sorting task at its middle rate, with a lag of 8 and two seeds."""
    losses = ("ppo", "dppo", "cispo", "token_truncate")
    final = {loss: fmean(rules.train(200, 2, "cpu", ("sort", loss, 8))["final"][1]) for loss in losses}
    assert (
        min(final["ppo"], final["dppo"])
        > max(final["cispo"], final["token_truncate"], proxy.WARM_REWARD) + 0.1
    )
