"""A run's trained models: `final/`, and `final-step-N/` for each one that the run has trained on from."""

import logging
from itertools import count
from pathlib import Path

from buffer.errors import ConfigError
from trainer.run_folder import checkpoints
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import Identity
from trainer.run_folder.layout import CHECKPOINTS, FINAL

log = logging.getLogger(__name__)

EARLIER = f"{FINAL}-step-"


def trained_models(run_dir: Path) -> list[Path]:
    return [*run_dir.glob(FINAL), *sorted(run_dir.glob(f"{EARLIER}*"))]


def step_of(model: Path, run: Identity) -> int | None:
    """The step of one of `trained_models`, if it is known."""
    if model.name != FINAL:
        number = model.name.removeprefix(EARLIER).partition("-")[0]
        return int(number) if number.isdecimal() else None
    # An unfinished run can have a final/. Since format 3, that run was stopped during its last evaluation, so
    # final/ has the weights of its newest checkpoint. Before, it was being extended, and the step is not known.
    if run.finished_step is None and run.format >= 3:
        return checkpoints.newest_step(model.parent)
    return run.finished_step


def refuse_to_start_again(run_dir: Path) -> None:
    """Refuse a trained run that has lost its checkpoints. It would start from scratch and replace its records."""
    if (models := trained_models(run_dir)) and not checkpoints.saved(run_dir):
        raise ConfigError(
            f"The run in {run_dir} has a trained model, and no checkpoint to go on from. Restore its "
            f"{CHECKPOINTS}/. Or train on from that model in a new run: set model.name = {models[0]} and "
            "another run.name, or another run.dir if that is set."
        )


def set_aside(folder: RunFolder, step: int | None) -> None:
    """Rename `final/`, which holds the model of `step`, with all that the user has put there."""
    name = f"{EARLIER}{'unknown' if step is None else step}"
    places = (folder.path / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    place = next(place for place in places if not place.exists())
    folder.check_owner()
    with folder.writing(place):
        (folder.path / FINAL).rename(place)
    log.info(f"The model that was in {FINAL}/ is kept in {place}")
