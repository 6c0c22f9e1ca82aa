"""Finds the weights that a name stands for: a model's, an adapter's, a checkpoint's or a run's."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from buffer.errors import ConfigError
from rollout.model.weights.adapters import check_plain_lora
from rollout.model.weights.files import ADAPTER_CONFIG, is_adapter
from trainer.run_folder import checkpoints, final
from trainer.run_folder.best import read_best
from trainer.run_folder.fingerprint import model_fingerprint
from trainer.run_folder.identity import Identity, existing_run
from trainer.run_folder.layout import FINAL, IDENTITY
from trainer.settings import Config, LoraSettings


@dataclass(frozen=True)
class SavedModel:
    base: str  # a folder or a Hub id, with a whole model and its tokenizer
    lora: LoraSettings
    weights: Path | None = None  # an adapter for `base`, or whole weights in place of its own
    step: int = 0
    run: Identity | None = None  # the run that trained it


def find_model(name: str, lora: LoraSettings) -> SavedModel:
    """The weights that `name` stands for. A plain model gets `lora`, so that it is served as at the start of a run."""
    folder = Path(name)
    if (folder / IDENTITY).is_file() and (folder / FINAL).is_dir() and not checkpoints.saved(folder):
        folder /= FINAL
    if (folder.parent / IDENTITY).is_file() and folder in final.trained_models(folder.parent):
        run = existing_run(folder.parent)
        base, step = str(folder), final.step_of(folder, run) or 0
    elif (folder.parent / IDENTITY).is_file() and (best := read_best(folder)):
        run, base, step = existing_run(folder.parent), str(folder), best.step
    elif found := checkpoints.find(folder, "model.name"):
        folder, step, run = found.path / checkpoints.MODEL, found.state.position.step, found.run
        # Earlier releases saved no tokenizer in a checkpoint.
        base = str(folder) if found.state.run else json.loads(found.run.locked["model.name"])
    elif is_adapter(folder):
        return _adapter(folder, 0)
    else:
        return SavedModel(name, lora)
    if is_adapter(folder):
        saved = _adapter(folder, step)
        began_with = run.model.get("weights")
        if began_with and model_fingerprint(saved.base).get("weights", began_with) != began_with:
            raise ConfigError(
                f"The adapter in {folder} was trained on other weights than {saved.base} has now. Put those back "
                "there. If that is the final/ of a run which has been extended, they are in its final-step-N/."
            )
        return replace(saved, run=run)
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise ConfigError(
            f"{name} is from an earlier release, and needs the tokenizer of {base}, which is gone. Put the model "
            "or a link to it there."
        )
    return SavedModel(base, LoraSettings(), folder, step, run)


def with_initial_adapter(config: Config) -> Config:
    """If the run starts from an adapter, `model.name` becomes its base, and `trainer.lora` takes its shape."""
    given, name = config.trainer.lora, config.model.name
    if not (source := name if is_adapter(name) else given.start_from):
        return config
    if given.start_from not in (None, source):
        raise ConfigError(
            "model.name and trainer.lora.start_from each name an adapter. Set only one of them."
        )
    if not is_adapter(source):
        raise ConfigError(
            f"trainer.lora.start_from = {source} has no {ADAPTER_CONFIG}. Give an adapter's folder."
        )
    saved = _adapter(Path(source), 0, None if source == name else name)
    own_targets = {target.rpartition(".")[2] for target in saved.lora.target_modules}
    fits = {
        "rank": given.rank in (0, saved.lora.rank),
        "alpha": given.alpha in (None, saved.lora.alpha),
        "target_modules": set(given.target_modules) in (set(), own_targets, set(saved.lora.target_modules)),
    }
    if setting := next((setting for setting, fit in fits.items() if not fit), None):
        raise ConfigError(
            f"The adapter in {source} has trainer.lora.{setting} = {getattr(saved.lora, setting)}, not "
            f"{getattr(given, setting)}. Leave the setting out, or merge the adapter into its model and give that."
        )
    change = msgspec.structs.replace
    return change(
        config,
        model=change(config.model, name=saved.base),
        trainer=change(config.trainer, lora=change(saved.lora, start_from=source)),
    )


class _AdapterConfig(msgspec.Struct):
    base_model_name_or_path: str
    r: int
    lora_alpha: int
    target_modules: list[str]


def _adapter(folder: Path, step: int, base: str | None = None) -> SavedModel:
    """The adapter in `folder`. If `base` is given, it replaces the model that the adapter's config names."""
    if whole := sorted(
        path.name for stem in ("model*.safetensors", "pytorch_model*.bin") for path in folder.glob(stem)
    ):
        adapter = " and ".join(sorted(path.name for path in folder.glob("adapter_*")))
        raise ConfigError(
            f"{folder} holds both a whole model ({whole[0]}) and an adapter ({adapter}). If the adapter is merged "
            "into the model, move its files out of the folder. If it is not, move it to a folder of its own."
        )
    try:
        options = msgspec.json.decode((folder / ADAPTER_CONFIG).read_bytes(), type=dict)
        check_plain_lora(options)
        saved = msgspec.convert(options, _AdapterConfig, strict=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot use the adapter in {folder}: {error}. Merge it into its model.") from None
    base = base or saved.base_model_name_or_path
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise ConfigError(
            f"The adapter in {folder} is for {base}, which is gone. Put the model or a link to it there."
        )
    if is_adapter(base):
        raise ConfigError(
            f"The adapter in {folder} is for {base}, which holds an adapter too. Merge that one first."
        )
    lora = LoraSettings(rank=saved.r, alpha=saved.lora_alpha, target_modules=sorted(saved.target_modules))
    return SavedModel(base, lora, folder, step)
