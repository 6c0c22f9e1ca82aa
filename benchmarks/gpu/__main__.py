"""The code is in timing.py, because a new process cannot import functions from a package's `__main__`."""

from benchmarks.gpu.timing import main
from rollout.cli import run_command

if __name__ == "__main__":
    run_command(main)
