"""Starts a run from a script: python examples/from_python.py [MODEL]"""

import sys
from pathlib import Path

from trainer import train


def short_reply(completion: str, row: dict) -> float:
    return -len(completion) / 100


if __name__ == "__main__":
    folder = train(
        {
            "run.name": "from-python",
            "model.name": sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data.train": Path(__file__).with_name("sums.jsonl"),
            "env.name": short_reply,
            "generator.max_new_tokens": 16,
            "trainer": {"steps": 2, "batch_size": 2},
        }
    )
    print((folder / "metrics.jsonl").read_text())
