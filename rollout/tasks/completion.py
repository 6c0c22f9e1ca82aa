"""Gathers what follows an episode's prompt, in the form in which TRL gives it to reward functions."""

from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, ToolSchemas
from rollout.chat.template import Chat
from rollout.tasks.step import Submission


class Completion:
    def __init__(self, chat: Chat, tools: ToolSchemas) -> None:
        self._chat = chat
        self._tools = tools
        self._messages: list[Message] = []
        self._prompt_tokens = 0
        self._last: Reply | None = None

    def add(self, shown: list[Message], reply: Reply) -> None:
        """`shown` is the prompt on the first turn, and the tools' results on later ones."""
        if self._last is None:
            self._prompt_tokens = len(reply.context)
        else:
            self._messages += [{key: result[key] for key in ("role", "name", "content")} for result in shown]
        self._messages.append({"role": "assistant"} | self._message(reply))
        self._last = reply

    def submission(self, finished: bool, version: int, steps: int) -> Submission:
        last = self._last
        assert last is not None and last.parsed is not None
        return Submission(
            text=last.text,
            content=last.parsed.content,
            reasoning=last.parsed.reasoning,
            plain_text=self._chat.plain_text(last.tokens),
            messages=self._messages,
            tokens=[*last.context[self._prompt_tokens :], *last.tokens],
            finished=finished,
            version=version,
            steps=steps,
        )

    def _message(self, reply: Reply) -> Message:
        """TRL parses a reply only if the tokenizer has a response template, or if there are tools."""
        parsed = reply.parsed
        assert parsed is not None
        if parsed.calls is not None:
            if message := self._chat.read_as_its_tokenizer_would(reply.context, reply.tokens, self._tools):
                return message
            if self._tools:
                calls = [
                    {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                    for call in parsed.calls
                ]
                optional = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
                return {"content": parsed.content} | {key: part for key, part in optional.items() if part}
        return {"content": self._chat.plain_text(reply.tokens)}
