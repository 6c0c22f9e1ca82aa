"""Checks on a folder of published weights, made before an engine is paused for it."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rollout.errors import WeightsUnreadable


def check_folder(path: str) -> dict[str, Any]:
    """The folder's model config, once every file of weights is seen to be there and whole."""
    folder = Path(path)
    index = folder / "model.safetensors.index.json"
    try:
        config = json.loads((folder / "config.json").read_text())
        names = (
            json.loads(index.read_text())["weight_map"].values() if index.exists() else ["model.safetensors"]
        )
        for name in set(names):
            with safe_open(folder / name, "numpy"):
                pass
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise WeightsUnreadable(
            f"The weights in {path} are missing or damaged ({error}). Engines must see the run folder "
            "at the same path as the trainer."
        ) from None
    return dict(config)
