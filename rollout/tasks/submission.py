"""What reward functions are shown of an episode."""

from typing import Any

from msgspec import Struct

from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, ToolSchemas
from rollout.chat.template import Chat
from rollout.chat.tool_calls import ParsedReply


class Submission(Struct, kw_only=True):
    """An episode in each of the forms that reward functions take. It is filled in turn by turn."""

    text: str = ""  # the last reply, as it was sampled
    content: str = ""  # its answer alone
    reasoning: str = ""
    finished: bool = True  # False if a limit ended the episode

    # An instance of the task's class. An episode that has one is scored in its own process, so this never travels.
    environment: Any = None

    # The rest is filled in only for functions in TRL's form, and for those that take the transcript.
    prompt: list[Message] = []  # with any text that the instance's reset() added
    plain_text: str = ""  # the last reply without special tokens
    messages: list[Message] = []  # all that follow the prompt
    tokens: list[int] = []  # likewise
    version: int = 0  # of the weights that the episode began with
    steps: int = 0  # in the whole run


def reply_as_in_trl(chat: Chat, reply: Reply, parsed: ParsedReply, tools: ToolSchemas) -> Message:
    """TRL splits a reply only if the tokenizer has a response template, or if there are tools."""
    said = {"role": "assistant"}
    if parsed.calls is not None:
        if message := chat.read_as_its_tokenizer_would(reply.context.tokens, reply.tokens, tools):
            return said | message
        if tools:
            calls = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in parsed.calls
            ]
            optional = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
            return said | {"content": parsed.content} | {key: part for key, part in optional.items() if part}
    return said | {"content": chat.plain_text(reply.tokens)}


def results_as_in_trl(results: list[Message]) -> list[Message]:
    """TRL's tool results have no call ids."""
    return [{key: result[key] for key in ("role", "name", "content")} for result in results]
