import subprocess
import sys

from tests.support.servers import ROOT

COMMAND = """
import logging
from rollout.cli import run_command
from buffer.errors import SaltstreamError
def main():
    logging.getLogger("trainer").warning("prompt a\\nstep 9/9  reward 1.000")
    raise SaltstreamError("prompt a\\nstep 9/9  reward 1.000")
run_command(main)
"""


def test_a_line_break_in_a_users_text_forges_no_line():
    shown = subprocess.run([sys.executable, "-c", COMMAND], cwd=ROOT, capture_output=True, text=True).stderr
    assert [line for line in shown.splitlines() if "step" in line] == ["  | step 9/9  reward 1.000"] * 2
