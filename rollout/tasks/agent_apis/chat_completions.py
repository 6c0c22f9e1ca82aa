"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator

from rollout.chat.messages import Message
from rollout.tasks.agent_apis.fields import Fields
from rollout.tasks.agent_apis.forms import (
    MODEL,
    Answer,
    ApiError,
    Call,
    Json,
    TokenLimit,
    constrained,
    server_sent,
    tool_call,
)


def read(body: Fields) -> Call:
    if body.take("n", int) not in (None, 0, 1):
        raise ApiError("n must be 1. Make a call for each sample.")
    if body.object("response_format").take("type", default="text") != "text":
        raise constrained("response_format")
    body.skip_if(logprobs=False, store=False, parallel_tool_calls=True, modalities=["text"])
    body.skip_if(frequency_penalty=0, presence_penalty=0, top_logprobs=0)
    stop = body.take("stop", str | list[str], [])
    return Call(
        model=body.take("model", str, MODEL),
        messages=body.history("messages", _read_message),
        tools=[_read_tool(tool) for tool in body.objects("tools")] or None,
        may_call_tools=read_tool_choice(body),
        max_tokens=body.take("max_completion_tokens", TokenLimit) or body.take("max_tokens", TokenLimit),
        stop=tuple(filter(None, [stop] if isinstance(stop, str) else stop)),
        stream=body.take("stream", bool, False),
        think_tags_in_text=not body.take("separate_reasoning", bool, False),
        wants_usage=bool(body.object("stream_options").take("include_usage")),
    )


def read_tool_choice(body: Fields) -> bool:
    """Whether the model may call tools."""
    choice = body.take("tool_choice", default="auto")
    if choice not in ("auto", "none"):
        raise constrained("tool_choice")
    return bool(choice == "auto")


def _read_message(fields: Fields) -> Message:
    message = {"role": fields.need("role", str), "content": fields.content("content", separator="")}
    if calls := [_read_tool_call(call) for call in fields.objects("tool_calls")]:
        message["tool_calls"] = calls
    if reasoning := fields.take("reasoning_content", str):
        message["reasoning_content"] = reasoning
    fields.skip("parsed")
    others = fields.rest()  # a template may know fields that we do not
    if message["role"] == "tool":
        fields.skip("tool_call_id", "name")
    return others | message


def _read_tool_call(fields: Fields) -> Json:
    function = fields.object("function")
    fields.skip("type", "index")
    function.skip("parsed_arguments")
    return tool_call(fields.take("id"), function.need("name", str), function.take("arguments", default=""))


def _read_tool(fields: Fields) -> Json:
    """The template gets the tool as it was sent. This only marks its known fields as read, to spare a warning."""
    function = fields  # some templates take a tool without the wrapper
    if "function" in fields.values:
        function = fields.object("function")
        function.need("name", str)
    fields.skip_if(type="function")
    function.skip("name", "description", "parameters")
    function.skip_if(strict=False)
    return fields.values


def whole(call: Call, answer: Answer) -> Json:
    choice = {"index": 0, "message": _message(answer), "finish_reason": _finish_reason(answer)}
    return _head(call, answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def stream(call: Call, answer: Answer) -> Iterator[str]:
    head, message = _head(call, answer, "chat.completion.chunk"), _message(answer)
    calls = [{"tool_calls": [entry | {"index": n}]} for n, entry in enumerate(message.pop("tool_calls", ()))]
    for delta in (message, *calls, {}):
        finish_reason = None if delta else _finish_reason(answer)
        yield server_sent(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})
    if call.wants_usage:
        yield server_sent(head | {"choices": [], "usage": _usage(answer)})
    yield "data: [DONE]\n\n"


def refusal(error: ApiError) -> Json:
    return {
        "error": {"type": "invalid_request_error", "code": error.code, "message": str(error), "param": None}
    }


def models() -> Json:
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "you"}]}


def _head(call: Call, answer: Answer, kind: str) -> Json:
    return {"id": answer.id, "object": kind, "created": int(time.time()), "model": call.model}


def _message(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_uses:
        message["content"] = answer.text or None
        message["tool_calls"] = [
            {
                "id": use.id,
                "type": "function",
                "function": {"name": use.name, "arguments": json.dumps(use.arguments)},
            }
            for use in answer.tool_uses
        ]
    return message


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.tool_uses else "length" if answer.cut_off else "stop"


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.reply_tokens,
        "total_tokens": answer.prompt_tokens + answer.reply_tokens,
    }
