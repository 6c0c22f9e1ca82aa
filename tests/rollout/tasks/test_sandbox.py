"""The sandbox, under real bubblewrap. It is only ever pointed at files and sockets that a test has made."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout import Sandbox, Tools
from rollout.errors import EpisodeError
from tests.support.scripted import calling, play_each, results
from tests.support.servers import alive, running, wait_until
from tests.support.templates import chat_for, tokenizer_for

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("sandbox")]


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(seconds=1, memory_mb=128, output_bytes=1000)


def __getattr__(name):
    if name != "task":
        raise AttributeError(name)
    return Tools([Sandbox().python], lambda completion: 1.0)


async def test_it_is_a_ready_tool(tmp_path):
    replies = [
        calling("python", code="import json, sqlite3; print('é', 6 * 7)"),
        calling("python", code="1 / 0"),
        "42",
    ]
    group = await play_each(tmp_path, chat_for(tokenizer_for("qwen2_5")), f"{__name__}:task", [replies])
    printed, failed = results(group.trajectories[0])
    assert printed == "é 42\n" and "ZeroDivisionError" in failed and failed.endswith("[Exit code 1]")


def test_a_program_has_its_files_and_nothing_of_ours(sandbox, tmp_path, monkeypatch):
    assert sandbox.run("import a.b; open('new', 'w'); print(a.b.x)", {"a/b.py": "x = 1"}).output == "1\n"
    (tmp_path / "secret").write_text("s")
    monkeypatch.setenv("A_SECRET", "s")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for code, error in {
            "open('new')": "FileNotFoundError",
            f"open({str(tmp_path / 'secret')!r})": "FileNotFoundError",
            "import os; os.environ['A_SECRET']": "KeyError",
            "open('/new', 'w')": "Read-only",
            "open('/dev/new', 'w')": "Read-only",
            "import os; os.listdir('/usr/src')": "FileNotFoundError",
            f"import socket; socket.create_connection({listener.getsockname()})": "ConnectionRefusedError",
        }.items():
            outcome = sandbox.run(code)
            assert not outcome.ok and error in outcome.output
    with pytest.raises(ValueError, match="relative path"):
        sandbox.run("", {"../a": ""})
    with pytest.raises(ValueError, match="is a file"):
        sandbox.run("", {"a": "", "a/b": ""})
    assert sandbox.run("import threading; threading.Thread(target=print).start(); exit()").ok
    assert sandbox.run("import glob; print(glob.glob('/usr/lib/python3*/*-packages/*'))").output == "[]\n"


def test_processes_may_share_memory_and_it_counts_once():
    pool = "import multiprocessing as m, time; x = b'x' * 2**25; print(m.Pool(4).map(time.sleep, [0.5] * 4))"
    assert Sandbox(seconds=3, memory_mb=140).run(pool).output == "[None, None, None, None]\n"


FORK = "import os, time\nfor _ in range({}):\n    if not os.fork():\n        {}\n        time.sleep(60)\ntime.sleep(60)"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("while True: pass", "took longer than 1 s"),
        ("import os, time; os.close(1); os.close(2); time.sleep(60)", "took longer than 1 s"),
        ("while True: print('x' * 99)", "printed more than 1,000 bytes"),
        ("x = bytearray(2**30)", "MemoryError"),
        ("import mmap; mmap.mmap(-1, 2**30)", "Cannot allocate"),
        (FORK.format(3, "x = b'x' * 2**26"), "used more than 128 MB"),
        (
            FORK.format(
                3, "import mmap; x = mmap.mmap(-1, 2**26); [x.write(bytes(2**20)) for _ in range(64)]"
            ),
            "used more than",
        ),
        (FORK.format(40, "pass"), "started more than 32 processes"),
        ("f = open('big', 'wb')\nfor _ in range(200): f.write(bytes(2**20))", "No space left"),
    ],
)
def test_each_limit_ends_the_program_and_all_that_it_started(sandbox, code, said):
    outcome = sandbox.run(code)
    assert not outcome.ok and said in outcome.output and len(outcome.output) < 1100
    wait_until(lambda: not running("utf8 main.py"), 5, "the program to end")


def test_a_right_answer_does_not_run_out_of_time_on_a_busy_machine(sandbox):
    code = "import threading, time\ndef main():\n    while time.process_time() < 0.4: pass\n"
    code += "threading.Thread(target=main).start()"
    with ThreadPoolExecutor(16) as pool:
        assert all(outcome.ok for outcome in pool.map(sandbox.run, [code] * 16))


def test_a_program_ends_with_the_process_that_ran_it():
    code = "from rollout import Sandbox; box = Sandbox(60); print(flush=True); box.run('import time; time.sleep(60)')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        inside = wait_until(lambda: len(found := running("utf8 main.py")) == 3 and found)
        caller.kill()
    wait_until(lambda: not alive(inside), 5)


def test_without_a_working_bubblewrap_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EpisodeError, match="needs bubblewrap"):
        Sandbox()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permissions to create new namespace; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(EpisodeError, match="could not make a sandbox.*No permissions"):
        Sandbox()
