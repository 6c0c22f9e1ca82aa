"""Checks every sampled logprob of a run against the weights that it claims to come from, and says what is proved.

The forward pass here is Hugging Face's own, on one whole sequence at a time. It shares no code with
the engines or the prefix trees, so it cannot share their mistakes.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buffer.errors import ConfigError
from buffer.messages import Group, TokenSequence
from buffer.waiting import Reminder
from rollout.cli import command_parser, run_command
from rollout.model.allocator import keep_freed_memory
from rollout.model.weights.files import is_adapter
from rollout.sync.probe import coarsest, tolerance
from trainer.run_folder.config_files import read_config
from trainer.run_folder.identity import existing_run
from trainer.run_folder.layout import AUDIT, CONFIG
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
    for (lineage, version), sequences in sorted(wanted.items()):
        model = _load(version_path(run_dir, lineage, version))
        for step, kind, sequence in sequences:
            gaps = _gaps(model, sequence, version, temperature)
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
        raise ConfigError(f"{run_dir} has kept no groups to audit. Train a run with run.audit=true.")
    if missing := set(range(first_step + 1, max(steps))) - steps.keys():
        raise ConfigError(f"{run_dir / AUDIT} lacks the groups of step {min(missing)}. Restore them.")
    return temperature, chosen_tolerance, steps


def _load(path: Path) -> Any:
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        loader: Any = transformers.AutoModelForCausalLM
        if is_adapter(path):
            from peft import AutoPeftModelForCausalLM

            loader = AutoPeftModelForCausalLM
        model = loader.from_pretrained(str(path.resolve(strict=True)), dtype=torch.float32)
    except Exception as error:
        raise ConfigError(f"The weights in {path} are missing or damaged ({error}). Restore them.") from None
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval().requires_grad_(False)


def _gaps(model: Any, sequence: TokenSequence, version: int, temperature: float) -> NDArray[np.float32]:
    from trainer.prefix_tree.head import plain_logprobs

    own = sequence.versions() == version
    at, tokens = sequence.sampled()[own], sequence.tokens.astype(np.int64)
    logprobs = plain_logprobs(
        model, tokens[: at[-1]], at - 1, tokens[at], temperature, sequence.kept and sequence.kept.of(own)
    )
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
