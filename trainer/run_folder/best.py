"""`best/`: the weights whose evaluation scored best, with a `best.json` that says when and how.

That file alone decides what a later evaluation must beat. So a resume that goes back to an earlier checkpoint keeps
the best model, although it forgets that model's step.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from buffer.errors import ConfigError
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import BEST

log = logging.getLogger(__name__)

NOTE = "best.json"
_NEXT = ".best-next"  # a whole model, which is about to replace best/
_LOWER_IS_BETTER = ("loss", "truncated_fraction", "unfinished_fraction", "unscored_fraction")


class Best(Struct, frozen=True):
    step: int
    figure: str
    value: float
    conditions: str  # a hash of the evaluation's rows and settings


def read_best(model: Path) -> Best | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((model / NOTE).read_bytes(), type=Best)
    return None


class BestModel:
    def __init__(self, folder: RunFolder, figure: str, conditions: str) -> None:
        self._folder, self._figure, self._conditions = folder, figure, conditions
        self._path = folder.path / BEST
        if (folder.path / _NEXT).exists():
            self._swap_in()
        best = read_best(self._path)
        self._best = best if best and (best.figure, best.conditions) == (figure, conditions) else None

    def consider(self, result: dict[str, Any], save: Callable[[Path], None]) -> None:
        """Have `save` write the weights if this evaluation beats all before it. Of equal ones, the first stays."""
        figures = [name for name in result if f"stderr/{name}" in result]
        if self._figure not in figures and not self._best:
            raise ConfigError(
                f"trainer.keep_best = {self._figure!r} is no figure of the evaluation. Use: {', '.join(figures)}."
            )
        value, sign = result.get(self._figure, math.nan), -1 if self._figure in _LOWER_IS_BETTER else 1
        if not sign * value > (sign * self._best.value if self._best else -math.inf):
            return
        if self._path.exists() and not self._best:
            self._set_aside(read_best(self._path))
        best = Best(result["step"], self._figure, value, self._conditions)
        with self._folder.creating(self._folder.path / _NEXT, durable=True) as staged:
            save(staged)
            (staged / NOTE).write_bytes(msgspec.json.encode(best) + b"\n")
        self._swap_in()
        self._best = best
        log.info(
            f"The weights of step {best.step} are the best so far, with {best.figure} {value:.4g}: see {BEST}/"
        )

    def _swap_in(self) -> None:
        """A kill at any point leaves a whole model under one name or the other."""
        self._folder.discard_any(BEST)
        with self._folder.writing(self._path):
            (self._folder.path / _NEXT).rename(self._path)

    def _set_aside(self, best: Best | None) -> None:
        name = f"{BEST}-step-{best.step if best else 'unknown'}"
        places = (self._folder.path / (f"{name}-{number}" if number > 1 else name) for number in count(1))
        place = next(place for place in places if not place.exists())
        self._folder.check_owner()
        with self._folder.writing(place):
            self._path.rename(place)
        log.info(f"The model in {BEST}/ was chosen by another evaluation or figure, so it is kept in {place}")
