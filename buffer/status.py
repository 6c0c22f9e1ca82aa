"""`python -m buffer.status` hands its process over to trainer/status/.

The command reads the run folder as well as Redis. Only the trainer knows that folder, and this package
does not import the trainer.
"""

import os
import sys

if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "trainer.status", *sys.argv[1:]])
