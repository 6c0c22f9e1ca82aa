"""What importing the model libraries does to the garbage collector, each time in a new process."""

import sys

import pytest

from tests.support.servers import Process

SCRIPT = """
import gc, sys, types
from rollout.modeling.allocator import importing_model_libraries
{before}
try:
    with importing_model_libraries():
        raise ImportError
except ImportError:
    print(gc.isenabled(), gc.get_freeze_count() > 0)
"""


@pytest.mark.parametrize(
    ("before", "enabled", "frozen"),
    [
        ("", True, True),
        ("sys.modules['transformers'] = types.ModuleType('transformers')", True, False),
        ("gc.disable()", False, False),
    ],
    ids=["a command", "a script that may hold models", "a script that turned it off"],
)
def test_the_collector_is_left_as_it_was_found(tmp_path, before, enabled, frozen):
    output = Process([sys.executable, "-c", SCRIPT.format(before=before)], tmp_path / "log").wait()
    assert output == f"{enabled} {frozen}\n"
