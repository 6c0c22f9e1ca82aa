"""A whole run with the real compiler, which the simulated GPU lacks, and the GPU benchmark."""

import json
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.runs import ASYNC, as_arguments, assert_accounted, tiny_settings
from tests.support.servers import ROOT
from tests.support.tasks import ROWS
from trainer.audit import audit


@pytest.mark.services  # the compiler needs g++, and a minute
def test_a_compiled_run_says_what_it_chose_and_passes_the_audit(tmp_path, start):
    changes = {"trainer.compile": True, "run.audit": True}
    model = tiny.save_revealing(tmp_path / "model", "one sliding layer")
    settings = tiny_settings(
        model, tmp_path, changes | {f"{ASYNC}.max_staleness_steps": 1, "redis.lease_s": 3}
    )
    output = start("trainer.main", *as_arguments(settings), CUDA_VISIBLE_DEVICES="").wait(seconds=280)
    assert "in float32, with portable attention, compiled layers and passes of 2,048 tokens" in output
    assert "warning" not in output
    assert_accounted(settings, ROWS)
    result = audit(Path(settings["run.dir"]))
    assert result["ok"] and result["fresh"]["tokens"]


@pytest.mark.services
def test_the_gpu_benchmark_runs_every_contestant(start):
    output = start("benchmarks.gpu", "--smoke", "--json", cwd=ROOT).wait(seconds=280)
    result = json.loads(output.splitlines()[-1])
    assert result["train"]["read_backs"] == result["decode"]["attention_calls_per_layer"] == 1
    assert list(result["measured"]) == ["train 32 + 8", "decode 8 requests", "step"]
    assert all(part["seconds"] > 0 and part["baseline_seconds"] > 0 for part in result["measured"].values())
