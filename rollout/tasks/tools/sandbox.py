"""Runs a model's Python under bubblewrap: no network, none of the user's files, and limits on what it may use."""

import json
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from rollout.errors import EpisodeError

LOOK_SECONDS = 0.2  # between looks at what a running program has used
MOST_PROCESSES = 32
_FOLDER = "/tmp"  # its working folder
_SHARED_BYTES = 2**24  # in /dev/shm, which multiprocessing needs
# The programs and libraries. Other folders in /usr may hold the user's project, as /usr/src/app often does.
_SYSTEM = (
    "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/share/zoneinfo /etc/ld.so.cache /etc/alternatives"
)


@dataclass(frozen=True)
class Outcome:
    output: str  # the standard output and error as they came, and then the limit, if one ended the program
    exit_code: int | None  # None if a limit ended it

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


class Sandbox:
    """Each program starts in an empty folder, with this Python's standard library. Nothing is kept between two.

    `seconds` limits the time that it computes, and the time that it sleeps. Waiting for a core counts as neither, so a
    right answer does not run out of time on a busy machine. `memory_mb` limits its processes together, and its files.
    """

    def __init__(self, seconds: float = 10.0, memory_mb: int = 512, output_bytes: int = 16_384) -> None:
        if not min(seconds, memory_mb, output_bytes) > 0:
            raise ValueError("A sandbox's seconds, memory_mb and output_bytes must all be above 0")
        self._seconds, self._memory, self._output_bytes = seconds, int(memory_mb * 2**20), output_bytes
        if not (bwrap := shutil.which("bwrap")):
            raise EpisodeError(
                "rollout.Sandbox needs bubblewrap, on Linux. Install it, as by: apt install bubblewrap"
            )
        self._bwrap = bwrap
        if not (trial := self.run("")).ok:
            raise EpisodeError(
                f"Python does not start in the sandbox. Are its limits too low? {trial.output}"
            )

    def python(self, code: str) -> str:
        """Run a Python program, and return what it prints. It has no network, and nothing is kept between runs."""
        outcome = self.run(code)
        return outcome.output + (f"\n[Exit code {outcome.exit_code}]" if outcome.exit_code else "")

    def run(self, code: str, files: Mapping[str, str] | None = None) -> Outcome:
        """Run `code` as main.py, beside `files`, which are texts by their relative paths."""
        with ExitStack() as stack:

            def in_memory(text: str) -> int:
                stack.callback(os.close, descriptor := os.memfd_create("sandbox"))
                os.pwrite(descriptor, text.encode(errors="replace"), 0)
                return descriptor

            given = {
                _inside(name): in_memory(text) for name, text in {**(files or {}), "main.py": code}.items()
            }
            if clash := next((path for path in given if given.keys() & set(path.parents)), None):
                raise ValueError(f"{clash} is inside something that is a file, and not a folder")
            status = in_memory("")
            process = subprocess.Popen(
                self._command(given, status),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[status, *given.values()],
                env={},
            )
            stack.enter_context(process)
            stack.callback(process.kill)  # which ends all that is inside
            output, limit = self._watch(process)
            text = output[: self._output_bytes].decode(errors="replace")
            if limit:
                return Outcome(f"{text}\n[Stopped: the program {limit}]", None)
            # Bubblewrap writes an exit code here only if the program has run, so its own failure is never the model's.
            for line in os.pread(status, 2**16, 0).splitlines():
                if "exit-code" in (report := json.loads(line)):
                    return Outcome(text, report["exit-code"])
        raise EpisodeError(
            f"Bubblewrap could not make a sandbox. It needs user namespaces to be allowed. {text}"
        )

    def _command(self, files: dict[PurePosixPath, int], status: int) -> list[str]:
        python = Path(sys.executable).resolve()
        readable = [*_SYSTEM.split(), str(python), str(Path(sys.base_prefix, sys.platlibdir).resolve())]
        # Installed packages may hold a task's answers, so they are covered with empty folders.
        packages = [found for path in readable for found in Path(path).glob("python3*/*-packages")]
        options = [
            "--unshare-all --die-with-parent --new-session --cap-drop ALL --proc /proc --dev /dev",
            "--setenv MALLOC_ARENA_MAX 1",  # or each thread would reserve 64 MB of the limit
            f"--json-status-fd {status} --size {self._memory} --tmpfs {_FOLDER} --chdir {_FOLDER}",
            f"--size {_SHARED_BYTES} --tmpfs /dev/shm",
        ]
        return [
            self._bwrap,
            *" ".join(options).split(),
            *(word for path in readable for word in ("--ro-bind-try", path, path)),
            *(word for path, descriptor in files.items() for word in ("--file", str(descriptor), str(path))),
            *(word for path in map(str, packages) for word in ("--tmpfs", path, "--remount-ro", path)),
            *("--remount-ro", "/dev", "--remount-ro", "/proc", "--remount-ro", "/"),
            *("/usr/bin/prlimit", f"--as={self._memory}", "--core=0"),
            *(str(python), "-E", "-s", "-B", "-u", "-X", "utf8", "main.py"),
        ]

    def _watch(self, process: "subprocess.Popen[bytes]") -> tuple[bytes, str]:
        """Returns the output when the program ends, or with the limit that it has passed."""
        assert process.stdout is not None
        output, pipe, asleep = b"", process.stdout.fileno(), 0.0
        next_look = time.monotonic() + LOOK_SECONDS
        while True:
            if select.select([pipe], [], [], max(0, next_look - time.monotonic()))[0]:
                if not (chunk := os.read(pipe, 2**16)):  # bubblewrap itself holds the pipe until the end
                    process.wait()
                    return output, ""
                if len(output := output + chunk) > self._output_bytes:
                    return output, f"printed more than {self._output_bytes:,} bytes"
            if time.monotonic() >= next_look:
                count, memory, computed, is_asleep = _usage(process.pid)
                asleep += LOOK_SECONDS * is_asleep
                next_look = time.monotonic() + LOOK_SECONDS
                if max(computed, asleep) > self._seconds:
                    return output, f"took longer than {self._seconds:g} s"
                if count > MOST_PROCESSES:
                    return output, f"started more than {MOST_PROCESSES} processes"
                if memory > self._memory:
                    return output, f"used more than {self._memory // 2**20} MB"


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if (
        path.is_absolute()
        or ".." in path.parts
        or not path.parts
        or not name.isprintable()
        or len(name.encode()) > 255
    ):
        raise ValueError(f"A file needs a short relative path such as a/b.py, not {name!r:.80}")
    return _FOLDER / path


def _usage(pid: int) -> tuple[int, int, float, bool]:
    """Of the processes below `pid`: their number, memory and CPU seconds, and whether all are asleep."""
    count, memory, computed, asleep = 0, 0, 0.0, True
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error, OSError), process.oneshot():
            # PSS divides each shared page among the processes that have it.
            count, memory = count + 1, memory + process.memory_full_info().pss
            times = process.cpu_times()
            computed += times.user + times.system + times.children_user + times.children_system
            # In a thread's stat file the state follows its name, and is R if it could run, or D if it waits for a disk.
            threads = Path(f"/proc/{process.pid}/task").glob("*/stat")
            asleep &= all(stat.read_bytes().rpartition(b") ")[2][:1] not in b"RD" for stat in threads)
    return count, memory, computed, asleep and count > 0
