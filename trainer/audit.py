"""Checks every sampled logprob of a run against the weights that it claims to come from, and says what is proved.

The forward pass here is Hugging Face's own, on one whole sequence at a time. It shares no code with
the engines or the prefix trees, so it cannot share their mistakes.
"""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from buffer.errors import ConfigError
from buffer.messages import Group, ImageSpan, TokenSequence
from buffer.waiting import Reminder
from rollout.chat.template import Chat
from rollout.cli import command_parser, run_command
from rollout.model.allocator import keep_freed_memory
from rollout.model.weights.files import ADAPTER_CONFIG, is_adapter
from rollout.sync.probe import coarsest, tolerance
from trainer.run_folder.config_files import read_config
from trainer.run_folder.identity import existing_run
from trainer.run_folder.layout import AUDIT, CONFIG, VERSIONS
from trainer.run_folder.records import audited_groups
from trainer.run_folder.versions import version_path

KINDS = ("fresh", "carried")
_PROOFS = {
    "weights_proved": (
        "a sample of every published weight (with LoRA, of the adapter alone) was read back from the engine",
        "the weights were not read back (engine.prove_weights, or an earlier release)",
    ),
    "cache_proved": (
        "cached-token counts showed that a new salt or a flush hits no older KV, or there is no prefix cache",
        "the prefix cache (neither salt nor flush, no cache hit to test with, or an earlier release)",
    ),
}
# The tolerance is for a step's mean gap. A single token may be off by this many times as much.
WORST_TOKEN = 10


@dataclass
class Gaps:
    tokens: int = 0
    mean_gap: float = 0.0
    max_gap: float = 0.0

    def add(self, gaps: NDArray[np.float32]) -> None:
        gaps = np.nan_to_num(gaps, nan=1e9, posinf=1e9)
        self.tokens += len(gaps)
        self.mean_gap += float(gaps.sum() - len(gaps) * self.mean_gap) / self.tokens
        self.max_gap = max(self.max_gap, float(gaps.max()))


def audit(run_dir: Path) -> dict[str, Any]:
    """`fresh` tokens were sampled by their trajectory's start version, and `carried` ones after a sync."""
    temperature, chosen_tolerance, steps = _read(run_dir)
    wanted = defaultdict(list)
    for step, groups in steps.items():
        for group in groups:
            for sequence in group.sequences:
                for version in {span.version for span in sequence.spans}:
                    kind = "fresh" if version == group.start_version else "carried"
                    wanted[group.lineage, version].append((step, kind, sequence))

    totals = {kind: Gaps() for kind in KINDS}
    by_step = {step: {kind: Gaps() for kind in KINDS} for step in steps}
    total = sum(len(s.logprobs) for groups in steps.values() for g in groups for s in g.sequences)
    remind = Reminder()
    files = {name: file for groups in steps.values() for g in groups for name, file in g.images.items()}
    images = _Images(run_dir, files) if files else None
    for (lineage, version), sequences in sorted(wanted.items()):
        model = _load(version_path(run_dir, lineage, version), with_tower=bool(images))
        for step, kind, sequence in sequences:
            gaps = _gaps(model, sequence, version, temperature, images)
            totals[kind].add(gaps)
            by_step[step][kind].add(gaps)
            remind(f"Checked {sum(done.tokens for done in totals.values())} of {total} sampled tokens")

    trained = [group for groups in steps.values() for group in groups]
    allowed = tolerance(coarsest(*(group.dtype for group in trained)), chosen_tolerance)
    fresh = {step: gaps["fresh"] for step, gaps in by_step.items()}
    failed = [step for step, g in fresh.items() if g.mean_gap > allowed or g.max_gap > WORST_TOKEN * allowed]
    return {
        **{kind: asdict(gaps) for kind, gaps in totals.items()},
        "ok": not failed,
        "tolerance": allowed,
        "failed_steps": failed,
        "groups": len(trained),
        "weights_proved": sum(group.weights_proved for group in trained),
        "cache_proved": sum(group.cache_proved for group in trained),
        "steps": [
            {"step": step, **{k: asdict(g) for k, g in gaps.items()}} for step, gaps in by_step.items()
        ],
    }


def _read(run_dir: Path) -> tuple[float, float | None, dict[int, list[Group]]]:
    """The sampling temperature, `engine.probe_tolerance`, and the groups of each step."""
    first_step = existing_run(run_dir).first_step
    config, steps = read_config(run_dir), audited_groups(run_dir)
    try:
        temperature = config["generator"]["temperature"]
        chosen_tolerance = config["engine"].get("probe_tolerance")
    except KeyError as error:
        raise ConfigError(f"{run_dir / CONFIG} is missing or damaged ({error}). Restore it.") from None
    if not steps:
        raise ConfigError(
            f"{run_dir} has kept no groups to audit. Only an RL run with run.audit=true keeps them."
        )
    if missing := set(range(first_step + 1, max(steps))) - steps.keys():
        raise ConfigError(f"{run_dir / AUDIT} lacks the groups of step {min(missing)}. Restore them.")
    return temperature, chosen_tolerance, steps


