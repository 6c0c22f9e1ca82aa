"""How much more of the host's memory this process can take without being killed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """In bytes. A container or a Slurm job sees all of its host's memory, but a cgroup may allow it less."""
    return min([int(psutil.virtual_memory().available), *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """What is left under each limit on this process's cgroups and their ancestors. Cached files count as free."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            # Version 1 of cgroups names its controllers, and version 2 does not.
            limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            # A cgroup with no limit has no such file, or "max" in it.
            with suppress(OSError, ValueError):
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int(stat[used])
