"""The run folder's `episodes/`: one compressed file of JSON lines for each step and each evaluation."""

import logging
import re
from collections import OrderedDict
from pathlib import Path

import msgspec
import zstandard

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Episode
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import EPISODES
from trainer.run_folder.records import survives

log = logging.getLogger(__name__)

_NAME = re.compile(r"(step|eval)-([0-9]{6}|[1-9][0-9]{6,})\.jsonl\.zst")

# The episodes of a group all have the same prompt, with a long reply between one copy and the next. At this level
# Zstandard looks 2 MB back for repeats, so it stores the prompt once. Gzip would look back only 32 kB.
_LEVEL = 3


class NotKept(ConfigError):
    """The run has no episodes of this step. A live run may delete a step's episodes at any time, to make room."""


def _path(run_dir: Path, step: int, evaluation: bool) -> Path:
    return run_dir / EPISODES / f"{'eval' if evaluation else 'step'}-{step:06d}.jsonl.zst"


def _kept(run_dir: Path) -> list[tuple[int, bool]]:
    """The step of each file, and whether it is an evaluation's. Oldest first."""
    try:
        names = [_NAME.fullmatch(path.name) for path in (run_dir / EPISODES).iterdir()]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise SaltstreamError(f"Cannot read {run_dir / EPISODES}: {error.strerror}. Correct that.") from None
    return sorted((int(name[2]), name[1] == "eval") for name in names if name)


def kept_steps(run_dir: Path, *, evaluation: bool = False) -> list[int]:
    return [step for step, is_evaluation in _kept(run_dir) if is_evaluation == evaluation]


def read_episodes(run_dir: Path, step: int, *, evaluation: bool = False) -> list[Episode]:
    """Reads only that step's file. Raises `NotKept` if there is none, and `SaltstreamError` if it is damaged."""
    path = _path(run_dir, step, evaluation)
    try:
        # Unlike `zstandard.decompress`, this does not allocate whatever size a damaged header claims.
        stream = zstandard.ZstdDecompressor().decompressobj()
        data = stream.decompress(path.read_bytes())
        if not stream.eof:
            raise ValueError("it ends too early")
        return msgspec.json.Decoder(Episode).decode_lines(data)
    except FileNotFoundError:
        kept = kept_steps(run_dir, evaluation=evaluation)
        others = f"It keeps {len(kept)}, from step {kept[0]} to {kept[-1]}" if kept else "It keeps none"
        what = "evaluation" if evaluation else "training episodes"
        raise NotKept(f"{run_dir} has no {what} of step {step}. {others}.") from None
    except OSError as error:
        raise SaltstreamError(f"Cannot read {path}: {error.strerror}. Correct that.") from None
    except (zstandard.ZstdError, msgspec.DecodeError, ValueError) as error:
        raise SaltstreamError(
            f"{path} is damaged ({error}). Restore or delete it. Other steps and resuming do not need it."
        ) from None


class EpisodeWriter:
    """Writes the episodes of a run that goes on after `step`, in at most `limit_mb` of disk.

    It lists the folder once, and keeps count from then on, so a step costs no more in a long run.
    """

    def __init__(self, folder: RunFolder, step: int, limit_mb: float) -> None:
        self._folder = folder
        self._limit = limit_mb * 1e6
        self._setting = f"run.episodes_mb = {limit_mb:g}"
        self._sizes: OrderedDict[Path, int] = OrderedDict()  # oldest first
        self._said_full = self._said_too_large = False
        for at, evaluation in _kept(folder.path):
            path = _path(folder.path, at, evaluation)
            if survives(at, step):
                with folder.writing(path):
                    self._sizes[path] = path.stat().st_size
            else:
                folder.discard(path)
        self._used = sum(self._sizes.values())
        self._make_room(0)

    def write(self, step: int, episodes: list[Episode], *, evaluation: bool = False) -> None:
        if not self._limit:
            return
        lines = msgspec.json.Encoder().encode_lines(episodes)
        data = zstandard.ZstdCompressor(_LEVEL, write_checksum=True).compress(lines)
        path = _path(self._folder.path, step, evaluation)
        # If the trainer was killed after writing an evaluation's episodes and before its line in eval.jsonl, the
        # evaluation is played again.
        if path in self._sizes:
            self._drop(path)
        if len(data) > self._limit:
            if not self._said_too_large:
                log.warning(
                    f"The episodes of step {step} alone take {len(data) / 1e6:.3g} MB, and {self._setting}. "
                    "Steps that large are not kept. Raise it to keep them"
                )
            self._said_too_large = True
            return
        self._make_room(len(data))
        with self._folder.creating(path, durable=True) as staged:
            staged.write_bytes(data)
        self._sizes[path] = len(data)
        self._used += len(data)

    def _make_room(self, size: int) -> None:
        while self._used + size > self._limit:
            if not self._said_full:
                log.info(f"Episodes have filled {self._setting}, so the oldest go. Raise it to keep more")
            self._said_full = True
            self._drop(next(iter(self._sizes)))

    def _drop(self, path: Path) -> None:
        # The user may have deleted the file to free space.
        if path.exists():
            self._folder.discard(path)
        self._used -= self._sizes.pop(path)
