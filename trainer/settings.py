"""The config file's tables: the trainer's own, and those that the other packages declare."""

from keyword import iskeyword
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import force_setattr

from buffer.settings import (
    CONNECT_SECONDS,
    MAX_SECONDS,
    FullyAsyncSettings,
    Natural,
    Positive,
    RedisSettings,
    Rules,
    Settings,
)
from rollout.model.weights.mirror import LONGEST_CHAIN
from rollout.settings import Dtype, EngineSettings, EnvSettings, EvalSettings, GeneratorSettings, Kernels

CPU_MICRO_BATCH = 2048
SUPERVISED = "sft"  # the `trainer.loss` of a run of `python -m trainer.sft`

# The values of the settings that belong to a loss, where they are unset. Some losses were published with their own.
LOSS_DEFAULTS = {"clip_low": 0.2, "clip_high": 0.2, "loss_average": "token"}
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "loss_average": "sequence"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0},
}
_Beta = Annotated[float, Meta(ge=0, lt=1)]


def loss_defaults(loss: str) -> dict[str, Any]:
    return LOSS_DEFAULTS | _AS_PUBLISHED.get(loss, {})


class RunSettings(Settings, frozen=True, kw_only=True):
    name: Annotated[str, "Names the run in Redis. Default: the config file's stem."] = "run"
    dir: Annotated[str, "The run folder. Default: runs/<name>."] = ""
    seed: Annotated[int, Meta(ge=0, lt=2**32), "Seeds the order of prompts and all sampling."] = 0
    audit: Annotated[bool, "Keep every version's weights and every trained group."] = False
    connect_s: Annotated[
        float, Meta(ge=0, le=MAX_SECONDS), "How long to wait at start for Redis and engines."
    ] = CONNECT_SECONDS
    from_: Annotated[str | None, "A checkpoint of another run, to branch this one from."] = field(
        default=None, name="from"
    )
    episodes_mb: Annotated[
        float, Meta(ge=0), "Disk for kept episodes, in MB. The oldest make room. 0: keep none."
    ] = 2000.0


class ModelSettings(Settings, frozen=True, kw_only=True):
    name: Annotated[str, "A Hugging Face Hub id, or a folder. Required."] = ""
    dtype: Annotated[
        Dtype | None, "Format of published weights. Unset: bfloat16 on a GPU that has it, else as computed."
    ] = None


