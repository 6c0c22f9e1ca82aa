"""Following positions through a loader's copies, and choosing the ones to read back."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.errors import WrongWeights
from rollout.model.weights import samples
from rollout.model.weights.layout import Trace
from rollout.model.weights.memory import ReadBack, prepare_writes, write
from rollout.model.weights.mirror import Mirror
from rollout.model.weights.patches import PatchWriter, Sparse, read_patch
from rollout.salt import WeightVersion
from tests.rollout.weights.published import Published
from tests.support import tiny

# What loaders do to a matrix on its way into a model.
STEPS = {
    "transpose": lambda t: t.T,
    "a rank's rows": lambda t: t[len(t) // 2 :],
    "a rank's columns": lambda t: t[:, t.shape[1] // 3 :],
    "every other row": lambda t: t[::2],
    "make contiguous": lambda t: t.contiguous(),
    "cast": lambda t: t.double(),
    "reshape": lambda t: t.reshape(t.shape[::-1]),
    "fuse": lambda t: torch.cat([torch.zeros_like(t), t], 1),
    "stack": lambda t: torch.stack([t, torch.zeros_like(t)], 1).flatten(0, 1),
    "pad": lambda t: torch.zeros(len(t) + 2, t.shape[1] + 1)[1:-1, 1:].copy_(t),
}


@given(st.integers(1, 7), st.integers(1, 7), st.lists(st.sampled_from(list(STEPS)), max_size=5), st.randoms())
def test_each_value_is_followed_to_where_the_loader_put_it(rows, columns, steps, random):
    trace, source = Trace(), torch.arange(1.0, rows * columns + 1).view(rows, columns)
    loaded = trace.source("file", source)
    with trace:
        for step in steps:
            loaded = STEPS[step](loaded)
    layout, loaded = trace.layout({"weight": loaded}), loaded.flatten().numpy()
    at = np.array(sorted(random.sample(range(rows * columns), random.randint(1, rows * columns))))
    placed = {
        int(p): v
        for _, part in layout.place([("file", Sparse(at, at + 1))])
        for p, v in zip(*part, strict=True)
    }
    assert placed == {position: value for position, value in enumerate(loaded) if value - 1 in at}


def test_the_newest_patch_wins_where_several_change_a_value_in_a_ranks_columns(tmp_path):
    trace, whole = Trace(), torch.zeros(600, 800, dtype=torch.bfloat16)
    source = trace.source("file", whole)
    with trace:
        share = source[:, 200:400].clone()
    layout, folders = trace.layout({"weight": share}), []
    for value, every in enumerate((1, 70, 2100), 1):
        at = np.arange(0, whole.numel(), every)
        whole.view(-1)[at] = value
        patch = PatchWriter()
        patch.add("changes", [("file", Sparse(at, whole.view(-1)[at].view(torch.int16).numpy()))])
        folders.append(tmp_path / str(value))
        folders[-1].mkdir()
        patch.write(folders[-1])
    write(prepare_writes(folders, layout), lambda _: share)
    assert torch.equal(share, whole[:, 200:400]) and share.unique().tolist() == [1, 2, 3]


def test_a_function_of_each_value_is_followed_and_any_other_computation_is_not_taken_as_proved():
    trace, values = Trace(), torch.tensor([0.5, 1.0, 2.0, 3.0])
    with trace:
        source, mamba = trace.source("A_log", values.bfloat16()), torch.empty(2)
        mamba.copy_(source[2:])
        mamba.copy_(-torch.exp(mamba.float()))
        weights = {
            "mamba": mamba,
            "shifted": source + 1,
            "summed": source.cumsum(0),
            "left out": torch.ones(4),
        }
    layout = trace.layout(weights)

    def wrong(values):
        proof = ReadBack([("A_log", Sparse(np.arange(4), values.numpy()))], layout)
        return [line.split()[0] for line in proof.run(lambda check: check.read_from(weights[check.name]))]

    assert wrong(values) == ["summed", "left"]
    assert wrong(values * 2) == ["summed", "left", "mamba", "shifted"]


@given(st.integers(1, 3), st.integers(2, 200), st.integers(9, 200), st.integers(0, 256), st.integers(0, 99))
def test_a_sample_has_a_change_from_every_band_of_every_matrix_that_has_one(
    count, height, width, changes, seed
):
    random, shape = np.random.default_rng(seed), (count, height, width)
    changed = np.unique(random.integers(count * height * width, size=changes))
    sample = samples.choose(shape, samples.aim(shape, changed, random), random)

    def bands(positions):
        matrix, row, column = np.unravel_index(positions, shape)
        return set(zip(matrix, row * 8 // height, strict=True)), set(
            zip(matrix, column * 8 // width, strict=True)
        )

    assert bands(np.intersect1d(sample, changed)) == bands(changed)
    assert bands(sample) == bands(np.arange(count * height * width))
    assert (np.diff(sample) > 0).all() and len(np.unique(sample[sample < height * width] % width)) <= 16


def test_the_sample_differs_from_one_version_to_the_next(model, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    paths = Published(model, tmp_path).add(3).paths
    drawn = [dict(samples.sample_in(paths[0]))[name].positions for _ in range(2)]
    written = [dict(read_patch(path, "sample"))[name].positions for path in paths[1:]]
    for first, second in (drawn, written):
        assert len(np.intersect1d(first, second)) < 0.7 * len(first)


@pytest.mark.parametrize(
    ("model_type", "changes", "stale"),
    [
        ("qwen2", {}, "model.layers.0.self_attn.q_proj.weight"),  # a layer with a bias
        ("qwen3", {"tie_word_embeddings": False}, "model.embed_tokens.weight"),
        ("qwen3_moe", {}, "model.layers.1.mlp.experts.gate_up_proj"),  # saved one expert at a time
        ("mixtral", {}, "model.layers.0.mlp.experts.down_proj"),  # and under other names
        ("gpt2", {}, "transformer.h.0.attn.c_attn.bias"),
        ("gemma2", {}, "model.layers.0.input_layernorm.weight"),
    ],
)
async def test_every_kind_of_weight_is_patched_exactly_and_read_back(tmp_path, model_type, changes, stale):
    class Skips(EmbeddedEngine):
        kept = None

        def _load(self, staged):
            super()._load(staged)
            if self.kept is not None:
                self._model.get_parameter(stale).copy_(self.kept)

    published = Published(tiny.save_model(tmp_path / "model", model_type, **changes), tmp_path).add(4)
    mirror, engine = Mirror(), Skips("bfloat16", 64, 64)
    published.assert_is(2, mirror.fetch(published.paths[2]).whole)
    for version in range(3):
        assert not (
            await engine.sync(Update(WeightVersion("r", "a", version), published.paths[version]))
        ).repaired
    engine.kept = engine._model.get_parameter(stale).detach().clone()
    masters = published.learners._learner.model.state_dict()
    with pytest.raises(WrongWeights, match=rf"second time: {stale} differs[^;]*$"):
        await engine.sync(Update(WeightVersion("r", "a", 3), published.paths[3]))
    served = engine._model.state_dict()
    assert [name for name in masters if not torch.equal(masters[name].bfloat16(), served[name])] == [stale]
    await engine.close()
