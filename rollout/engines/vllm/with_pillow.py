"""Starts vLLM with the image processors that resize with Pillow, as the trainer's do.

Those on torchvision give slightly other pixels. vLLM's own option for this reaches video processors too, which then
fail to load.
"""

import runpy
from functools import partialmethod

from rollout.engines.vllm.api import ENTRY

if __name__ == "__main__":
    from transformers import AutoImageProcessor

    load = vars(AutoImageProcessor)["from_pretrained"]
    AutoImageProcessor.from_pretrained = partialmethod(load, backend="pil")  # type: ignore[assignment]
    runpy.run_module(ENTRY, run_name="__main__", alter_sys=True)