class Source(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """One source of prompts. Its last three fields replace those of `data`."""

    path: str | None = None
    name: Annotated[str, Meta(pattern=r"\A[\w.-]+\Z")] | None = None
    task: str | None = None
    args: dict[str, Any] = {}
    prompt_column: str | None = None
    system_prompt: str | None = None
    transform: str | None = None


Sources = str | Source | list[str | Source] | None
Share = Annotated[float, Meta(ge=0, le=1e9)]


class DataSettings(Settings, frozen=True, kw_only=True):
    train: Annotated[
        Sources,
        "A prompt file, a Hub dataset, a table of path, name, task and args, or a list of these. "
        "Unset: the task's own prompts.",
    ] = None
    eval: Annotated[Sources, "The same, for evaluation. Unset: none."] = None
    weights: Annotated[
        list[Share] | dict[str, Share] | None,
        "Each training source's share of the prompts, in order or by name. Unset: as their sizes.",
    ] = None
    eval_fraction: Annotated[
        float, Meta(ge=0, lt=1), "The share of each training source to hold out for evaluation."
    ] = 0.0
    rest_epochs: Annotated[
        int, Meta(ge=0, le=100), "A prompt whose whole group scored alike sits out this many epochs."
    ] = 0
    prompt_column: Annotated[
        str | None, "The column with the prompt. Unset: prompt, messages or question."
    ] = None
    system_prompt: Annotated[str | None, "A system message to begin each prompt with."] = None
    transform: Annotated[
        str | None, "The import path of a function from a row to a row, or to None to drop it."
    ] = None


class WeightsSettings(Settings, frozen=True, kw_only=True):
    url: Annotated[
        str | None, "A folder or fsspec URL to publish at. Unset: engines read the run folder."
    ] = None
    full_every: Annotated[
        int,
        Meta(ge=1, le=LONGEST_CHAIN),
        "Most versions from one whole copy to the next, with patches in between.",
    ] = 64


class LoraSettings(Settings, frozen=True, kw_only=True):
    rank: Annotated[int, Meta(ge=0, le=512), "Train a LoRA adapter of this rank. 0: all weights."] = 0
    alpha: Annotated[Positive | None, "It is scaled by alpha / rank. Unset: twice the rank."] = None
    target_modules: Annotated[
        list[str], "The layers to adapt. Empty: every linear layer but the output head."
    ] = []
    start_from: Annotated[
        str | None, "The folder of an adapter to train further. One in `model.name` is moved here."
    ] = None


class TrainerSettings(Settings, frozen=True, kw_only=True):
    steps: Annotated[int, Meta(ge=1, le=10**8), "Batches to train on. Epochs repeat until then."] = 100
    epochs: Annotated[
        Annotated[float, Meta(gt=0, le=10**6)] | None,
        "Passes over the training prompts, in place of `steps`.",
    ] = None
    batch_size: Annotated[int, Meta(ge=1, le=10**5), "Groups in a step."] = 8
    updates_per_batch: Annotated[
        Positive, "Optimizer updates that a step's groups are split into. It still publishes one version."
    ] = 1
    optimizer: Annotated[
        str | None, "The import path of a torch optimizer, as in torch.optim:SGD. Unset: AdamW."
    ] = None
    lr: Annotated[float, Meta(ge=0, le=1), "The learning rate."] = 1e-6
    adam_betas: Annotated[
        tuple[_Beta, _Beta] | None,
        "The optimizer's `betas`. Unset: its own, which for AdamW are [0.9, 0.999].",
    ] = None
    adam_eps: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        "The optimizer's `eps`. Unset: its own, which for AdamW is 1e-8.",
    ] = None
    warmup_steps: Annotated[Natural, "Steps over which the rate rises to `lr`."] = 0
    lr_schedule: Annotated[
        Literal["constant", "linear", "cosine"], "How the rate falls from `lr` after the warm-up."
    ] = "constant"
    loss: Annotated[
        str,
        "ppo, gspo, cispo, dppo, token_truncate, token_mask, sequence_truncate, sequence_mask, or an import path.",
    ] = "ppo"
    loss_average: Annotated[
        Literal["token", "sequence", "constant"] | None,
        "Weigh all tokens alike, or all episodes, or divide by a constant. Unset: as the loss was published.",
    ] = None
    advantage: Annotated[str, "grpo, centred (no standard deviation), none, or a function's import path."] = (
        "grpo"
    )
    credit: Annotated[
        Literal["episode", "turn"],
        "Credit a turn with its episode's reward, or with the rewards from that turn on.",
    ] = "episode"
    kl_coef: Annotated[float, Meta(ge=0, le=1e3), "Weight of a KL term to the initial model."] = 0.0
    mask_truncated: Annotated[bool, "Give no loss to episodes that ran out of tokens."] = False
    max_replacements: Annotated[
        Natural, "Groups with equal rewards that a step may skip for new prompts."
    ] = 0
    replace_on: Annotated[
        str | None,
        "The named reward whose equality makes a group one to skip or rest. Unset: the total reward.",
    ] = None
    weight_decay: Annotated[float, Meta(ge=0, le=1), "Weight decay, for all but norms and biases."] = 0.0
    max_grad_norm: Annotated[float, Meta(gt=0), "The gradient's norm is clipped to this."] = 1.0
    clip_low: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        "The ratio is clipped at 1 less this. Unset: as the loss was published.",
    ] = None
    clip_high: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        "The ratio is clipped at 1 plus this. Unset: as the loss was published.",
    ] = None
    ratio_cap: Annotated[float, Meta(gt=1), "Largest ratio that a negative advantage gets."] = 3.0
    importance_low: Annotated[float, Meta(ge=0, le=1), "The _mask losses leave out ratios under this."] = 0.5
    importance_high: Annotated[
        float,
        Meta(ge=1, le=1e9),
        "The _mask losses leave out ratios over this, and the _truncate ones cap them.",
    ] = 2.0
    micro_batch_tokens: Annotated[
        Positive | None, "Distinct tokens in one pass. Unset: what fits on a GPU, else 2048."
    ] = None
    compute_dtype: Annotated[
        Dtype | None, "Precision of the passes. Unset: bfloat16 on a GPU that has it, else float32."
    ] = None
    activation_checkpointing: Annotated[
        bool | Natural | None,
        "Layers to compute again in the backward pass: true for all, or a number. Unset: as few as memory allows.",
    ] = None
    context_parallel: Annotated[
        Positive, "Under torchrun, how many ranks share each sequence, and with it its activations."
    ] = 1
    kernels: Annotated[Kernels, "The trainer's attention. auto is fused on a GPU, else portable."] = "auto"
    compile: Annotated[
        bool | None, "Compile norms, MLPs and the log-softmax. Unset: when fused on a GPU."
    ] = None
    checkpoint_every: Annotated[Natural, "Steps between checkpoints. 0: only on stopping."] = 25
    keep_checkpoints: Annotated[Positive, "Checkpoints kept on disk."] = 2
    eval_every: Annotated[Natural, "Steps between evaluations. 0: only before and after training."] = 25
    keep_best: Annotated[
        str | None, "An evaluation figure, such as pass@1. The weights that scored best are kept in best/."
    ] = None
    pass_reward: Annotated[float, "The reward from which a sample counts for pass@k."] = 1.0
    fully_async: FullyAsyncSettings = FullyAsyncSettings()
    lora: LoraSettings = LoraSettings()

    def __post_init__(self) -> None:
        for name, value in loss_defaults(self.loss).items():
            if getattr(self, name) is None:
                force_setattr(self, name, value)

    @property
    def clip(self) -> tuple[float, float]:
        assert self.clip_low is not None and self.clip_high is not None
        return self.clip_low, self.clip_high

    @property
    def loads_reference(self) -> bool:
        """Whether the KL term needs a second model. A new adapter can simply be switched off instead."""
        return bool(self.kl_coef and (self.lora.start_from or not self.lora.rank))


