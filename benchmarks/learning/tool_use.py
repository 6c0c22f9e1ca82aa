"""Whether a real model learns to use a tool: examples/lookup.toml, after a short warm-up.

SmolLM2 was not trained to call tools, so it never would. The warm-up shows it a few calls, about other things than the
task's. It is kept too short to be reliable, which leaves the rest to RL. The reward is on held-out prompts.
"""

import argparse
import random
import runpy
from pathlib import Path

from benchmarks.common import MODEL, in_new_process, report, scratch
from tests.support.runs import as_arguments, lines
from tests.support.servers import ROOT, Process

OTHER_THINGS = ("onions", "shirts", "wires", "stamps", "knives", "tables", "melons", "screws")


def warm_up(folder: Path, steps: int, seed: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    example, rng = runpy.run_path(str(ROOT / "examples/lookup.py")), random.Random(seed)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    tokenizer.chat_template = (ROOT / "examples/tools.jinja").read_text()

    def tokens(messages: list[dict], **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages, example["task"].schemas, return_dict=False, **options)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(steps):
        thing, count = rng.choice(OTHER_THINGS), rng.randrange(100, 1000)
        call = {"function": {"name": "count", "arguments": {"thing": thing}}}
        messages = [
            {"role": "user", "content": rng.choice(example["QUESTIONS"]).format(thing)},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": str(count)},
            {"role": "assistant", "content": f"We have {count}."},
        ]
        ids = torch.tensor([tokens(messages)])
        labels = torch.full_like(ids, -100)
        for turn in (1, 3):
            reply = slice(
                len(tokens(messages[:turn], add_generation_prompt=True)),
                len(tokens(messages[: turn + 1])) - 1,
            )
            labels[0, reply] = ids[0, reply]
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warm-up", type=int, default=2, help="conversations, with one update each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32", help="bfloat16 is faster on a GPU, or a CPU with AMX")
    options = parser.parse_args()
    with scratch() as folder:
        in_new_process(warm_up, folder / "warm", options.warm_up, options.seed)
        settings = {
            "model.name": str(folder / "warm"),
            "run.dir": str(folder / "run"),
            "run.seed": options.seed,
            "trainer.compute_dtype": options.dtype,
        }
        arguments = ["examples/lookup.toml", *as_arguments(settings)]
        Process.module("trainer.main", *arguments, log=folder / "log", cwd=ROOT, OMP_NUM_THREADS=None).wait(
            seconds=3600
        )
        evaluations = lines(settings, "eval")
    rows = [
        f"Step {line['step']}: {line['reward_mean']:.2f} on {line['prompts']} prompts" for line in evaluations
    ]
    report("tool_use", rows, evaluations)


if __name__ == "__main__":
    main()
