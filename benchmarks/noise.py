"""The measurements behind the probe's tolerances: numerical noise, beside the faults it must catch."""

import anyio
import numpy as np
import torch

from benchmarks.common import MODEL, report, scratch, vllm_server
from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from rollout.model.models import load_model
from rollout.salt import WeightVersion
from trainer.learner.learner import Learner
from trainer.model_files.tokenizer import load_tokenizer
from trainer.publish.publisher import PROBE_TEXT, PROBE_TOKENS
from trainer.settings import TrainerSettings


def gap(first, second) -> float:
    return float(np.abs(np.subtract(first, second)).mean())


def after_one_step(lr: float, tokens: list[int], text: list[int]) -> dict[str, float]:
    """How far the probe moves if an engine misses one real AdamW step, or only its output head."""
    learner = Learner(load_model(MODEL, "float32", packed=False), TrainerSettings(lr=lr), 1.0)
    model, ids = learner.model, torch.tensor([text])
    before, old_head = learner.probe(tokens).logprobs, model.lm_head.weight.detach().clone()
    model(ids, labels=ids).loss.backward()
    learner.update(1)
    after = learner.probe(tokens).logprobs
    model.lm_head.weight = torch.nn.Parameter(old_head)
    return {
        f"one missed step at lr {lr:g}": gap(before, after),
        f"output head one step old at lr {lr:g}": gap(learner.probe(tokens).logprobs, after),
    }


async def scored(make_engine, path: str, tokens: list[int]) -> list[float]:
    engine = make_engine()
    await engine.sync(Update(WeightVersion("bench", "a", 0), path))
    logprobs, _ = await engine.score(tokens)
    await engine.close()
    return logprobs


def main() -> None:
    chat = load_tokenizer(MODEL)[2]
    tokens = list(chat.encode(PROBE_TEXT))[:PROBE_TOKENS]
    text = list(chat.opening([{"role": "user", "content": "Ada has 4 maps. How many maps does Ada have?"}]))
    learner = Learner(load_model(MODEL, "float32", packed=True), TrainerSettings(), 1.0)
    with torch.no_grad():  # published checkpoints are exact in bfloat16, and trained masters are not
        for weight in learner.model.parameters():
            weight += 1e-4 * torch.randn_like(weight)
    expected, gaps = learner.probe(tokens).logprobs, {}
    with scratch() as folder:
        for dtype in ("float32", "bfloat16"):
            learner.model.to(getattr(torch, dtype)).save_pretrained(folder / dtype)
            with vllm_server(MODEL, folder, "--dtype", dtype) as server:
                engines = {
                    "embedded": lambda dtype=dtype: EmbeddedEngine(dtype, 64, 64),
                    "vLLM": lambda server=server: VllmEngine(
                        server.url, ServerUser("bench", "bench", "w", 10)
                    ),
                }
                for name, make in engines.items():
                    gaps[f"noise, {name}, {dtype}"] = gap(
                        anyio.run(scored, make, str(folder / dtype), tokens), expected
                    )
    for lr in (1e-6, 3e-5):
        gaps |= after_one_step(lr, tokens, text)
    report("noise", [f"{name}: {value:.1e}" for name, value in gaps.items()], gaps)


if __name__ == "__main__":
    main()
