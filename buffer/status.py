"""`python -m buffer.status` hands its process over to trainer/status/.

The command reads the run folder as well as Redis. Only the trainer knows that folder, and this package
does not import the trainer.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # -P leaves the current folder off the path, where a user's own trainer.py would be taken for our package.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    os.execve(
        sys.executable,
        [sys.executable, "-P", "-m", "trainer.status", *sys.argv[1:]],
        os.environ | {"PYTHONPATH": path},
    )
