"""What an agent has been told so far, so that a later call can be recognised as carrying on from it."""

from dataclasses import dataclass, replace

from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, as_messages
from rollout.envs.adapters.apis.forms import Answer, ApiError, Call, Json, assistant_message, tool_call


@dataclass(frozen=True)
class Turn:
    tools: list[Json] | None
    messages: list[Message]  # they end with the reply, as the agent got it
    has_instructions: bool  # the first message is the call's `instructions`
    reply: Reply


class History:
    def __init__(self) -> None:
        self.turns: dict[str, Turn] = {}  # by the answer's id

    def add(self, call: Call, reply: Reply, answer: Answer) -> None:
        """`call` must be in full."""
        calls = [tool_call(use.id, use.name, use.arguments) for use in answer.tool_uses]
        said = assistant_message(answer.text, answer.reasoning, calls)
        self.turns[answer.id] = Turn(call.tools, [*call.messages, said], bool(call.instructions), reply)

    def in_full(self, call: Call) -> Call:
        """The call with the whole conversation in its messages: instructions, what it follows, and what is new."""
        if not (call.messages or call.instructions):
            raise ApiError("The request has no messages.")
        messages = [{"role": "system", "content": call.instructions}] if call.instructions else []
        tools = call.tools
        if call.follows is not None:
            if (turn := self.turns.get(call.follows)) is None:
                message = f"The id {call.follows!r:.80} names no response of this episode."
                raise ApiError(message, "previous_response_not_found")
            messages += turn.messages[1:] if turn.has_instructions else turn.messages
            if call.inherits_tools and not tools:
                tools = turn.tools
        messages = as_messages([*messages, *call.messages], "The history")
        _name_tool_results(messages)
        return replace(call, messages=messages, tools=tools)

    def continued_by(self, messages: list[Message], tools: list[Json] | None) -> Turn | None:
        """The turn that `messages` carry on from.

        The longest wins. Replies that read the same are told apart by their reasoning and call ids, and
        failing that the newest wins.
        """
        turns = [
            turn
            for turn in reversed(self.turns.values())
            if turn.tools == tools
            and len(turn.messages) <= len(messages)
            and all(map(_is_unchanged, turn.messages, messages))
        ]

        def closeness(turn: Turn) -> tuple[int, int]:
            pairs = zip(turn.messages, messages, strict=False)
            keys = ("reasoning_content", "tool_calls")
            return len(turn.messages), sum(a.get(key) == b.get(key) for a, b in pairs for key in keys)

        return max(turns, key=closeness, default=None)


def _is_unchanged(known: Message, sent: Message) -> bool:
    """Many clients send a reply back without its reasoning, which is no edit."""
    same_reasoning = sent.get("reasoning_content") in (None, known.get("reasoning_content"))
    return same_reasoning and _gist(known) == _gist(sent)


def _gist(message: Message) -> tuple[object, ...]:
    return message["role"], message["content"], [call["function"] for call in message.get("tool_calls", ())]


def _name_tool_results(messages: list[Message]) -> None:
    """The APIs tie a result to its call by an id, and some templates need the tool's name."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
