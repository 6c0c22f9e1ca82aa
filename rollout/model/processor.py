"""The model's own processor, which turns an image into tokens and pixel values.

Loading it imports torch and takes seconds, so that waits for the first image.
"""

import io
import tempfile
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rollout.errors import EpisodeError


def trial_image() -> bytes:
    """To try a processor and a model on. It is wide, so that it is split into few tiles."""
    from PIL import Image

    Image.linear_gradient("L").resize((448, 112)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Processor:
    def __init__(self, files: dict[str, str]) -> None:
        """`files` are the model's configs and its tokenizer, by name."""
        self._files = files
        self._lock = threading.RLock()
        self._by_size: dict[tuple[int, int], tuple[int, ...]] = {}

    @property
    def placeholder(self) -> int:
        """The token that a chat template writes for an image."""
        with self._lock:
            return int(self._own.tokenizer.convert_tokens_to_ids(self._own.image_token))

    @property
    def options(self) -> set[str]:
        """The names of the arguments that it takes for images."""
        return set(self._own.image_processor.valid_kwargs.__annotations__)

    def tokens(self, file: bytes) -> tuple[int, ...]:
        """What takes the placeholder's place. Images of one size get the same, which the vision tower checks."""
        from PIL import Image

        size = Image.open(io.BytesIO(file)).size
        with self._lock:
            if size not in self._by_size:
                self._by_size[size] = tuple(self.inputs([file])["input_ids"][0].tolist())
            return self._by_size[size]

    def inputs(self, files: Sequence[bytes], between: str = "") -> dict[str, Any]:
        """The arguments for the model's own forward pass, on these images with the text `between` them."""
        from PIL import Image

        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        with self._lock:
            text = between.join([self._own.image_token] * len(images))
            try:
                inputs = self._own(
                    text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
                )
            except ValueError as error:
                sizes = ", ".join(f"{image.width} x {image.height}" for image in images)
                raise EpisodeError(f"The model's processor refuses an image of {sizes}: {error}") from None
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    @cached_property
    def _own(self) -> Any:
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            for name, text in self._files.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            whole: Any = transformers.PROCESSOR_MAPPING[type(config)]

            class WithoutVideo(whole):  # type: ignore[misc]
                """A video processor would need torchvision."""

                video_processor = None

                @classmethod
                def get_attributes(cls) -> list[str]:
                    return [name for name in whole.get_attributes() if name != "video_processor"]

            # Pillow and torchvision resize differently, and all processes must get the same pixels.
            return WithoutVideo.from_pretrained(folder, backend="pil", trust_remote_code=False)
