"""Top-p on a vocabulary that is larger than the cap on kept tokens. Transformers' own filter is the judge."""

import subprocess

import numpy as np
import pytest
import torch
import transformers

from rollout.engines.embedded.sampler import _truncate
from rollout.settings import TOP_P_CAP
from tests.support.servers import ROOT, VLLM_PYTHON

IN_VLLM = """
import sys, torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from rollout.engines.vllm.nucleus import take_nucleus_first
take_nucleus_first()
torch.save(apply_top_k_top_p(*torch.load(sys.argv[1])), sys.argv[1])
"""


@pytest.mark.parametrize("engine", ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_the_nucleus_is_of_the_whole_distribution_and_only_then_capped(engine, tmp_path):
    logits = torch.randn(6, 4000, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)[:, None]
    nucleus = transformers.TopPLogitsWarper(0.9)(None, logits)
    expected = transformers.TopKLogitsWarper(TOP_P_CAP)(None, nucleus).isfinite()
    assert expected.sum(1).min() < TOP_P_CAP < nucleus.isfinite().sum(1).max()
    if engine == "embedded":
        _truncate(logits, np.full(6, TOP_P_CAP), np.full(6, 0.9))
    else:
        torch.save(
            (logits, torch.full((6,), TOP_P_CAP, dtype=torch.int32), torch.full((6,), 0.9)), tmp_path / "x"
        )
        subprocess.run([VLLM_PYTHON, "-c", IN_VLLM, tmp_path / "x"], cwd=ROOT, check=True)
        logits = torch.load(tmp_path / "x")
    assert torch.equal(logits.isfinite(), expected)
