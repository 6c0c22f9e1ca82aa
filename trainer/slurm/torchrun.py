"""torchrun as a task of a Slurm step. It prints no traceback after a signal, or after a rank has said why it failed."""

import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

if __name__ == "__main__":
    try:
        run.main([f"--node-rank={os.environ['SLURM_PROCID']}", *sys.argv[1:]])
    except (SignalException, ChildFailedError):
        sys.exit(1)
