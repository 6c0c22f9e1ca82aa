"""The recipes parse, and the launch script's commands agree with each other. None is trained here."""

import os
import subprocess

import pytest

from rollout.tasks.registry import Tasks
from tests.support.servers import ROOT
from trainer.config.parse import from_arguments


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda path: path.name)
def test_a_recipe_is_a_valid_config(path):
    config = from_arguments([str(path)])
    Tasks(config.env, ".")
    assert (
        config.generator.max_new_tokens
        < config.generator.max_context_tokens
        <= (config.trainer.micro_batch_tokens or 2048)
    )


def test_the_two_nodes_serve_the_same_run_model_and_context(tmp_path):
    for name in ("torchrun", "python"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/commands\nsleep 0.3\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SALTSTREAM_REDIS_URL": "redis://x", "GPUS": "2"}
    for arguments in (["train", "s3://b/w"], ["generate"]):
        subprocess.run([ROOT / "recipes/two-nodes.sh", *arguments], env=environment, check=True)
    train, *others = (tmp_path / "commands").read_text().splitlines()
    config = from_arguments(train.partition("-m trainer.main ")[2].split())
    assert config.weights.url == "s3://b/w" and config.generator.workers == 0
    context = config.generator.max_context_tokens
    assert sorted(others) == [
        *(
            f"-m rollout.vllm_server {config.model.name} --port {p} --max-model-len {context}"
            for p in (8000, 8001)
        ),
        *(
            f"-m rollout.worker --run {config.run.name} --engine http://127.0.0.1:{p} --wait 1800"
            for p in (8000, 8001)
        ),
    ]
