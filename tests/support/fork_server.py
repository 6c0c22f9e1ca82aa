"""Starts `python -m MODULE` as a fork of a process that has already imported torch and transformers.

Those imports are most of the time that a short run takes. The command is still a real process with a session of its
own, which imports Saltstream itself, starts its own children, receives signals and exits as Python normally does.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIBRARIES = ("torch", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama", "peft")

# No library acts on these variables while it is imported, so a fork may be given other values than the server has.
READ_LATER = ("AWS_", "PYTEST_", "TORCH_COMPILE_DISABLE", "TORCHINDUCTOR_CACHE_DIR", "VLLM_")


class ForkServer:
    """The server starts with the first fork, and exits when its input is closed."""

    def __init__(self, folder, environment):
        self._folder, self._environment, self._server = folder, environment, None

    def can_fork(self, environment):
        names = environment.keys() | self._environment.keys()
        return all(
            name.startswith(READ_LATER) or environment.get(name) == self._environment.get(name)
            for name in names
        )

    def fork(self, arguments, log, cwd, environment):
        self._server = self._server or subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=self._folder,
            env=self._environment,
            start_new_session=True,
        )
        report = Path(tempfile.mkdtemp(dir=self._folder), "report")
        report.touch()
        request = {
            "arguments": arguments,
            "log": log,
            "cwd": cwd,
            "environment": environment,
            "report": report,
        }
        self._server.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        self._server.stdin.flush()
        while not report.read_text():
            assert self._server.poll() is None, "The fork server has exited."
            time.sleep(0.01)
        return Fork(report)

    def stop(self):
        if self._server:
            self._server.communicate()


class Fork:
    """The part of `subprocess.Popen` that tests use. The report has the process id, and later the exit code."""

    def __init__(self, report):
        self._report, self.returncode = report, None
        self.pid = int(report.read_text().split()[0])

    def poll(self):
        for code in self._report.read_text().split()[1:]:
            self.returncode = int(code)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.pid, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def serve():
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    # The server never waits for its children, and this keeps them from staying behind as zombies.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request = json.loads(line)
            report = Path(request.pop("report"))
            # Only a parent can learn an exit code, so this process stays behind to wait for the command.
            if command := os.fork():
                code = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
                with report.open("a") as file:
                    file.write(f" {code}")
                os._exit(0)
            os.setsid()
            report.write_text(str(os.getpid()))
            return become(**request)


def become(arguments, log, cwd, environment):
    with open(os.devnull) as nothing, open(log, "w") as output:
        for file, descriptor in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[0], sys.argv[:] = cwd, arguments
    # Otherwise every fork would draw the same random numbers.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    serve()
