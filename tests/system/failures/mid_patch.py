"""`python -m tests.system.failures.mid_patch MODULE ...` runs that command, and can kill it half-way through a patch.

That happens when a file with the module's name appears in the working directory.
"""

import os
import runpy
import signal
import sys
from pathlib import Path

from rollout.model.weights import memory, patches


def die_if_told(do_half):
    if trigger.exists():
        do_half()
        trigger.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def apply(writes, weight_named, whole=memory.write):
    die_if_told(lambda: whole(writes[: len(writes) // 2], weight_named))
    whole(writes, weight_named)


def save(patch, folder, rank, whole=patches.PatchWriter.write):
    whole(patch, folder, rank)
    (file,) = patches.patch_files(folder)
    die_if_told(lambda: os.truncate(file, file.stat().st_size // 2))


if __name__ == "__main__":
    del sys.argv[0]
    trigger = Path(sys.argv[0])
    memory.write, patches.PatchWriter.write = apply, save
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
