"""OpenAI's Responses API, which the openai-agents SDK uses."""

import json
import time
from collections.abc import Iterator

from rollout.chat.messages import Message
from rollout.tasks.agent_apis import chat_completions
from rollout.tasks.agent_apis.fields import Fields
from rollout.tasks.agent_apis.forms import (
    MODEL,
    Answer,
    Call,
    Json,
    TokenLimit,
    assistant_message,
    constrained,
    server_sent,
    tool_call,
    tool_schema,
)

refusal = chat_completions.refusal  # OpenAI's two APIs have the same errors


def read(body: Fields) -> Call:
    body.refuse("conversation", "Send the history in input, or use previous_response_id")
    body.refuse("prompt", "Send its text in instructions")
    body.refuse("background", "Wait for the response")
    if body.object("text").object("format").take("type", default="text") != "text":
        raise constrained("text.format")
    body.skip("store")  # every response is kept until its episode ends, and none for longer
    body.skip_if(parallel_tool_calls=True, truncation="disabled", top_logprobs=0)
    return Call(
        model=body.take("model", str, MODEL),
        instructions=body.take("instructions", str, ""),
        follows=body.take("previous_response_id", str),
        messages=_read_input(body),
        tools=[_read_tool(tool) for tool in body.objects("tools")] or None,
        may_call_tools=chat_completions.read_tool_choice(body),
        max_tokens=body.take("max_output_tokens", TokenLimit),
        stream=body.take("stream", bool, False),
    )


def _read_input(body: Fields) -> list[Message]:
    """One reply comes back as several items: its reasoning, its text, then each call. They are joined again."""
    if isinstance(body.values.get("input"), str):
        return [{"role": "user", "content": body.take("input")}]
    messages: list[Message] = []
    previous = ""
    for kind, message in body.history("input", _read_typed_item):
        in_a_reply = messages and messages[-1]["role"] == message["role"] == "assistant"
        if in_a_reply and kind == "function_call":
            calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            messages[-1] = messages[-1] | {"tool_calls": calls}
        elif in_a_reply and kind == "message" and previous == "reasoning":
            messages[-1] = messages[-1] | {"content": message["content"]}
        else:
            messages.append(message)
        previous = kind
    return messages


def _read_typed_item(item: Fields) -> tuple[str, Message]:
    kind = item.take("type", str, "message")
    return kind, _read_item(kind, item)


def _read_item(kind: str, item: Fields) -> Message:
    item.skip("id", "status", "parsed_arguments")
    if kind == "message":
        return {"role": item.need("role", str), "content": item.content("content")}
    if kind == "reasoning":
        return assistant_message("", item.text("content") or item.text("summary"), [])
    if kind == "function_call":
        call = tool_call(item.need("call_id", str), item.need("name", str), item.need("arguments", str))
        return assistant_message("", "", [call])
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.need("call_id", str), "content": item.content("output")}
    raise item.unsupported("Send message, reasoning, function_call and function_call_output items")


def _read_tool(tool: Fields) -> Json:
    if tool.take("type") != "function":
        raise tool.unsupported("Use function tools, which the agent runs itself")
    tool.skip_if(strict=False)
    return tool_schema(tool.need("name", str), tool.take("description", str), tool.take("parameters", Json))


def whole(call: Call, answer: Answer) -> Json:
    # Clients raise an error on an "incomplete" response, and reaching generator.max_new_tokens is routine
    # in training. So only the call's own limit gives that status. `incomplete_details` tells of either.
    incomplete = answer.cut_off and answer.reply_tokens == call.max_tokens
    return {
        "id": answer.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": "incomplete" if incomplete else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_off else None,
        "error": None,
        "instructions": call.instructions or None,
        "previous_response_id": call.follows,
        "tools": [{"type": "function", "strict": False} | tool["function"] for tool in call.tools or ()],
        "tool_choice": "auto" if call.may_call_tools else "none",
        "parallel_tool_calls": True,
        "output": [item | {"id": f"{answer.id}_{n}"} for n, item in enumerate(_output(answer))],
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.reply_tokens,
        },
    }


def _output(answer: Answer) -> Iterator[Json]:
    if answer.reasoning:
        part: Json = {"type": "reasoning_text", "text": answer.reasoning}
        yield {"type": "reasoning", "status": "completed", "summary": [], "content": [part]}
    if answer.text or not answer.tool_uses:
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
        status = "incomplete" if answer.cut_off else "completed"
        yield {"type": "message", "status": status, "role": "assistant", "content": [part]}
    for use in answer.tool_uses:
        function = {"call_id": use.id, "name": use.name, "arguments": json.dumps(use.arguments)}
        yield {"type": "function_call", "status": "completed"} | function


def stream(call: Call, answer: Answer) -> Iterator[str]:
    for number, (name, event) in enumerate(_events(whole(call, answer))):
        yield server_sent({"type": f"response.{name}", "sequence_number": number} | event)


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    """Clients rebuild a response from these, so each item and part is announced empty, filled, and closed."""
    begun: Json = {
        **response,
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        is_call = item["type"] == "function_call"
        blank: Json = {"arguments": ""} if is_call else {"content": []}
        empty = item | blank | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": empty}
        if is_call:
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {key: item[key] for key in ("name", "arguments")}
        else:
            (part,) = item["content"]
            place["content_index"] = 0
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
