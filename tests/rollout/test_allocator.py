"""What importing the model libraries does to the garbage collector, each time in a new process."""

import sys

import pytest

from tests.support.servers import Process

SCRIPT = """
import gc, sys, types
from rollout.model.allocator import importing_model_libraries
{before}
frozen = gc.get_freeze_count()
try:
    with importing_model_libraries():
        during = gc.isenabled()
        raise ImportError
except ImportError:
    print(during, gc.isenabled(), gc.get_freeze_count() > frozen)
"""


@pytest.mark.parametrize(
    ("before", "during", "after", "frozen"),
    [
        ("", False, True, True),
        ("sys.modules['transformers'] = types.ModuleType('transformers')", True, True, False),
        ("gc.disable()", False, False, False),
    ],
    ids=["a command", "a script that may hold models", "a script that turned it off"],
)
def test_the_collector_is_left_as_it_was_found(tmp_path, before, during, after, frozen):
    output = Process([sys.executable, "-c", SCRIPT.format(before=before)], tmp_path / "log").wait()
    assert output == f"{during} {after} {frozen}\n"


def test_a_file_that_users_code_opened_before_and_never_closed_is_still_written_at_exit(tmp_path):
    script = f"""
from rollout.model.allocator import importing_model_libraries
notes = open({str(tmp_path / "notes")!r}, "w")
def note(text):  # with the script's globals it forms a cycle, which only the collector frees
    notes.write(text)
with importing_model_libraries():
    pass
note("kept")
"""
    (tmp_path / "script.py").write_text(script)
    Process([sys.executable, tmp_path / "script.py"], tmp_path / "log").wait()
    assert (tmp_path / "notes").read_text() == "kept"
