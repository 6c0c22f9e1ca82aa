"""`episodes/`: its bound, what a resume drops, and files that are missing or damaged."""

import logging
import os
import random

import pytest

from buffer.errors import SaltstreamError
from buffer.messages import Episode
from trainer.run_folder.episode_files import EpisodeWriter, NotKept, kept_steps, read_episodes
from trainer.run_folder.folder import RunFolder


def noise(seed, size):
    """Text that compresses to about `size` bytes."""
    return random.Random(seed).randbytes(size).hex()


def episode(step, reply="Four.", prompt="Two and two?", **changes):
    fields = {
        "step": step,
        "prompt_id": "0",
        "task": "sums",
        "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}],
        "reward": 1.0,
        "rewards": {},
        "turn_rewards": [1.0],
        "metrics": {},
        "finish": "done",
    }
    return Episode(**fields | changes)


@pytest.fixture
def folder(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainer")
    with (folder := RunFolder(tmp_path / "run")).owned(1):
        yield folder


def fill(writer, steps, evaluation=False):
    """Each takes a little over 10 kB."""
    for step in steps:
        writer.write(step, [episode(step, noise(step, 10_000))], evaluation=evaluation)


def used(folder):
    return sum(path.stat().st_size for path in folder.path.glob("episodes/*"))


def kept(folder):
    return kept_steps(folder.path), kept_steps(folder.path, evaluation=True)


def test_episodes_come_back_as_written(folder):
    written = [episode(1, 'é\u2028\n"\x00\x1b', rewards={"a": 0.1}), episode(1, metrics={"n": 2.0}, sample=1)]
    writer = EpisodeWriter(folder, 0, 1)
    writer.write(1, written)
    writer.write(1, written[:1], evaluation=True)
    writer.write(1_000_000, [])
    assert read_episodes(folder.path, 1) == written
    assert read_episodes(folder.path, 1, evaluation=True) == written[:1]
    assert read_episodes(folder.path, 1_000_000) == [] and kept(folder) == ([1, 1_000_000], [1])


def test_a_groups_prompt_is_stored_once_even_between_long_replies(folder):
    words = [noise(seed, 3) for seed in range(5000)]

    def text(seed, count):
        return " ".join(random.Random(seed).choices(words, k=count))

    writer, prompt = EpisodeWriter(folder, 0, 100), text(-99, 10_000)
    for step, prompts in enumerate([[prompt] * 8, [prompt] + [""] * 7], 1):
        writer.write(step, [episode(1, text(n, 30_000), prompt) for n, prompt in enumerate(prompts)])
    repeated, once = (path.stat().st_size for path in sorted(folder.path.glob("episodes/*")))
    assert repeated < 1.05 * once


def test_the_oldest_make_room_and_that_is_said_once(folder, caplog):
    writer = EpisodeWriter(folder, 0, 0.04)
    fill(writer, [0], evaluation=True)
    fill(writer, [1, 2])
    assert not caplog.messages
    for step in range(3, 9):
        fill(writer, [step])
        assert used(folder) <= 40_000
    fill(writer, [8], evaluation=True)
    assert kept(folder) == ([7, 8], [8])
    (message,) = caplog.messages
    assert "run.episodes_mb = 0.04" in message


def test_a_step_touches_no_file_but_its_own_and_those_that_make_room(folder, monkeypatch):
    writer = EpisodeWriter(folder, 0, 0.3)
    fill(writer, range(1, 40))
    touched = set()

    def spy(function):
        return lambda path, *args, **more: touched.add(str(path)) or function(path, *args, **more)

    for name in ("stat", "listdir", "scandir"):
        monkeypatch.setattr(os, name, spy(getattr(os, name)))
    monkeypatch.setattr("trainer.run_folder.episode_files._kept", None)
    fill(writer, [40])
    assert read_episodes(folder.path, 40)
    assert 1 <= sum(".zst" in path for path in touched) <= 3


def test_a_step_larger_than_the_bound_costs_no_other_step(folder, caplog):
    writer = EpisodeWriter(folder, 0, 0.03)
    fill(writer, [1])
    for step in (2, 3):
        writer.write(step, [episode(step, noise(step, 50_000))])
    fill(writer, [4])
    assert kept(folder) == ([1, 4], [])
    (message,) = caplog.messages
    assert "step 2 alone" in message and "run.episodes_mb" in message


def test_a_bound_of_zero_keeps_none_in_silence(folder, caplog):
    fill(EpisodeWriter(folder, 0, 0), [1, 2])
    assert not (folder.path / "episodes").exists() and not caplog.messages


@pytest.mark.parametrize(
    ("step", "limit_mb", "left"),
    [
        (4, 1, ([1, 2, 3, 4], [0, 2, 4])),
        (2, 1, ([1, 2], [0, 2])),
        (0, 1, ([], [])),  # as in eval.jsonl, the first evaluation is played again
        (4, 0.03, ([4], [4])),
        (2, 0.03, ([2], [2])),  # what was rolled back takes no room from the rest
        (4, 0, ([], [])),
    ],
)
def test_a_resume_drops_what_it_rolls_back_and_counts_the_rest(folder, step, limit_mb, left):
    writer = EpisodeWriter(folder, 0, 1)
    fill(writer, [1, 2, 3, 4])
    fill(writer, [0, 2, 4], evaluation=True)
    for name in ("notes.txt", "step-000009 copy.jsonl.zst", "step-9.jsonl.zst", "._step-000009.jsonl.zst"):
        (folder.path / "episodes" / name).touch()
    EpisodeWriter(folder, step, limit_mb)
    assert kept(folder) == left and len(os.listdir(folder.path / "episodes")) == 4 + sum(map(len, left))


def test_a_file_written_twice_or_deleted_by_the_user_is_counted_once(folder):
    writer = EpisodeWriter(folder, 0, 0.04)
    fill(writer, [1, 2])
    fill(writer, [2, 2, 2], evaluation=True)
    assert kept(folder) == ([1, 2], [2])
    (folder.path / "episodes/step-000001.jsonl.zst").unlink()
    fill(writer, [3])
    assert kept(folder) == ([2, 3], [2])


def test_a_write_that_is_cut_short_leaves_no_file_and_can_be_repeated(folder, monkeypatch):
    def fail(descriptor):
        assert kept(folder) == ([1], [])  # which is all that a kill at this point would leave
        raise OSError(28, "No space left on device")

    writer = EpisodeWriter(folder, 0, 0.03)
    fill(writer, [1])
    with monkeypatch.context() as patch, pytest.raises(SaltstreamError, match="The disk is full"):
        patch.setattr(os, "fsync", fail)
        fill(writer, [2])
    fill(writer, [2])
    assert kept(folder) == ([1, 2], [])


def test_any_damage_is_found_and_names_the_file(folder):
    written = [episode(1)]
    EpisodeWriter(folder, 0, 1).write(1, written)
    path = folder.path / "episodes/step-000001.jsonl.zst"
    good = path.read_bytes()
    cut = [good[:length] for length in range(len(good))]
    flipped = [good[:at] + bytes([good[at] ^ 0xFF]) + good[at + 1 :] for at in range(len(good))]
    for damaged in cut + flipped:
        path.write_bytes(damaged)
        with pytest.raises(SaltstreamError, match=r"step-000001.jsonl.zst is damaged"):
            read_episodes(folder.path, 1)
    fill(EpisodeWriter(folder, 1, 1), [2])
    assert read_episodes(folder.path, 2)


def test_a_missing_step_names_those_that_are_kept(folder):
    fill(EpisodeWriter(folder, 0, 1), [3, 4, 5])
    with pytest.raises(NotKept, match=r"of step 1. It keeps 3, from step 3 to 5"):
        read_episodes(folder.path, 1)
    with pytest.raises(NotKept, match=r"no evaluation of step 3. It keeps none"):
        read_episodes(folder.path, 3, evaluation=True)
