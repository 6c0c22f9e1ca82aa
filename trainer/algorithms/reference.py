"""The KL term, which pulls the policy back towards the run's initial model."""

from dataclasses import dataclass

from torch import Tensor

from rollout.model.models import load_model
from trainer.algorithms.objective import Effect
from trainer.compute.sharded_model import ShardedModel
from trainer.distributed.ranks import Ranks
from trainer.losses import LossInputs
from trainer.model_files.lora import with_adapter
from trainer.model_files.tokenizer import loading
from trainer.prefix_tree.packing import Tree
from trainer.settings import Config

LOGPROBS = "reference_logprobs"


def kl_to_reference(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The estimate r - log r - 1, with r the reference's probability over ours. It is never negative."""
    log_ratio = (reference - logprobs).clamp(max=30)
    return log_ratio.exp() - log_ratio - 1


@dataclass
class Reference:
    """A `Term`. If it has no model of its own, the reference is the policy with its adapter switched off."""

    model: ShardedModel | None
    coefficient: float
    temperature: float
    metric: str = "kl"

    def annotate(self, tree: Tree, policy: ShardedModel) -> dict[str, Tensor]:
        if self.model:
            return {LOGPROBS: self.model.logprobs(tree, self.temperature)}
        return {LOGPROBS: policy.logprobs(tree, self.temperature, adapter=False)}

    def effect(self, inputs: LossInputs) -> Effect:
        kl = kl_to_reference(inputs.logprobs, inputs.arrays[LOGPROBS])
        return Effect(kl, loss=self.coefficient * kl)


def load_reference(config: Config, ranks: Ranks) -> Reference:
    settings, temperature = config.trainer, config.generator.temperature
    if not settings.loads_reference:
        return Reference(None, settings.kl_coef, temperature)
    with loading(config.model.name):
        model = load_model(config.model.name, None, packed=True)
    if settings.lora.rank:
        with_adapter(model, config)
    frozen = ShardedModel(model.requires_grad_(False), settings, temperature, ranks)
    return Reference(frozen, settings.kl_coef, temperature)
