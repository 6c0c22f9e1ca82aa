"""A trainer of your own, on the buffer: python examples/own_trainer.py REDIS_URL [MODEL]

Start a worker beside it: python -m rollout.worker --redis REDIS_URL --run own
"""

import asyncio
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import buffer
import trainer

MODEL = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("runs/own").resolve()


def reinforce(model, optimizer, batch: buffer.Batch) -> None:
    for group in batch.groups:
        baseline = sum(trajectory.reward for trajectory in group.trajectories) / len(group.trajectories)
        for trajectory in group.trajectories:
            for sequence in trajectory.sequences:
                tokens, at = torch.tensor(sequence.tokens).long(), sequence.sampled()
                logprobs = model(tokens[None]).logits[0, at - 1].log_softmax(-1).gather(1, tokens[at, None])
                ((baseline - trajectory.reward) * logprobs.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    model.save_pretrained(FOLDER / f"v{batch.step}")


async def main(plan: buffer.Plan) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model.save_pretrained(FOLDER / "v0")
    async with buffer.open_run(plan, FOLDER / "v0") as run:
        async for batch in run.batches():
            await asyncio.to_thread(reinforce, model, optimizer, batch)  # heartbeats need the event loop
            await run.publish(newest := FOLDER / f"v{batch.step}")
            for old in set(FOLDER.glob("v*")) - {newest, *map(Path, await run.in_use())}:
                shutil.rmtree(old)
            print(
                f"step {batch.step}: groups from versions {[group.start_version for group in batch.groups]}"
            )


if __name__ == "__main__":
    settings = {
        "run.name": "own",
        "redis.url": sys.argv[1],
        "model.name": MODEL,
        "env.name": "stock",
        "generator": {"n_samples_per_prompt": 2, "max_new_tokens": 10},
        "trainer": {"steps": 3, "batch_size": 2, "fully_async.max_staleness_steps": 1},
    }
    asyncio.run(main(trainer.plan(settings)))
