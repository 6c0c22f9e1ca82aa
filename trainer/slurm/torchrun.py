"""torchrun as a task of a Slurm step. A signal is how such a step is usually ended, so that prints no traceback."""

import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException

if __name__ == "__main__":
    try:
        run.main([f"--node-rank={os.environ['SLURM_PROCID']}", *sys.argv[1:]])
    except SignalException:
        sys.exit(1)
