"""The checkpoint that a run began with. Weights are saved in its layout, so that whatever loaded it loads them."""

import json
import logging
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from transformers import AutoConfig, utils
from transformers.core_model_loading import revert_weight_conversion

from buffer.errors import ConfigError
from rollout.model.weights.files import INDEX, WEIGHTS
from rollout.model.weights.layout import saved_layout
from rollout.model.weights.naming import Tensors, as_stored, stored_tensors
from rollout.settings import Dtype
from trainer.model_files.tokenizer import loading, model_file

log = logging.getLogger(__name__)

# A model that also takes images or sound cannot be served without these.
_PROCESSOR_FILES = (utils.IMAGE_PROCESSOR_NAME, utils.VIDEO_PROCESSOR_NAME, utils.PROCESSOR_NAME)


class Original:
    def __init__(self, name: str, model: Any) -> None:
        """`model` was loaded from `name`, or from a checkpoint of its run, and is not sharded yet."""
        self._model = model
        self._processors = [path for file in _PROCESSOR_FILES if (path := model_file(name, file))]
        config = model_file(name, utils.CONFIG_NAME)
        assert config is not None
        self._config = json.loads(config.read_bytes())
        if not model_file(name, WEIGHTS) and (index := model_file(name, INDEX)):
            for file in set(json.loads(index.read_bytes())["weight_map"].values()):
                model_file(name, file)
        stored, weights = stored_tensors(config.parent), model.state_dict(keep_vars=True)

        names = defaultdict(list)  # a tied weight has several
        for key, weight in weights.items():
            names[id(weight)].append(key)
        self._tied = {first: others for first, *others in names.values()}
        self._stored = set(stored)
        self.untrained: Tensors = {}  # what the checkpoint has and the model has not, such as a vision tower
        distinct = {key: weights[key] for key in self._tied}
        layout = saved_layout(self.rename, distinct)
        if stored and all(layout.targets_of([key]) for key in self._tied):
            self.untrained = {key: tensor for key, tensor in stored.items() if key not in layout.shapes}
        else:
            log.warning(
                f"{name} is not in safetensors files that transformers can write back, so the run's weights are "
                f"saved as those of a {type(model).__name__}."
            )
            self._stored = set()
            self._config = json.loads(model.config.to_json_string()) | {
                "architectures": [type(model).__name__]
            }
            layout = saved_layout(self.rename, distinct)
        # Where each weight is stored. Several may share a tensor, as query, key and value can.
        self.stored_in = {key: min(layout.targets_of([key]), default=key) for key in distinct}

    def rename(self, tensors: Tensors) -> Tensors:
        """Some of the model's weights, and some of `untrained`, as the original has them."""
        ours = {key: tensor for key, tensor in tensors.items() if key not in self.untrained}
        if not self._stored:
            return dict(revert_weight_conversion(self._model, ours))
        tied = {other: tensor for key, tensor in ours.items() for other in self._tied.get(key, ())}
        saved = as_stored(self._model, self._stored, ours)
        # A file cannot hold one tensor under two names.
        saved |= {key: tensor.clone() for key, tensor in as_stored(self._model, self._stored, tied).items()}
        return saved | {key: tensor for key, tensor in tensors.items() if key in self.untrained}

    def write_configs(self, folder: Path, dtype: Dtype) -> None:
        config = _with_dtype(self._config, dtype)
        if "torch_dtype" not in config:  # the name in older files
            config["dtype"] = dtype
        (folder / utils.CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")
        self._model.generation_config.to_json_file(folder / utils.GENERATION_CONFIG_NAME)
        for path in self._processors:
            shutil.copyfile(path, folder / path.name)


def refuse_quantised(name: str) -> None:
    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if quantisation := getattr(config, "quantization_config", None):
        raise ConfigError(
            f"model.name = {name!r} is quantised ({quantisation.get('quant_method')}), so trained weights cannot be "
            "written in its layout. Train and serve a bfloat16 copy: load it in transformers with dequantize=True "
            "in its quantization config, and save it with its tokenizer."
        )


def _with_dtype(config: dict[str, Any], dtype: Dtype) -> dict[str, Any]:
    """The parts of a model each have a config of their own, which may name a dtype too."""
    parts = {key: _with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, dtype)
