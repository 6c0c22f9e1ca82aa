"""Finds the weights that a name stands for: a model's, an adapter's, a checkpoint's or a run's."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from buffer.errors import ConfigError
from rollout.weights.files import ADAPTER_CONFIG, is_adapter
from trainer.settings import LoraSettings
from trainer.storage import checkpoints
from trainer.storage.identity import FILE, FINAL, Identity, existing_run


@dataclass(frozen=True)
class SavedModel:
    base: str  # a folder or a Hub id, with a whole model and its tokenizer
    lora: LoraSettings
    weights: Path | None = None  # an adapter for `base`, or whole weights in place of its own
    step: int = 0
    run: Identity | None = None  # that trained it


def find_model(name: str, lora: LoraSettings) -> SavedModel:
    """An untrained model keeps the run's `lora`, so that it is served as at the start of that run."""
    folder = Path(name)
    if (folder / FILE).is_file() and (folder / FINAL).is_dir() and not checkpoints.saved(folder):
        folder /= FINAL
    if folder.name == FINAL and folder.is_dir() and (folder.parent / FILE).is_file():
        run = existing_run(folder.parent)
        base, step = str(folder), run.finished_step or 0
    elif found := checkpoints.find(folder, "model.name"):
        folder, step, run = found.path / checkpoints.MODEL, found.state.position.step, found.run
        # Earlier releases saved no tokenizer in a checkpoint.
        base = str(folder) if found.state.run else json.loads(found.run.locked["model.name"])
    elif is_adapter(folder):
        return _adapter(folder, 0)
    else:
        return SavedModel(name, lora)
    if is_adapter(folder):
        return replace(_adapter(folder, step), run=run)
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise ConfigError(
            f"{name} is from an earlier release, and needs the tokenizer of {base}, which is gone. Put the model "
            "or a link to it there."
        )
    return SavedModel(base, LoraSettings(), folder, step, run)


class _AdapterConfig(msgspec.Struct):
    base_model_name_or_path: str
    r: int
    lora_alpha: int
    target_modules: list[str]
    use_rslora: bool = False
    alpha_pattern: dict[str, float] = {}


def _adapter(folder: Path, step: int) -> SavedModel:
    path = folder / ADAPTER_CONFIG
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=_AdapterConfig, strict=False)
        if saved.use_rslora or saved.alpha_pattern:
            raise ValueError("it is not plain LoRA")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot use the adapter in {folder}: {error}. Merge it into its model.") from None
    base = saved.base_model_name_or_path
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise ConfigError(
            f"The adapter in {folder} is for {base}, which is gone. Put the model or a link to it there."
        )
    lora = LoraSettings(rank=saved.r, alpha=saved.lora_alpha, target_modules=saved.target_modules)
    return SavedModel(base, lora, folder, step)
