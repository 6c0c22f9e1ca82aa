"""The frozen part of a vision-language model, which turns an image into inputs for its language model.

There is no list of families. The model's own forward pass runs on one image, with its language model replaced by a
function that notes what it is given: embeddings, positions, and perhaps features for later layers. `lay_in` then puts
those into any packed list of tokens. Nothing here is trained, so an encoded image never goes stale.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import ImageSpan
from rollout.model.cpu_linear import speed_up_training
from rollout.model.devices import to_device
from rollout.model.models import load_with_tower
from rollout.model.processor import Processor, trial_image

Indices = NDArray[np.int64]
# Qwen3-VL adds features to the outputs of its first layers too, and tells its language model so in these arguments.
_MASK, _DEEP = "visual_pos_masks", "deepstack_visual_embeds"


@dataclass(frozen=True)
class Encoded:
    """One image. Some of its tokens, such as those that mark a row's end, are ordinary ones, and have no features."""

    tokens: Indices
    # [tokens]: each token's row in `features`, or -1.
    rows: Indices
    # [rows, 1 + later layers, hidden size], on the host.
    features: Tensor
    # [axes, tokens], counted from the image's start. M-RoPE has three axes: time, height and width.
    positions: Indices


class _Reached(Exception):
    """The forward pass has reached the language model, with these arguments."""


class Tower:
    def __init__(self, path: str, processor: Processor, dtype: torch.dtype, device: torch.device) -> None:
        self._processor, self._dtype, self._device = processor, dtype, device
        self.model = model = load_with_tower(path).requires_grad_(False)
        decoder, embeddings = model.get_decoder(), model.get_input_embeddings()
        unused = {*decoder.parameters(), *model.get_output_embeddings().parameters()}
        width = embeddings.embedding_dim
        for weight in model.parameters():
            # A copy frees the mapped file, which may belong to a version that is soon deleted.
            weight.data = (weight.data[:0] if weight in unused else weight.data).to(device, dtype, copy=True)
        model.to(device)
        speed_up_training(model)

        def note(**arguments: Any) -> NoReturn:
            raise _Reached(arguments)

        # Every token is embedded as NaN, so the rows that arrive as numbers are the image's.
        embeddings.forward = lambda ids: torch.full(
            (*ids.shape, width), torch.nan, dtype=dtype, device=device
        )
        decoder.forward = note
        self._check()

    def encode(self, file: bytes) -> Encoded:
        return self._encode(self._processor.inputs([file]))

    @torch.no_grad()
    def _encode(self, inputs: dict[str, Tensor]) -> Encoded:
        moved = {
            name: t.to(self._device, self._dtype if t.is_floating_point() else None)
            for name, t in inputs.items()
        }
        try:
            self.model(**moved, use_cache=False)
        except _Reached as reached:
            given = {name: value for name, value in reached.args[0].items() if value is not None}
        else:
            raise _cannot_train("its language model is never called")
        embedded, tokens = given.pop("inputs_embeds")[0], inputs["input_ids"][0].numpy()
        is_feature = ~embedded.isnan().all(-1)
        features = torch.stack([embedded[is_feature], *given.pop(_DEEP, ())], 1).cpu()
        positions = (
            given.pop("position_ids", torch.arange(len(tokens))).reshape(-1, len(tokens))[-3:].cpu().numpy()
        )
        given.pop(_MASK, None)
        if unknown := [
            name for name, value in given.items() if isinstance(value, Tensor | dict | list | tuple)
        ]:
            raise _cannot_train(f"with an image, its language model needs its own {unknown[0]}")
        if not (len(features) and features.isfinite().all()):
            raise SaltstreamError(
                f"The vision tower gives no finite features for an image, in {self._dtype}."
            )
        mask = is_feature.cpu().numpy()
        return Encoded(tokens, np.where(mask, mask.cumsum() - 1, -1), features, positions)

    def _check(self) -> None:
        """Refuse what `lay_in` cannot do, and check that it gives two images the model's own positions."""
        one = self.encode(file := trial_image())
        if len(one.positions) > 1:
            both = self._encode(self._processor.inputs([file, file], " and "))
            size, length = len(one.tokens), len(both.tokens)
            spans = [ImageSpan("", 0, size), ImageSpan("", length - size, length)]
            if not np.array_equal(positions_of(length, spans, {"": one}), both.positions):
                raise _cannot_train("its positions after an image do not go on from the largest in it")


def _cannot_train(reason: str) -> ConfigError:
    return ConfigError(f"This model cannot be trained on images, because {reason}. Choose another.")


def positions_of(length: int, spans: Sequence[ImageSpan], images: Mapping[str, Encoded]) -> Indices:
    """[axes, tokens] for one sequence. Text goes on from the largest position in the image before it.

    With one token, an image of 2 x 2 and one more token, the heights are 0 1 1 2 2 3, and the widths 0 1 2 1 2 3.
    """
    parts, done, position = [], 0, 0
    for span in spans:
        parts.append(position + np.arange(span.start - done))
        parts.append(position + span.start - done + images[span.name].positions)
        done, position = span.end, int(parts[-1].max()) + 1
    parts.append(position + np.arange(length - done))
    axes = max((len(images[span.name].positions) for span in spans), default=1)
    return np.concatenate([np.broadcast_to(part, (axes, part.shape[-1])) for part in parts], 1)


def shift_after(spans: Sequence[ImageSpan], images: Mapping[str, Encoded]) -> int:
    """What to add to the index of a token that follows all the images, to get its position."""
    return sum(int(images[span.name].positions.max()) + 1 - (span.end - span.start) for span in spans)


def check_tokens(tokens: Sequence[int] | NDArray[Any], span: ImageSpan, image: Encoded) -> None:
    if not np.array_equal(tokens[span.start : span.end], image.tokens):
        raise SaltstreamError(
            f"The image {span.name} has other tokens here than where its episode was played. Install the same "
            "version of transformers for the workers as for the trainer."
        )


def lay_in(
    model: Any, tokens: Tensor, positions: Indices, pieces: Sequence[tuple[Encoded, Indices, Indices]]
) -> dict[str, Any]:
    """The arguments for `model.get_decoder()`, on [tokens] with images among them. `positions` is [axes, tokens].

    Each piece has an image, indices into its tokens, and the places of those in `tokens`. An engine's pass may hold
    only a part of an image.
    """
    device, embedded = tokens.device, model.get_input_embeddings()(tokens)
    ids = to_device(positions, device)
    arguments = {"position_ids": ids if len(ids) == 1 else ids[:, None]}
    places, features = [], []
    for image, own, at in pieces:
        rows = image.rows[own]
        places.append(at[rows >= 0])
        features.append(image.features[rows[rows >= 0]])
    order = np.argsort(joined := np.concatenate(places))
    where, laid = to_device(joined[order], device), torch.cat(features)[order].to(device, embedded.dtype)
    first, *later = laid.unbind(1)
    arguments["inputs_embeds"] = embedded.index_copy(0, where, first)[None]
    if later:
        mask = torch.zeros_like(tokens, dtype=torch.bool).index_fill(0, where, True)
        return arguments | {_MASK: mask[None], _DEEP: later}
    return arguments
