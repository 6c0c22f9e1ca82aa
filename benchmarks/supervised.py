"""A step of supervised training beside TRL's SFTTrainer, on the same conversations.

A step has 8 conversations of equal length, so TRL pads nothing. Each has a question and a reply of about 30 tokens. In
one set all begin with the same system prompt of about 250 tokens, and in the other each has its own. Both sides run in
float32 on all cores, with loss on the reply alone. TRL runs without gradient checkpointing, and with the allocator
setting that speeds us up. The first step is not counted.
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import median

from benchmarks.common import CORES, MODEL, in_new_process, report, scratch
from rollout.model.allocator import keep_freed_memory
from tests.support.runs import as_arguments, lines
from tests.support.servers import Process

BATCH = 8
WORDS = "the a of red old small house river city light water green open stone field north early paper".split()  # noqa: SIM905


def conversations(count: int, shared: bool) -> list[dict]:
    rng = random.Random(0)

    def words(length: int) -> str:
        return " ".join(["the", *rng.choices(WORDS, k=length)])

    common = words(250)
    return [
        {
            "prompt": [
                {"role": "system", "content": common if shared else words(250)},
                {"role": "user", "content": words(30)},
            ],
            "completion": [{"role": "assistant", "content": words(30)}],
        }
        for _ in range(count)
    ]


def run_ours(folder: Path, data: Path, steps: int) -> float:
    settings = {"model.name": MODEL, "data.train": str(data), "run.dir": str(folder / f"run-{time.time()}")}
    settings |= {"trainer.steps": steps, "trainer.batch_size": BATCH, "trainer.compute_dtype": "float32"}
    Process.module("trainer.sft", *as_arguments(settings), log=folder / "log", OMP_NUM_THREADS=CORES).wait(
        seconds=3600
    )
    return median(line["step_seconds"] for line in lines(settings, "metrics")[1:])


def run_trl(folder: Path, rows: list[dict], steps: int) -> float:
    keep_freed_memory()
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.monotonic()

        def on_step_end(self, *_, **__):
            seconds.append(time.monotonic() - self.began)

    config = SFTConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-6,
        optim="adamw_torch_fused",
        max_steps=steps,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    SFTTrainer(MODEL, config, train_dataset=Dataset.from_list(rows), callbacks=[Clock()]).train()
    return median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    steps, results = parser.parse_args().steps, {}
    with scratch() as folder:
        for name, shared in (("A shared system prompt", True), ("Nothing shared", False)):
            rows = conversations(BATCH * steps, shared)
            (data := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            results[name] = run_ours(folder, data, steps), in_new_process(run_trl, folder, rows, steps)
    rows = [
        f"{name}: {ours:.1f} s, and TRL {theirs:.1f} s: {theirs / ours:.2f} times"
        for name, (ours, theirs) in results.items()
    ]
    report("supervised", rows, results)


if __name__ == "__main__":
    main()
