"""The optimizer's settings, and optimizers that the user names."""

from functools import partial
from pathlib import Path

import pytest
import torch

from buffer.errors import ConfigError
from rollout.model.weights.mirror import Mirror
from tests.rollout.weights.published import Published
from tests.support import tiny
from tests.support.sharded import take_steps
from tests.trainer.learner.test_learner import learner_for
from tests.trainer.learner.test_sharding import flat
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.learner.learner_group import LearnerGroup
from trainer.learner.optimizer import check_optimizer
from trainer.settings import TrainerSettings

MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
DECAYING = partial(torch.optim.AdamW, weight_decay=0.1)


class Counting(torch.optim.Optimizer):
    """Its steps shrink by a count that is a plain number."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
                weight -= group["lr"] * weight.grad / count


class TunesItsRate(Counting):
    def step(self):
        self.param_groups[0]["estimate"] = 1.0


def test_weight_decay_spares_norms_and_biases(tmp_path):
    learner = learner_for(tiny.save_model(tmp_path, attention_bias=True), weight_decay=0.5, lr=0.1)
    biases = [weight for name, weight in learner.model.named_parameters() if name.endswith("bias")]
    assert [torch.nn.init.ones_(bias) for bias in biases]
    before = {name: weight.detach().clone() for name, weight in learner.model.named_parameters()}
    for weight in learner.model.parameters():
        weight.grad = torch.zeros_like(weight)
    learner.update(1)
    for name, weight in learner.model.named_parameters():
        assert torch.allclose(weight, before[name] * (1 if "norm" in name or "bias" in name else 0.95)), name


def test_betas_and_epsilon_reach_every_weight(model):
    groups = learner_for(model, adam_betas=(0.5, 0.6), adam_eps=1e-3).optimizer.param_groups
    assert [(group["betas"], group["eps"]) for group in groups] == [((0.5, 0.6), 1e-3)] * 2


@pytest.mark.parametrize("name", [f"{__name__}:MOMENTUM", f"{__name__}:Counting", "torch.optim:Adafactor"])
def test_another_optimizer_resumes_exactly(model, tmp_path, name):
    check_optimizer(TrainerSettings(optimizer=name), 1)

    def weights(folder, steps, resume=None, optimizer=name):
        settings = {"model.name": model, "trainer.optimizer": optimizer, "trainer.lr": 1e-2}
        case = {
            "settings": settings,
            "batch": "full",
            "steps": steps,
            "resume": resume and str(tmp_path / resume),
        }
        take_steps(LearnerGroup(ALONE_ON_CPU), case | {"folder": str(tmp_path / folder)})
        return flat(tmp_path / folder / "model", "model", "")

    weights("half", [1])
    assert torch.equal(whole := weights("whole", [1, 2]), weights("resumed", [2], "half"))
    assert not torch.allclose(whole, weights("adam", [1, 2], optimizer=None))


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"optimizer": "SGD"}, 1, "module:attr"),
        ({"optimizer": "torch.optim:Adamw"}, 1, "Did you mean AdamW"),
        (
            {"optimizer": "torch.optim:SGD", "adam_eps": 1e-6},
            1,
            "leave trainer.adam_betas and trainer.adam_eps out",
        ),
        ({"optimizer": f"{__name__}:DECAYING"}, 1, "sets weight_decay"),
        ({"optimizer": "torch.optim:LBFGS"}, 1, "fails on a linear layer"),
        ({"optimizer": f"{__name__}:Counting", "weight_decay": 0.1}, 1, "has no weight decay"),
        ({"optimizer": f"{__name__}:TunesItsRate"}, 1, "a checkpoint cannot hold"),
        ({"optimizer": "torch.optim:Adafactor"}, 2, "cannot be sharded"),
    ],
)
def test_an_optimizer_that_would_ignore_a_setting_or_resume_wrongly_is_refused(settings, ranks, message):
    with pytest.raises(ConfigError, match=message):
        check_optimizer(TrainerSettings(**settings), ranks)


def test_a_patch_holds_all_the_updates_of_its_version(model, tmp_path):
    published = Published(model, tmp_path).add(1)
    for _ in range(2):
        for weight in published.learners._learner._trained:
            weight.grad = torch.randn_like(weight)
        published.learners.update(1)
    published.add(2)
    assert not list(Path(published.paths[1]).glob("*.safetensors"))
    mirror = Mirror()
    published.assert_is(1, mirror.fetch(published.paths[1]).whole)