def _load(path: Path, *, with_tower: bool) -> Any:
    import torch
    import transformers

    from rollout.model.models import class_for

    transformers.utils.logging.disable_progress_bar()
    try:
        name = str(path.resolve(strict=True))
        if is_adapter(path):
            name = json.loads((path / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        loader: Any = transformers.AutoModelForImageTextToText
        if not with_tower:
            loader = class_for(transformers.AutoConfig.from_pretrained(name))
        model = loader.from_pretrained(name, dtype=torch.float32)
        if is_adapter(path):
            model = _with_adapter(model, name, path, with_tower)
    except Exception as error:
        raise ConfigError(f"The weights in {path} are missing or damaged ({error}). Restore them.") from None
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval().requires_grad_(False)


def _with_adapter(model: Any, base: str, path: Path, with_tower: bool) -> Any:
    """An adapter that was trained on a language model alone needs other names in the class that has the tower."""
    from peft import PeftModel

    from trainer.model_files.export import name_for_both_classes
    from trainer.model_files.lora import layer_prefixes

    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(path, copy, dirs_exist_ok=True)
        if with_tower and (prefixes := layer_prefixes(base)):
            name_for_both_classes(Path(copy), *prefixes)
        return PeftModel.from_pretrained(model, copy).get_base_model()


class _Images:
    """Gives the model its images as pixels, so that it finds their tokens and their positions by itself."""

    def __init__(self, run_dir: Path, files: dict[str, bytes]) -> None:
        processor = Chat.load(run_dir / VERSIONS / "chat").processor
        assert processor is not None
        self._processor, self._files = processor, files
        self._last: tuple[object, Any] = None, None  # a model and images, and what its tower made of them

    @contextmanager
    def shown(
        self, model: Any, tokens: NDArray[np.int64], spans: list[ImageSpan]
    ) -> Iterator[tuple[Any, Any]]:
        """The ids and the further arguments for a forward pass within this block."""
        import torch

        inputs = self._processor.inputs([self._files[span.name] for span in spans])
        inside = np.concatenate([np.arange(span.start, span.end) for span in spans])
        shape = inputs.pop("input_ids").shape
        for name in [name for name, values in inputs.items() if values.shape == shape]:
            whole = inputs[name].new_zeros(1, len(tokens))
            whole[:, inside] = inputs[name]
            inputs[name] = whole
        # The model would take a placeholder that it has sampled for part of an image. So it is given another id
        # there, and only its embedding layer gets the real one.
        ids = np.where(tokens == self._processor.placeholder, 0, tokens)
        ids[inside] = tokens[inside]
        real = torch.from_numpy(tokens).to(model.device)[None]
        key, encode = (model, [span.name for span in spans]), model.base_model.get_image_features

        def encode_once(*args: Any, **options: Any) -> Any:
            """A group's sequences follow each other, and often have the same images."""
            self._last = self._last if self._last[0] == key else (key, encode(*args, **options))
            return self._last[1]

        with (
            model.get_input_embeddings().register_forward_pre_hook(
                lambda _, given: real if given[0].shape == real.shape else None
            ),
            patch.object(model.base_model, "get_image_features", encode_once),
        ):
            yield ids, {name: values.to(model.device) for name, values in inputs.items()}


def _gaps(
    model: Any, sequence: TokenSequence, version: int, temperature: float, images: _Images | None = None
) -> NDArray[np.float32]:
    from trainer.prefix_tree.head import plain_logprobs

    own = sequence.versions() == version
    at, tokens = sequence.sampled()[own], sequence.tokens.astype(np.int64)
    context, kept = tokens[: at[-1]], sequence.kept and sequence.kept.of(own)
    spans = [span for span in sequence.images if span.start < len(context)]
    with (
        images.shown(model, context, spans) if images and spans else nullcontext((context, None)) as (
            ids,
            pixels,
        )
    ):
        logprobs = plain_logprobs(model, ids, at - 1, tokens[at], temperature, kept, pixels)
    return np.asarray(np.abs(logprobs.cpu().numpy() - sequence.logprobs[own]))


def table(result: dict[str, Any]) -> str:
    rows = [f"{'':8} {'tokens':>9} {'mean gap':>9} {'max gap':>9}"]
    for kind in KINDS:
        rows.append("{:8} {tokens:9} {mean_gap:9.1e} {max_gap:9.1e}".format(kind, **result[kind]))
    return "\n".join([*rows, *_exact_proofs(result), *_logprob_verdict(result)])


def _exact_proofs(result: dict[str, Any]) -> Iterator[str]:
    """The lines on the checks that workers made during the run, and noted in each group."""
    groups = result["groups"]
    for name, (proved, unproved) in _PROOFS.items():
        if result[name]:
            yield f"Proved exactly, for {result[name]} of {groups} groups: {proved}."
        if result[name] < groups:
            yield f"Not proved, for {groups - result[name]} of {groups} groups: {unproved}."


def _logprob_verdict(result: dict[str, Any]) -> Iterator[str]:
    within = f"in every step, fresh tokens are within {result['tolerance']:g} on average."
    if failed := result["failed_steps"]:
        yield (
            f"FAILED: fresh tokens are off in {len(failed)} steps, first in step {failed[0]}. They were sampled "
            "over stale KV, or by other weights than they claim."
        )
    elif not result["fresh"]["tokens"]:
        yield "Nothing to judge: every token was sampled after a sync."
    elif result["tolerance"] <= tolerance("float32"):
        yield f"Passed: {within}"
    else:
        yield f"Within a tolerance: {within}"
        yield "Cannot tell from logprobs: any fault that moves them less than that, such as stale weights or KV."


def main() -> int:
    parser = command_parser("trainer.audit", __doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path, help="a run made with run.audit=true")
    parser.add_argument("--json", action="store_true", help="print the totals and each step as JSON")
    arguments = parser.parse_args()
    keep_freed_memory()
    result = audit(arguments.run_dir)
    print(json.dumps(result) if arguments.json else table(result))
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    run_command(main)
