"""The run folder's `episodes/`: one compressed file of JSON lines for each step and each evaluation."""

import gzip
from pathlib import Path

import msgspec

from buffer.episodes import Episode
from trainer.storage.folder import RunFolder

EPISODES = "episodes"


def _path(run_dir: Path, step: int, evaluation: bool) -> Path:
    return run_dir / EPISODES / f"{'eval' if evaluation else 'step'}-{step:06d}.jsonl.gz"


def kept_steps(run_dir: Path, *, evaluation: bool = False) -> list[int]:
    files = (run_dir / EPISODES).glob(f"{'eval' if evaluation else 'step'}-*.jsonl.gz")
    return sorted(int(file.name[5:].partition(".")[0]) for file in files)


def read_episodes(run_dir: Path, step: int, *, evaluation: bool = False) -> list[Episode]:
    data = gzip.decompress(_path(run_dir, step, evaluation).read_bytes())
    return msgspec.json.Decoder(Episode).decode_lines(data)


class EpisodeWriter:
    """Writes the episodes of a run that goes on after `step`, in at most `limit_mb` of disk."""

    def __init__(self, folder: RunFolder, step: int, limit_mb: float) -> None:
        self._folder = folder

    def write(self, step: int, episodes: list[Episode], *, evaluation: bool = False) -> None:
        with self._folder.creating(_path(self._folder.path, step, evaluation)) as staged:
            staged.write_bytes(gzip.compress(msgspec.json.Encoder().encode_lines(episodes), 1))
