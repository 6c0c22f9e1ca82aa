"""Tells the user, once for each name, of what agents send that we do not act on."""

from collections.abc import Callable

MOST_NAMES = 40  # an agent that makes names up must not flood the terminal

_SAMPLING = "The run's own sampling applies, since the trainer must know the distribution."
_THINKING = "Whether the model thinks, and how hard, is set in generator.chat_template_kwargs."
_ADVICE = {  # by the last part of a name
    **dict.fromkeys(
        ("top_p", "top_k", "min_p", "logit_bias", "frequency_penalty", "presence_penalty"), _SAMPLING
    ),
    **dict.fromkeys(("logprobs", "top_logprobs"), "Replies come without logprobs."),
    **dict.fromkeys(("reasoning", "reasoning_effort", "effort", "chat_template_kwargs"), _THINKING),
    **dict.fromkeys(("parallel_tool_calls", "disable_parallel_tool_use"), "A reply may hold several calls."),
    "temperature": "generator.temperature applies, since the trainer must know the distribution.",
    "strict": "The model's arguments are not held to the schema, so the agent should check them.",
    "is_error": "The model sees only the result's text, so say there that the call failed.",
    "cache_control": "Every prefix is cached anyway.",
}


class UnusedFields:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._named: set[str] = set()

    def note(self, name: str) -> None:
        if name in self._named or len(self._named) > MOST_NAMES:
            return
        self._named.add(name)
        if len(self._named) > MOST_NAMES:
            self._warn(
                f"Agents sent over {MOST_NAMES} fields that Saltstream does not act on. No more are named."
            )
            return
        advice = _THINKING if name.startswith("thinking.") else _ADVICE.get(name.rpartition(".")[2], "")
        self._warn(f"An agent sent {name:.100}, which Saltstream does not act on. {advice}".strip())