class TeacherSettings(Settings, frozen=True, kw_only=True):
    name: Annotated[str | None, "A Hub id or folder of a model to distil from, which the trainer loads."] = (
        None
    )
    url: Annotated[str | None, "A vLLM server to distil from instead."] = None
    weight: Annotated[
        float,
        Meta(ge=0, le=1e3),
        "The weight of its signal, beside the reward's advantage. 0: only log teacher_kl.",
    ] = 1.0

    @property
    def is_set(self) -> bool:
        return bool(self.name or self.url)


class TrackSettings(Settings, frozen=True, kw_only=True):
    tensorboard: Annotated[bool, "Write events to tensorboard/ in the run folder."] = False
    wandb: Annotated[str | None, "A Weights & Biases project to log to."] = None
    prometheus_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None, "A port to serve Prometheus metrics on."
    ] = None
    prometheus_host: Annotated[str, "The address that it listens on."] = "127.0.0.1"


class Config(Settings, frozen=True, kw_only=True):
    run: RunSettings = RunSettings()
    redis: RedisSettings = RedisSettings()
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    env: EnvSettings = EnvSettings()
    engine: EngineSettings = EngineSettings()
    generator: GeneratorSettings = GeneratorSettings()
    eval: EvalSettings = EvalSettings()
    trainer: TrainerSettings = TrainerSettings()
    weights: WeightsSettings = WeightsSettings()
    track: TrackSettings = TrackSettings()
    teacher: TeacherSettings = TeacherSettings()

    @property
    def is_supervised(self) -> bool:
        return self.trainer.loss == SUPERVISED

    @property
    def rules(self) -> Rules:
        return Rules(
            steps=self.trainer.steps,
            batch_size=self.trainer.batch_size,
            fully_async=self.trainer.fully_async,
            retries=self.env.retries,
            replacements=self.trainer.max_replacements,
            rest_epochs=self.data.rest_epochs,
            replace_on=self.trainer.replace_on,
            redis=self.redis,
        )


def value_of(config: Config, name: str) -> Any:
    """The setting with a dotted name, such as "run.from"."""
    value: Any = config
    for part in name.split("."):
        value = getattr(value, f"{part}_" if iskeyword(part) else part)
    return value
