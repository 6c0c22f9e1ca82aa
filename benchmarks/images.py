"""A whole step with images, beside TRL's GRPOTrainer on the same pictures.

The model is SmolVLM-256M-Instruct, with one tile for each of examples/counting.py's pictures. A step has 4 prompts x 8
samples, and no picture comes twice. Both sides are synchronous, run in float32 on all cores, and leave the vision tower
frozen. Rewards are random, so that no group is left out of training. The first step is not counted.
"""

import argparse
import json
import runpy
from statistics import median

from benchmarks.common import in_new_process, report, scratch
from benchmarks.versus_trl import Match, coin, run_ours, run_trl
from tests.support.servers import ROOT

MATCH = Match(
    model="HuggingFaceTB/SmolVLM-256M-Instruct",
    task="benchmarks.versus_trl:coin",
    reward=coin,
    new_tokens=6,
    lr=1e-6,
    context=256,
    image_kwargs={"do_image_splitting": False},
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    options = parser.parse_args()
    with scratch() as folder:
        rows = runpy.run_path(str(ROOT / "examples/counting.py"))["Counting"].prompts(
            MATCH.prompts * options.steps
        )
        for number, row in enumerate(rows):
            row["image"].save(path := folder / f"{number}.png")
            row |= {"image": str(path), "prompt": [{"role": "user", "content": row["prompt"]}]}
        (data := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        results = {
            "Saltstream": run_ours(folder, data, options.steps, 0, MATCH),
            "TRL": in_new_process(run_trl, folder, data, options.steps, options.trl_micro_batch, 0, MATCH),
        }
    ours, theirs = (median(seconds for seconds, _ in steps[1:]) for steps in results.values())
    report(
        "images", [f"A step takes {ours:.1f} s, and TRL's {theirs:.1f} s: {theirs / ours:.1f} times"], results
    )


if __name__ == "__main__":
    main()
