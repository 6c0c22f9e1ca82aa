"""`python -m trainer.episodes`, on a folder that is being written."""

import json
import os
import re
import subprocess
import sys

import msgspec
import pytest

from buffer.errors import ConfigError
from tests.support.servers import ROOT
from tests.trainer.run_folder.test_episodes import episode, fill, noise
from trainer import episodes
from trainer.run_folder.episode_files import EpisodeWriter
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import FORMAT, Identity
from trainer.run_folder.layout import IDENTITY

HOSTILE = "\x1b[2J\x07a\rb\x9b\x7f\u202e\n== Step 9 é"


@pytest.fixture
def folder(tmp_path):
    with (folder := RunFolder(tmp_path / "run")).owned(1):
        folder.write_text(IDENTITY, msgspec.json.encode(Identity(FORMAT, "id", {})).decode())
        yield folder


@pytest.fixture
def writer(folder):
    return EpisodeWriter(folder, 0, 10)


@pytest.fixture
def command(folder, monkeypatch, capsys):
    def command(*flags, code=0):
        monkeypatch.setattr(sys, "argv", ["episodes", str(folder.path), *flags])
        assert episodes.main() == code
        return capsys.readouterr().out

    return command


@pytest.fixture
def three_steps(writer):
    for step, scores in enumerate([{"a": 0.0, "b": -1.0}, {"a": 0.5, "b": 0.0}, {"a": 0.75}], 1):
        writer.write(step, [episode(step, task=task, reward=reward) for task, reward in scores.items()])
    writer.write(2, [episode(2, task="held")], evaluation=True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "3a"),
        ("--task b", "2b"),
        ("--step 1", "1a 1b"),
        ("--step 2 --worst 1", "2b"),
        ("--step 2 --worst 9", "2b 2a"),
        ("--worst 3", "1b 2b 1a"),
        ("--worst 1 --task a", "1a"),
        ("--eval", "2held"),
        ("--jsonl", "1a 1b 2a 2b 3a"),
        ("--jsonl --task b", "1b 2b"),
        ("--jsonl --step 1 --worst 1", "1b"),
        ("--jsonl --eval", "2held"),
    ],
)
def test_flags_choose_the_episodes(command, three_steps, flags, expected):
    output = command(*flags.split())
    if "--jsonl" in flags:
        found = [(line["step"], line["task"]) for line in map(json.loads, output.splitlines())]
    else:
        found = re.findall(r"(?m)^== Step (\d), .* task (\w+)$", output)
    assert [f"{step}{task}" for step, task in found] == expected.split()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 7", "It keeps 3, from step 1 to 3"),
        ("--step -1", "It keeps 3, from step 1 to 3"),
        ("--eval --step 1", "no evaluation of step 1"),
        ("--task c", "Set --task to one of: 'a', 'b'"),
    ],
)
def test_a_choice_of_nothing_says_what_there_is(command, three_steps, flags, message):
    with pytest.raises(ConfigError, match=message):
        command(*flags.split())


@pytest.mark.parametrize("flags", [[], ["--jsonl"], ["--step", "1"]])
def test_a_folder_without_episodes_says_why(command, folder, writer, flags):
    with pytest.raises(ConfigError, match=r"run.episodes_mb .* a release that kept none.* samples.jsonl"):
        command(*flags)
    fill(writer, [0], evaluation=True)
    with pytest.raises(ConfigError, match="Add --eval"):
        command(*flags)
    (folder.path / IDENTITY).unlink()
    with pytest.raises(ConfigError, match="not a run folder"):
        command(*flags)


def test_a_conversation_shows_every_part_of_its_messages(command, writer):
    messages = [
        {"role": "user", "content": "An example"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [{"name": "add"}]},
        {"role": "user", "content": [{"type": "text", "text": "Now you"}]},
        {"role": "assistant", "content": "add(2, 2)\n\nplease"},
        {"role": "tool", "name": "add", "content": "4"},
        {"role": "assistant", "content": "4"},
    ]
    scores = {"turn_rewards": [0.0, 1.0], "rewards": {"right": 1.0, "short": 0.25}, "metrics": {"calls": 1.0}}
    writer.write(1, [episode(1, messages=messages, **scores)])
    assert command().splitlines() == [
        "== Step 1, prompt 0, sample 0, task sums",
        "Reward 1 (right 1, short 0.25). Finish: done. Metrics: calls 1",
        "       user | An example",
        "  reasoning | Hm",
        "  assistant | ",
        '  tool call | {"name": "add"}',
        '       user | [{"type": "text", "text": "Now you"}]',
        "  assistant | add(2, 2)",
        "            | ",
        "            | please",
        "            = reward 0",
        "       tool | [add] 4",
        "  assistant | 4",
        "            = reward 1",
        "",
    ]


def test_escapes_stay_text_in_every_field(command, writer):
    message = dict.fromkeys(("role", "name", "content", "reasoning_content"), HOSTILE)
    names = {"task": HOSTILE, "prompt_id": HOSTILE, "rewards": {HOSTILE: 1.0}, "metrics": {HOSTILE: 1.0}}
    writer.write(1, [written := episode(1, messages=[message | {"tool_calls": [HOSTILE]}], **names)])
    text, line = command(), command("--jsonl")
    assert (text + line).replace("\n", "").isprintable() and "\n==" not in text
    assert r"| \x1b[2J\x07a\rb\x9b\x7f\u202e" in text and "| == Step 9 é" in text
    assert json.loads(line) == msgspec.to_builtins(written)


def test_a_damaged_or_dropped_step_hides_no_other(command, folder, writer, monkeypatch, caplog):
    fill(writer, [2, 3, 4])
    monkeypatch.setattr(episodes, "kept_steps", lambda *_, **__: [1, 2, 3, 4])  # 1 goes after it is listed
    assert len(command("--jsonl").splitlines()) == 3 and "dropped step 1" in caplog.text
    (folder.path / "episodes/step-000003.jsonl.zst").write_bytes(b"")
    assert [json.loads(line)["step"] for line in command("--jsonl", code=1).splitlines()] == [2, 4]
    assert "step-000003.jsonl.zst is damaged" in caplog.text


def test_it_loads_no_torch_prints_in_any_locale_and_is_quiet_on_a_closed_pipe(folder, writer):
    writer.write(1, [episode(1, noise(n, 100_000), "日本") for n in range(3)])
    arguments = [sys.executable, "-X", "importtime", "-m", "trainer.episodes", str(folder.path)]
    result = subprocess.run(
        ["sh", "-c", '"$@" | head -n 3', "sh", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "latin-1"},
    )
    assert result.stdout.endswith("user | \\u65e5\\u672c\n")
    assert all(line.startswith("import time:") for line in result.stderr.splitlines())
    assert "zstandard" in result.stderr and not re.search(r"(?m)\| +(torch|transformers)$", result.stderr)
