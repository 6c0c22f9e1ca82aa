"""Recognises a model by what its files hold, wherever they are and however its weights are split among them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from rollout.model.weights.files import INDEX, WEIGHTS, checksum

Fingerprint = dict[str, str]
"""A hash for each of a model's parts: `weights`, `config` and `vocabulary`. Empty if its files are not at hand."""

_CHUNK = 2**24
_SAYS_WHO_SAVED_IT = ("transformers_version", "_name_or_path")


def model_fingerprint(name: str) -> Fingerprint:
    """`name` is a folder, or the id of a model in the Hub's cache. It reads every weight, and downloads nothing."""
    try:
        folder = Path(name) if Path(name).is_dir() else _cached(name)
        config = _read_json(folder / "config.json")
        parts = {
            "weights": _weights_hash(folder),
            "config": _hash({key: value for key, value in config.items() if key not in _SAYS_WHO_SAVED_IT}),
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        # Loading the model will fail too, with a better message than we could give here.
        return {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        parts["vocabulary"] = _hash(_read_json(folder / "tokenizer.json")["model"]["vocab"])
    return parts


def _cached(name: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        raise FileNotFoundError(name)
    return Path(config).parent


def _weights_hash(folder: Path) -> str:
    if (folder / WEIGHTS).exists():
        return _hash(_tensor_hashes(folder / WEIGHTS))
    if (folder / INDEX).exists():
        files = set(_read_json(folder / INDEX)["weight_map"].values())
        return _hash(
            {name: tensor for file in files for name, tensor in _tensor_hashes(folder / file).items()}
        )
    if pickled := sorted(folder.glob("pytorch_model*.bin")):
        return _hash([checksum(path) for path in pickled])
    raise FileNotFoundError(folder / WEIGHTS)


def _tensor_hashes(path: Path) -> dict[str, Any]:
    """A safetensors file is the length of its header, that header as JSON, and then the tensors' bytes."""
    hashes = {}
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
        header.pop("__metadata__", None)
        data = file.tell()
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = tensor["data_offsets"]
            digest = xxhash.xxh3_128()
            file.seek(data + start)
            for at in range(start, end, _CHUNK):
                digest.update(file.read(min(_CHUNK, end - at)))
            hashes[name] = (tensor["dtype"], tensor["shape"], digest.hexdigest())
    return hashes


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted"))
