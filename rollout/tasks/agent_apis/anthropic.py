"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from rollout.chat.messages import Message
from rollout.tasks.agent_apis.fields import Fields, joined
from rollout.tasks.agent_apis.forms import (
    MODEL,
    Answer,
    ApiError,
    Call,
    Json,
    TokenLimit,
    assistant_message,
    constrained,
    server_sent,
    tool_call,
    tool_schema,
)

SIGNATURE = "unsigned"  # clients expect one on each thinking block, and send it back


def read(body: Fields) -> Call:
    body.refuse("mcp_servers", "Have the agent call the server, and offer its tools in tools")
    if body.take("output_format") or body.object("output_config").take("format"):
        raise constrained("An output format")
    choice, thinking = body.object("tool_choice"), body.object("thinking")
    if (chosen := choice.take("type", str, "auto")) not in ("auto", "none"):
        raise constrained("tool_choice")
    choice.skip_if(disable_parallel_tool_use=False)
    # We can hide the reasoning but cannot stop it. So we leave "disabled" unread, which gives the user a warning.
    wants_reasoning = thinking.values.get("type") not in (None, "disabled")
    if wants_reasoning:
        thinking.skip("type")
    messages: list[Message] = (
        [{"role": "system", "content": system}] if (system := body.text("system")) else []
    )
    messages += [message for turn in body.history("messages", _read_turn) for message in turn]
    follows = _read_thread(body.object("thread"))
    if follows and system:
        raise ApiError("A thread keeps its first system prompt. Drop system, or create a new thread.")
    if messages and messages[-1]["role"] == "assistant":
        raise ApiError("messages ends with the assistant. A reply cannot be prefilled, so end with the user.")
    return Call(
        model=body.take("model", str, MODEL),
        messages=messages,
        tools=[_read_tool(tool) for tool in body.objects("tools")] or None,
        may_call_tools=chosen == "auto",
        max_tokens=body.take("max_tokens", TokenLimit),
        stop=tuple(filter(None, body.take("stop_sequences", list[str], []))),
        stream=body.take("stream", bool, False),
        wants_reasoning=wants_reasoning,
        follows=follows,
        inherits_tools=True,
    )


def _read_thread(thread: Fields) -> str | None:
    """The id of the reply that a call continues. The client's tool runner sends only what is new since then."""
    kind = thread.take("type", str, "create")  # every reply is kept anyway
    if kind not in ("create", "continue"):
        raise thread.unsupported("Use create or continue")
    return thread.need("previous_message_id", str) if kind == "continue" else None


def _read_turn(turn: Fields) -> list[Message]:
    """Each tool result in a user's turn becomes a message of its own, ahead of the turn's text."""
    role = turn.need("role", str)
    texts: list[Any] = []  # and images
    thoughts, calls, results = [], [], []
    for block in turn.parts("content"):
        kind = block.take("type", str)
        if kind == "text" or (kind, role) == ("image", "user"):
            texts.append(block.as_part())
        elif kind == "thinking" and role == "assistant":
            block.skip("signature")
            thoughts.append(block.need("thinking", str))
        elif kind == "tool_use" and role == "assistant":
            block.skip_if(caller={"type": "direct"})
            calls.append(tool_call(block.need("id", str), block.need("name", str), block.need("input", Json)))
        elif kind == "tool_result" and role == "user":
            block.skip_if(is_error=False)
            call_id = block.need("tool_use_id", str)
            results.append({"role": "tool", "tool_call_id": call_id, "content": block.content("content")})
        else:
            raise block.unsupported(
                "The user may send text, image and tool_result blocks, and the assistant text, thinking and tool_use"
            )
    if role == "assistant":
        return [assistant_message("\n".join(texts), "\n".join(thoughts), calls)]
    return results if results and not texts else [*results, {"role": role, "content": joined(texts)}]


def _read_tool(tool: Fields) -> Json:
    if tool.take("type", default="custom") != "custom":
        raise tool.unsupported("Use tools with an input_schema, which the agent runs itself")
    tool.skip_if(strict=False)
    return tool_schema(tool.need("name", str), tool.take("description", str), tool.need("input_schema", Json))


def whole(call: Call, answer: Answer) -> Json:
    blocks: list[Json] = []
    if answer.reasoning and call.wants_reasoning:  # an agent that did not ask expects text in the first block
        blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": SIGNATURE})
    if answer.text or not answer.tool_uses:
        blocks.append({"type": "text", "text": answer.text})
    for use in answer.tool_uses:
        blocks.append({"type": "tool_use", "id": use.id, "name": use.name, "input": use.arguments})
    reason = _stop_reason(answer)
    return {
        "id": answer.id,
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": blocks,
        "stop_reason": reason,
        "stop_sequence": answer.stop_string if reason == "stop_sequence" else None,
        "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.reply_tokens},
    }


def _stop_reason(answer: Answer) -> str:
    if answer.tool_uses:
        return "tool_use"
    return "stop_sequence" if answer.stop_string else "max_tokens" if answer.cut_off else "end_turn"


def stream(call: Call, answer: Answer) -> Iterator[str]:
    message = whole(call, answer)
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    begun: Json = (
        message | dict.fromkeys(ending) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    )
    yield server_sent({"type": "message_start", "message": begun})
    for index, block in enumerate(message["content"]):
        empty, deltas = _in_pieces(block)
        yield server_sent({"type": "content_block_start", "index": index, "content_block": empty})
        for delta in deltas:
            yield server_sent({"type": "content_block_delta", "index": index, "delta": delta})
        yield server_sent({"type": "content_block_stop", "index": index})
    yield server_sent({"type": "message_delta", "delta": ending, "usage": message["usage"]})
    yield server_sent({"type": "message_stop"})


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """The block with nothing in it yet, and the deltas that fill it."""
    if block["type"] == "tool_use":
        return block | {"input": {}}, [
            {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        ]
    names = [name for name in block if name != "type"]  # text, or thinking and signature
    return block | dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]


def refusal(error: ApiError) -> Json:
    kind = {404: "not_found_error", 413: "request_too_large"}.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "code": error.code, "message": str(error)}}


def models() -> Json:
    model = {"id": MODEL, "type": "model", "display_name": MODEL, "created_at": "1970-01-01T00:00:00Z"}
    return {"data": [model], "has_more": False, "first_id": MODEL, "last_id": MODEL}
