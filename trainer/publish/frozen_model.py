"""A model that is published for an evaluation, and never trained. It stays on the CPU and has no optimizer."""

from pathlib import Path

import numpy as np
import torch

from buffer.messages import Probe
from rollout.model.models import load_model
from rollout.settings import Dtype
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.distributed.tensor_files import shares_of
from trainer.model_files.lora import with_adapter
from trainer.model_files.original import Original, refuse_quantised
from trainer.model_files.tokenizer import loading
from trainer.model_files.writing import weights_to_save, write_configs, write_weights
from trainer.prefix_tree.head import plain_logprobs
from trainer.settings import Config


class FrozenModel:
    def __init__(self, config: Config, trained: Path | None) -> None:
        """`trained` holds whole weights to use in place of those of `model.name`, or with LoRA an adapter for it."""
        name, adapter = config.model.name, config.trainer.lora
        # In the files' own dtype the weights are only mapped into memory. Float32 engines need a float32 probe.
        dtype = config.model.dtype if config.model.dtype == "float32" else None
        with loading(str(trained or name)):
            if adapter.rank:
                self.model = with_adapter(load_model(name, dtype, packed=False), config, trained)
                self.original = None
            else:
                refuse_quantised(name)
                self.model = load_model(str(trained or name), dtype, packed=False)
                self.original = Original(name, self.model)
        self.weights = weights_to_save(self.model)

    @torch.no_grad()
    def probe(self, tokens: list[int]) -> Probe:
        ids = np.array(tokens)
        return Probe(tokens, plain_logprobs(self.model, ids, np.arange(len(ids) - 1), ids[1:], 1.0).tolist())

    def save_weights(self, folder: Path, dtype: Dtype) -> None:
        files = write_weights(shares_of(self.weights), self.original, ALONE_ON_CPU, folder, dtype)
        write_configs(self.model, self.original, folder, dtype, files)

    def save_patch(self, folder: Path) -> bool:
        """There is no earlier version to patch."""
        return False
