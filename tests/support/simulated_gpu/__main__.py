"""Runs Python with the given arguments on a real GPU if there is one, and else on the simulated one."""

import os
import sys
from pathlib import Path

import torch

from tests.support.simulated_gpu import activation, shim

if __name__ == "__main__":
    environment = dict(os.environ)
    if not torch.cuda.is_available():
        if torch.backends.cuda.is_built():
            sys.exit("error: There is no GPU, and the simulated one needs a CPU build of torch. Install one.")
        shim.build(Path(torch.__file__).parent)
        environment |= activation.environment()
        print("There is no GPU, so a simulated one is used.", file=sys.stderr, flush=True)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
