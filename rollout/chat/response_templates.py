"""The ways in which models write reasoning and tool calls, as response templates for transformers' parser.

None is tied to a model. `round_trip.py` picks the first that reads back what the chat template writes.
A call opens at its first mark, whatever follows, so that a broken call fails to parse and is not taken
for an answer. Each pattern takes time in proportion to the reply's length.
"""

from typing import Any

Template = dict[str, Any]
Field = dict[str, Any]

_NAME = r"(?P<name>[\w.:-]+)"
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_HEADER = r"(?:\A|<\|start\|>assistant)"  # the prompt holds the start of the first header
_UNOPENED = r"\A(?=(?>.*?(?=</?think>))</think>)"  # the start of a reply that has </think> without <think>


def _template(calls: Field, thought: tuple[str, str] | None = None, framing: str | None = None) -> Template:
    """`thought` has the patterns around reasoning. `framing` matches marks that are no part of the answer."""
    opening, closing = thought or (r"<think>|\[THINK\]", r"</think>|\[/THINK\]")
    opens_thought = opening
    if not thought:
        opens_thought += f"|{_UNOPENED}"
        calls = calls | {"open_pattern": f"(?!{_UNOPENED})(?:{calls['open_pattern']})"}
    text = {"repeats": True, "join": "", "content_args": {"strip": False}}
    return {
        # The reply begins where the prompt ends, unless the prompt ends by opening the reasoning.
        "start_anchor_pattern": rf"\A(?>.*?(?=(?:(?:{opening})\s*)?\Z))",
        "fields": {
            "reasoning_content": text
            | {"open_pattern": opens_thought, "close_pattern": rf"(?:{closing})\s*"},
            "tool_calls": calls | {"repeats": True},
            "content": text | ({"close_pattern": framing, "join": "\n"} if framing else {}),
        },
    }


def _whole(opening: str, closing: str, content: str = "json") -> Field:
    """Calls whose names are inside the marks: as JSON, or as text in Python's syntax."""
    return {"open_pattern": opening, "close_pattern": closing, "content": content}


def _named(opening: str, closing: str, **dialect: Any) -> Field:
    """A call whose opening has the name, followed by the arguments as JSON."""
    return _whole(opening, closing) | {"content_args": dialect, "transform": _NAMED_CALL}


def _tagged(opening: str, closing: str, before: str, between: str, after: str) -> Field:
    """A call in which each argument is `before`, its name, `between`, its value, and `after`."""
    argument = rf"{before}(?P<key>[^<>\"\n]+){between}(?P<value>(?:(?!{before}).)*?){after}"
    stray = r"(?P<key>)(?P<value>\S.*)"  # other text becomes an argument with no name, which voids the call
    return _whole(opening, closing, "xml-inline") | {
        "content_args": {"tag_pattern": f"{argument}|{stray}"},
        "transform": _NAMED_CALL,
    }


def _invoked(header: str = "") -> Field:
    """<invoke name="f"><parameter name="x">1</parameter></invoke>, with any prefix on the tags' names."""
    prefix = "[^<>/]{0,20}"
    invoke = rf'(?:<{prefix}calls?>\s*)?<{prefix}invoke name="{_NAME}">'
    return _tagged(
        rf"{header}(?:[^<]*<\|message\|>\s*{invoke})?|{invoke}" if header else invoke,
        rf"</{prefix}invoke>(?:\s*</{prefix}calls?>)?",
        f'<{prefix}parameter name="',
        '"[^<>]{0,40}>',
        f"</{prefix}parameter>",
    )


CANDIDATES = [
    # <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    _template(_whole("<tool_call>", "</tool_call>")),
    # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    _template(
        _tagged(
            rf"<tool_call>(?:\s*<function={_NAME}>)?",
            r"</function>(?:\s*</tool_call>)?",
            "<parameter=",
            r">\n?+",
            r"\n?</parameter>",
        )
    ),
    # <tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
    _template(
        _tagged(
            rf"<tool_call>\s*{_NAME}?",
            "</tool_call>",
            "<arg_key>",
            r"</arg_key>\s*<arg_value>",
            "</arg_value>",
        )
    ),
    _template(_invoked()),
    # [TOOL_CALLS]f[ARGS]{"x": 1}
    _template(_named(rf"\[TOOL_CALLS\](?:{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\])?", r"(?=\[TOOL_CALLS\])")),
    # [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
    _template(_whole(r"\[TOOL_CALLS\]|<\|tool_call\|>", r"\Z")),
    # {"name": "f", "parameters": {"x": 1}}, as the whole reply
    _template(_whole(r'<\|python_tag\|>|\A\s*(?=\{\s*"name":\s*"[^"]*",\s*"parameters")', r"\Z")),
    # <function_calls>f(x=1)</function_calls>
    _template(_whole("<function_calls>", "</function_calls>", "text")),
    # <|tool_call_start|>[f(x=1)]<|tool_call_end|>
    _template(_whole(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "text")),
    # <|tool_call>call:f{x:<|"|>text<|"|>}<tool_call|>
    _template(
        _named(
            rf"<\|tool_call>(?:call:{_NAME})?",
            r"<tool_call\|>",
            string_delims=[['<|"|>', '<|"|>']],
            unquoted_keys=True,
        ),
        thought=(r"<\|channel>thought", r"<channel\|>"),
    ),
    # <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}, or with to= before the channel
    _template(
        _named(
            rf"{_HEADER}(?:<\|channel\|>\w+)? ?to=(?:(?:functions\.)?{_NAME}.{{0,60}}?<\|message\|>)?",
            r"<\|call\|>|<\|end\|>",
        ),
        thought=(r"<\|channel\|>analysis<\|message\|>", r"<\|end\|>"),
        framing=r"<\|start\|>assistant|<\|channel\|>(?:final|commentary).{0,30}?<\|message\|>|<\|end\|>",
    ),
    # to=f<|message|><invoke name="f">..., where reasoning is a message to=self
    _template(
        _invoked(header=rf"{_HEADER} ?to=(?!(?:self|user|commentary)<)"),
        thought=(rf"{_HEADER} ?to=self<\|message\|>", r"<\|eom\|>"),
        framing=rf"{_HEADER}(?: ?to=(?:user|commentary))?<\|message\|>|<\|eom\|>",
    ),
    # f<|content_invoke_tool_json|>{"name": "f", "args": {"x": 1}}<|end_message|>
    _template(
        _whole(
            r"(?:\A|<\|message_model\|>)[\w.:-]*<\|content_invoke_tool_json\|>|<\|message_model\|>[\w.:-]+",
            r"<\|end_message\|>",
        ),
        thought=(r"<\|content_thinking\|>", r"<\|end_message\|>"),
        framing=r"<\|(?:message_model|content_text|end_message)\|>",
    ),
]
