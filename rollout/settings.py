"""The settings that workers act on. The trainer reads them and publishes them in Redis."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from buffer.settings import Natural, Positive, Seconds, Settings

Dtype = Literal["float32", "bfloat16"]
_Weight = Annotated[float, Meta(ge=-1e9, le=1e9)]
RewardWeights = list[_Weight] | dict[str, _Weight] | None
Kernels = Literal["auto", "fused", "portable"]

# With top-k or top-p, each sampled token travels with the ids that it was drawn from, so their number is bounded.
MOST_KEPT, TOP_P_CAP = 1024, 512


class EnvSettings(Settings, frozen=True, kw_only=True):
    name: Annotated[
        str | None,
        "stock, gsm8k, none, module:attr, file.py:attr, openenv:<url>, verifiers:<id> or skyrl:<id>. "
        "Unset: each row's env_class.",
    ] = None
    routes: Annotated[dict[str, str], "The task for each value of env_class."] = {}
    args: Annotated[dict[str, Any], "Keyword arguments for the task."] = {}
    timeout_s: Annotated[Seconds, "Longest that one call into the task may take."] = 60.0
    retries: Annotated[
        Natural,
        "Further attempts at a reward function that raised, and at a prompt that got no score at all.",
    ] = 2
    outage_s: Annotated[Seconds, "Longest wait for a task that has worked, and now fails on everything."] = (
        600.0
    )
    unfinished_reward: Annotated[
        _Weight | None,
        "For an episode that a limit ended and the task did not score. Unset: its group's lowest, at most 0.",
    ] = None
    max_observation_tokens: Annotated[
        Annotated[int, Meta(ge=64)] | None,
        "A longer tool result or observation is cut in the middle, with a mark. Unset: none is cut.",
    ] = None
    processes: Annotated[
        Natural | None, "Most processes for a worker's task code. 0: threads in the worker. Unset: as needed."
    ] = None
    reward_weights: Annotated[
        RewardWeights,
        "A weight for each of a list of reward functions, in order or by name. Unset: 1 each.",
    ] = None
    group_rewards: Annotated[
        bool | None,
        "Call a reward in TRL's form once for a group, not for each episode. Unset: true, except with Tools.",
    ] = None


class EngineSettings(Settings, frozen=True, kw_only=True):
    urls: Annotated[list[str], "vLLM servers for the trainer's own workers. Empty: embedded."] = []
    devices: Annotated[
        list[Annotated[str, Meta(pattern=r"\A(cpu|[\w-]+(,[\w-]+)*)\Z")] | Natural],
        'Start a vLLM server on each, as in [1, "2,3"] or ["cpu"].',
    ] = []
    vllm_args: Annotated[list[str], "Further flags for those servers."] = []
    vllm_python: Annotated[str | None, "The Python that has vLLM, for those servers. Unset: this one."] = None
    timeout_s: Annotated[Seconds, "Longest that an engine may be stuck or down."] = 300.0
    prove_weights: Annotated[
        bool, "Read each version back from the engine. False: load it whole, and rely on the probe."
    ] = True
    probe_tolerance: Annotated[
        Annotated[float, Meta(gt=0, le=100)] | None,
        "Mean gap in logprob that the probe and the audit allow. Unset: by dtype.",
    ] = None
    cache_tokens: Annotated[
        Positive | None, "Size of the embedded engine's KV cache. Unset: what fits on a GPU, else 32768."
    ] = None
    memory_share: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        "The engines' part of a GPU that they share with the trainer. Unset: as needed.",
    ] = None
    kernels: Annotated[Kernels, "The embedded engine's attention. auto is fused on a GPU, else portable."] = (
        "auto"
    )


class GeneratorSettings(Settings, frozen=True, kw_only=True):
    workers: Annotated[
        Natural | None, "Workers that the trainer starts. Unset: one per vLLM server or free GPU, else 1."
    ] = None
    max_restarts: Annotated[
        Natural, "Restarts of one such worker or server with no step completed in between."
    ] = 8
    use_cache_salt: Annotated[bool, "Key the prefix cache by start version."] = True
    n_samples_per_prompt: Annotated[int, Meta(ge=2), "Trajectories in a group."] = 8
    max_turns: Annotated[Positive, "Most replies in an episode."] = 8
    max_new_tokens: Annotated[Positive, "Most tokens in one reply."] = 256
    max_context_tokens: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        "Most tokens in an episode. Unset: 3840 more than a reply may have, at least 4096, if the model allows.",
    ] = None
    temperature: Annotated[float, Meta(ge=0.01, le=2), "Sampling temperature."] = 1.0
    top_p: Annotated[
        float, Meta(gt=0, le=1), "Sample from the fewest tokens that have this share of the probability."
    ] = 1.0
    top_k: Annotated[
        int,
        Meta(ge=-1, le=MOST_KEPT),
        f"Sample from this many likeliest tokens. 0 or -1: all, or {TOP_P_CAP} with top_p.",
    ] = 0
    stop: Annotated[
        list[Annotated[str, Meta(min_length=1)]], "Strings that end a reply, and stay in it."
    ] = []
    chat_template: Annotated[
        str | None, "A chat template's file, or none to send text prompts as written. Unset: the model's."
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any], "Arguments for the chat template, such as enable_thinking."
    ] = {}
    image_kwargs: Annotated[
        dict[str, Any] | None,
        "Arguments for the image processor. Unset: images are taken only if rows have some.",
    ] = None
    eval_samples: Annotated[
        Positive | None, "Trajectories for each evaluation prompt. Unset: as in a group, or 1 if greedy."
    ] = None
    max_groups: Annotated[Positive, "Most groups that one worker runs at once."] = 256
    response_template: Annotated[
        dict[str, Any], "How to read reasoning and tool calls from a reply. Empty: found from the model."
    ] = {}

    @property
    def most_kept(self) -> int:
        """The top-k in effect, or 0 for none."""
        return max(self.top_k, 0) or (TOP_P_CAP if self.top_p < 1 else 0)


class EvalSettings(Settings, frozen=True, kw_only=True):
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=2)] | None,
        "Evaluation's sampling temperature. 0 is greedy. Unset: generator.temperature.",
    ] = None
    pass_on: Annotated[str | None, "The reward function that pass@k follows. Unset: each has its own."] = None


class WorkerSpec(Struct, frozen=True, kw_only=True):
    """All that a worker needs to know of a run, so that it cannot disagree with the trainer."""

    run_name: str
    seed: int
    dtype: Dtype
    max_context_tokens: int
    chat_folder: str  # or a URL
    workdir: str  # the trainer's, where the task's file is looked for
    env: EnvSettings
    engine: EngineSettings
    generator: GeneratorSettings
    eval: EvalSettings = EvalSettings()
    steps: int = 0
    replace_on: str | None = None
    # A hash of the task's files, so that workers import them again when they have changed.
    task_code: str = ""
