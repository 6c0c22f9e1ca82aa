"""Whether a real model learns to use a tool: the commands of docs/supervised.md, run as they are written there.

They evaluate SmolLM2, warm it up on a few calls about other things than the task's, and train it by RL on three seeds.
Every reward is on the same held-out prompts.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.common import RESULTS, report, scratch
from tests.support.servers import ROOT


def evaluations(run: Path) -> list[float]:
    return [json.loads(line)["reward_mean"] for line in (run / "eval.jsonl").read_text().splitlines()]


def main() -> None:
    commands = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/supervised.md").read_text(), re.DOTALL)[0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with scratch() as folder:
        (folder / "examples").symlink_to(ROOT / "examples")
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
        subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, check=True)
        [base] = evaluations(next(folder.glob("runs/lookup-eval/*")))
        seeds = [evaluations(run) for run in sorted(folder.glob("runs/rl-*"))]
        RESULTS.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / "runs/rl-0/comparison.html", RESULTS / "tool_use.html")
    rows = [f"Before: {base:.2f}"]
    for stage, index in (("After the warm start", 0), ("After RL", -1)):
        rows.append(f"{stage}: {', '.join(f'{rewards[index]:.2f}' for rewards in seeds)}")
    report("tool_use", rows, {"base": base, "seeds": seeds})


if __name__ == "__main__":
    main()
