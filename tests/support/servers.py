"""Real servers and commands, as child processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from trainer.launch.redis_server import find_server

ROOT = Path(__file__).resolve().parents[2]
VLLM_PYTHON = Path(os.environ.get("SALTSTREAM_VLLM_PYTHON", ROOT / ".venv-vllm/bin/python"))
# Even in eager mode vLLM compiles a few functions of its sampler, which takes half as long as its start.
# Only the server that the tests share does that.
NO_COMPILING = {"TORCH_COMPILE_DISABLE": "1"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def alive(pids):
    """Asking each process in turn would fail if one ended between two questions."""
    return [p.pid for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]


def running(text):
    """The live processes with `text` in their command line. They need not be our children, since orphans count most."""
    return [p.pid for p in psutil.process_iter(["cmdline"]) if text in " ".join(p.info["cmdline"] or ())]


def wait_until(condition, seconds=90, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def child_environment(**changes):
    """A variable given as None is unset."""
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": python_path, "OMP_NUM_THREADS": "1", **changes}
    return {name: value for name, value in variables.items() if value is not None}


class Process:
    """Its output goes to a file, and it has a process group of its own."""

    def __init__(self, command, log, cwd=None, fork_server=None, **environment):
        self.log = Path(log)
        command, cwd = [str(part) for part in command], cwd or self.log.parent
        variables = child_environment(**environment)
        with self.log.open("wb") as output:
            if fork_server and fork_server.can_fork(variables):
                assert command[:2] == [sys.executable, "-m"]
                self.popen = fork_server.fork(command[2:], self.log, cwd, variables)
            else:
                self.popen = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    cwd=cwd,
                    env=variables,
                    start_new_session=True,
                )

    @classmethod
    def module(cls, module, *arguments, log, **options):
        return cls([sys.executable, "-m", module, *arguments], log, **options)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, code=0, seconds=180):
        """Returns its output, once it has exited with `code`."""
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        assert self.popen.returncode == code, f"exit code {self.popen.returncode}:\n{self.output[-4000:]}"
        return self.output

    def kill(self):
        if self.running:
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class RedisServer:
    def __init__(self, folder, *flags):
        self.folder, self.flags, self.port = Path(folder), flags, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True, retry=None)
        self.start()

    def start(self):
        command = [find_server(), "--bind", "127.0.0.1", "--port", self.port, "--save", "", *self.flags]
        self.process = Process(command, self.folder / f"redis-{self.port}.log")
        wait_until(lambda: "Ready to accept" in self.process.output, what="Redis")

    def stop(self):
        self.process.kill()

    def entries(self, run, stream):
        return [fields for _, fields in self.client.xrange(f"saltstream:{run}:{stream}")]


class VllmServer:
    """A missing vLLM is a failure, never a skip."""

    def __init__(self, model, folder, *flags, module="rollout.vllm_server", **environment):
        assert VLLM_PYTHON.exists(), "run `make setup-vllm` first"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [VLLM_PYTHON, "-m", module, model, "--port", self.port, *flags]
        self._log = Path(folder) / f"vllm-{self.port}.log"
        self._environment = {"VLLM_CPU_KVCACHE_SPACE": "1", **environment}
        self.launch()

    def launch(self):
        self.process = Process(self._command, self._log, **self._environment)

    def ready(self):
        def healthy():
            assert self.process.running, self.process.output[-4000:]
            with suppress(OSError):
                return self.http("GET", "/health") is not None

        wait_until(healthy, 280, "vLLM")
        return self

    def http(self, method, path):
        with urllib.request.urlopen(
            urllib.request.Request(self.url + path, method=method), timeout=30
        ) as reply:
            return reply.read().decode()

    def stop(self):
        self.process.kill()


def torchrun(ranks, module, *arguments, restarts=0):
    """The arguments for `python -m torch.distributed.run`, on loopback."""
    launch = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["torch.distributed.run", *launch, "--max-restarts", restarts, "-m", module, *arguments]
