"""A weight sync in bfloat16 at lr 1e-6, beside that of an earlier commit, which reloads the whole model.

Each side trains with its own checkout's `trainer.main`, on the demo's batches, and synchronously, so that a sync
has the machine to itself. All figures come from the run folders, as medians over the versions:

- bytes: what an engine must read of a version. Written bytes add one whole copy every `weights.full_every`.
- to serving: from the end of the optimizer's step to the start of the first group on the new version.
- proof: the read-back. The probe, and with it the check of the cache, is shown apart.

The larger model has Qwen2.5-0.5B's shape, random weights and a random reward.
"""

import argparse
import json
import shutil
import statistics
import subprocess
from pathlib import Path

import transformers

from benchmarks.common import CORES, MODEL, in_new_process, report, scratch
from rollout.tasks.builtin.stock import Stock
from tests.support.runs import ASYNC, as_arguments, lines
from tests.support.servers import ROOT, VLLM_PYTHON, Process
from trainer.settings import WeightsSettings

BASELINE = "5f534c7"
ENGINES = {"embedded": {}, "vllm": {"engine.devices": ["cpu"], "engine.vllm_python": str(VLLM_PYTHON)}}
RANDOM_REWARD = (
    "import random\n\ndef reward(completions, **_):\n    return [random.random() for _ in completions]\n"
)


def larger_model(folder: Path) -> dict:
    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
    transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shape, **heads)).save_pretrained(
        folder / "model"
    )
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
    (folder / "task.py").write_text(RANDOM_REWARD)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, Stock.prompts(rows=64))))
    task = {"env.name": f"{folder}/task.py:reward", "data.train": str(folder / "rows.jsonl")}
    return {"model.name": str(folder / "model")} | task


def train(checkout: Path, folder: Path, changes: dict) -> dict[str, float]:
    settings = {
        "run.dir": str(folder / "run"),
        "model.dtype": "bfloat16",
        "trainer.lr": 1e-6,
        f"{ASYNC}.max_staleness_steps": 0,
    } | changes
    options = {"log": folder / "log", "cwd": checkout, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": CORES}
    Process.module("trainer.main", "trainer/demo.toml", *as_arguments(settings), **options).wait(seconds=3600)
    metrics, ledger = lines(settings, "metrics"), lines(settings, "ledger")
    whole = sum(file.stat().st_size for file in (folder / "run/final").glob("*.safetensors")) / 2
    shutil.rmtree(folder / "run")

    def to_serving(line: dict) -> float:
        first = min(group["started_at"] for group in ledger if group["start_version"] == line["step"])
        return first - line["time"] + line["trainer_probe_seconds"]

    later = metrics[1:]  # a step's line has the engine's figures for the version before it
    medians = {
        name: statistics.median(line.get(f"{name}_seconds", 0) for line in later)
        for name in ("step", "paused", "proof", "probe", "publish", "trainer_probe")
    }
    return medians | {
        "whole": whole,
        "bytes": statistics.median(line["publish_bytes"] for line in metrics),
        "to_serving": statistics.median(map(to_serving, metrics[:-1])),
    }


def compare(name: str, old: dict[str, float], new: dict[str, float]) -> list[str]:
    written = new["bytes"] + new["whole"] / WeightsSettings().full_every
    return [
        f"{name}, {BASELINE} -> now:",
        f"  read {old['bytes'] / 1e6:.0f} -> {new['bytes'] / 1e6:.1f} MB ({new['bytes'] / old['bytes']:.1%}), "
        f"written {written / 1e6:.1f} MB ({written / old['bytes']:.1%})",
        *(
            f"  {part} {old[part]:.3f} -> {new[part]:.3f} s ({new[part] / old[part]:.2f}x)"
            for part in ("to_serving", "paused", "probe", "publish", "trainer_probe")
        ),
        f"  proof {new['proof']:.3f} s, {new['proof'] / new['step']:.1%} of a step of {new['step']:.1f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--models", nargs="+", choices=["135M", "0.5B"], default=["135M", "0.5B"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    arguments, results, rows = parser.parse_args(), {}, []
    with scratch() as folder:
        archive = subprocess.run(
            ["git", "archive", BASELINE], cwd=ROOT, capture_output=True, check=True
        ).stdout
        (old := folder / BASELINE).mkdir()
        subprocess.run(["tar", "x"], cwd=old, input=archive, check=True)
        for model in arguments.models:
            settings = {"trainer.steps": arguments.steps}
            settings |= in_new_process(larger_model, folder) if model == "0.5B" else {}
            for engine in arguments.engines:
                name = f"{model} on {engine}"
                results[name] = [
                    train(checkout, folder, settings | ENGINES[engine]) for checkout in (old, ROOT)
                ]
                rows += compare(name, *results[name])
    report("weight_sync", rows, results)


if __name__ == "__main__":
    main()
