"""What an agent has been told so far, so that a later call can be recognised as carrying on from it."""

from dataclasses import dataclass, replace
from itertools import takewhile

from rollout.chat.conversation import Reply
from rollout.chat.images import Album
from rollout.chat.messages import Message, as_messages
from rollout.tasks.agent_apis.fields import common_length
from rollout.tasks.agent_apis.forms import Answer, ApiError, Call, Json, assistant_message, tool_call


@dataclass(frozen=True)
class Turn:
    tools: list[Json] | None
    messages: list[Message]  # they end with the reply, as the agent got it
    has_instructions: bool  # the first message is the call's `instructions`
    reply: Reply


class AgentHistory:
    def __init__(self, album: Album) -> None:
        self._album = album
        self.turns: dict[str, Turn] = {}  # by the answer's id
        self._by_length: dict[int, list[Turn]] = {}  # of their messages
        self._last: tuple[list[Message], list[Message]] = [], []  # a call's messages, as given and as checked
        self._tool_names: dict[str, str] = {}  # by a call's id

    def add(self, call: Call, reply: Reply, answer: Answer) -> None:
        """`call` must have come from `in_full`."""
        calls = [tool_call(use.id, use.name, use.arguments) for use in answer.tool_uses]
        said = assistant_message(answer.text, answer.reasoning, calls)
        self.turns[answer.id] = Turn(call.tools, [*call.messages, said], bool(call.instructions), reply)
        self._by_length.setdefault(len(call.messages) + 1, []).append(self.turns[answer.id])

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
        return replace(call, messages=self._checked([*messages, *call.messages]), tools=tools)

    def continued_by(self, messages: list[Message], tools: list[Json] | None) -> Turn | None:
        """The turn that `messages` carry on from.

        After the calls [a] -> B and [a, B, c] -> D, the messages [a, B, c, D, e] carry on from both turns, and the
        longer one is returned. If two replies have the same text, their reasoning and call ids tell them apart, and
        failing that the newer one is returned.
        """

        def closeness(turn: Turn) -> int:
            pairs = zip(turn.messages, messages, strict=False)
            keys = ("reasoning_content", "tool_calls")
            return sum(a.get(key) == b.get(key) for a, b in pairs for key in keys)

        for length in range(len(messages), 0, -1):
            turns = [
                turn
                for turn in reversed(self._by_length.get(length, ()))
                if turn.tools == tools and all(map(_is_unchanged, turn.messages, messages))
            ]
            if turns:
                return max(turns, key=closeness) if turns[1:] else turns[0]
        return None

    def describe_new(self, messages: list[Message]) -> str:
        """For people: how `messages`, which carry on from no turn, compare with the turn that is most like them."""

        def shared(turn: Turn) -> int:
            return len(list(takewhile(bool, map(_is_unchanged, turn.messages, messages))))

        closest = max(reversed(self.turns.values()), key=shared, default=None)
        if closest is None or not (kept := shared(closest)):
            return (
                "A new context begins, with none of the earlier messages, as for a sub-agent or another role"
            )
        count, number = len(closest.messages), closest.reply.number
        if kept == count:
            return f"A new context begins, with the messages up to reply {number} and other tools"
        return f"History dropped: of the {count} messages up to reply {number}, only the first {kept} are as they were"

    def _checked(self, given: list[Message]) -> list[Message]:
        """Checks and normalises messages. Those that the last call also began with are not checked again."""
        known = common_length(self._last[0], given)
        new = as_messages(given[known:], "The history", self._album)
        # The APIs tie a result to its call by an id, and some templates need the tool's name.
        for message in new:
            for call in message.get("tool_calls", ()):
                self._tool_names[str(call.get("id"))] = call["function"]["name"]
            if message["role"] == "tool" and (name := self._tool_names.get(str(message.get("tool_call_id")))):
                message.setdefault("name", name)
        self._last = given, self._last[1][:known] + new
        return self._last[1]


def _is_unchanged(known: Message, sent: Message) -> bool:
    """Many clients send a reply back without its reasoning, which is no edit."""
    if known is sent:
        return True
    same_reasoning = sent.get("reasoning_content") in (None, known.get("reasoning_content"))
    return same_reasoning and _gist(known) == _gist(sent)


def _gist(message: Message) -> tuple[object, ...]:
    return message["role"], message["content"], [call["function"] for call in message.get("tool_calls", ())]
