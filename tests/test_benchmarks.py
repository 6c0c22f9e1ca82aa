import importlib
import pkgutil

import pytest

import benchmarks


@pytest.mark.parametrize(
    "name", [found.name for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
)
def test_a_benchmark_still_finds_what_it_imports(name):
    assert importlib.import_module(name).__name__ == name
