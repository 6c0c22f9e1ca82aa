"""The settings that workers act on. The trainer reads them and publishes them in Redis."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from buffer.settings import MAX_SECONDS, Settings

Dtype = Literal["float32", "bfloat16"]
Kernels = Literal["auto", "fused", "portable"]


class EnvSettings(Settings, frozen=True, kw_only=True):
    name: Annotated[
        str | None,
        Meta(
            description="stock, gsm8k, module:attr, file.py:attr or skyrl:<id>. Unset: each row's env_class."
        ),
    ] = None
    routes: Annotated[dict[str, str], Meta(description="The task for each value of env_class.")] = {}
    args: Annotated[dict[str, Any], Meta(description="Keyword arguments for the task.")] = {}
    timeout_s: Annotated[
        float, Meta(gt=0, le=MAX_SECONDS, description="Longest that one call into the task may take.")
    ] = 60.0
    retries: Annotated[int, Meta(ge=0, description="Further attempts at a prompt whose task failed.")] = 2


class EngineSettings(Settings, frozen=True, kw_only=True):
    urls: Annotated[
        list[str], Meta(description="vLLM servers for the trainer's own workers. Empty: embedded.")
    ] = []
    devices: Annotated[
        list[Annotated[str, Meta(pattern=r"\A(cpu|[\w-]+(,[\w-]+)*)\Z")] | Annotated[int, Meta(ge=0)]],
        Meta(description='Start a vLLM server on each, as in [1, "2,3"] or ["cpu"].'),
    ] = []
    vllm_args: Annotated[list[str], Meta(description="Further flags for those servers.")] = []
    vllm_python: Annotated[
        str | None, Meta(description="The Python that has vLLM, for those servers. Unset: this one.")
    ] = None
    timeout_s: Annotated[
        float, Meta(gt=0, le=MAX_SECONDS, description="Longest that an engine may be stuck or down.")
    ] = 300.0
    cache_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Size of the embedded engine's KV cache. Unset: what fits on a GPU, else 32768."),
    ] = None
    memory_share: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        Meta(description="The engines' part of a GPU that they share with the trainer. Unset: as needed."),
    ] = None
    kernels: Annotated[
        Kernels, Meta(description="The embedded engine's attention. auto is fused on a GPU, else portable.")
    ] = "auto"


class GeneratorSettings(Settings, frozen=True, kw_only=True):
    workers: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Workers that the trainer starts. Unset: one per vLLM server, else 1."),
    ] = None
    max_restarts: Annotated[
        int,
        Meta(ge=0, description="Restarts of one such worker or server with no step completed in between."),
    ] = 3
    use_cache_salt: Annotated[bool, Meta(description="Key the prefix cache by start version.")] = True
    n_samples_per_prompt: Annotated[int, Meta(ge=2, description="Trajectories in a group.")] = 8
    max_turns: Annotated[int, Meta(ge=1, description="Most replies in an episode.")] = 8
    max_new_tokens: Annotated[int, Meta(ge=1, description="Most tokens in one reply.")] = 256
    max_context_tokens: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="Most tokens in an episode. Unset: what the model allows, up to 4096."),
    ] = None
    temperature: Annotated[float, Meta(ge=0.01, le=2, description="Sampling temperature.")] = 1.0
    stop: Annotated[
        list[Annotated[str, Meta(min_length=1)]],
        Meta(description="Strings that end a reply, and stay in it."),
    ] = []
    chat_template_kwargs: Annotated[
        dict[str, Any], Meta(description="Arguments for the chat template, such as enable_thinking.")
    ] = {}
    eval_samples: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Trajectories for each evaluation prompt. Unset: as in a group."),
    ] = None
    max_groups: Annotated[int, Meta(ge=1, description="Most groups that one worker runs at once.")] = 256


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
