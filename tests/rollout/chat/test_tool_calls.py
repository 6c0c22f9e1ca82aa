"""Tool calls in every chat template that trl ships, judged against transformers' own render."""

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import jinja2
import pytest

from buffer.errors import ConfigError
from rollout import Tools
from rollout.chat.tool_calls import ParsedReply, ToolCall, call_id
from rollout.errors import EpisodeError
from rollout.tasks.registry import Tasks
from tests.support.data import one_row
from tests.support.scripted import Dictated, play_one
from tests.support.templates import FOLDER, ORIGINALS, chat_for, ends_of, tokenizer_for
from trainer.config.parse import build

WITH_CALLS = [name for name in ORIGINALS if "tool_call" in (FOLDER / f"{name}.jinja").read_text()]
REFUSED = [name for name in WITH_CALLS if name.startswith(("deepseek_r1", "deepseekv3", "mistral_v2"))]
# One template for each way of writing a call.
FORMS = ["qwen3", "qwen3_5_think", "glm4moe", "deepseekv4_1_flash", "mistral_medium_3_5", "llama3_1"]
FORMS += ["olmo3_instruct", "lfm2_2_5_v3", "gemma4_v9", "gptoss", "muse_spark", "inkling"]

QUESTION = {"role": "user", "content": "Please weigh it."}
FIRST = {
    "item": 'Café "Nord", (1, 2)\n  x = [3]',
    "code": "75001",
    "count": -3,
    "ratio": 0.5,
    "wet": False,
    "tags": ["a", "7"],
    "box": {"sizes": [1, 2], "open": True},
}
SECOND = FIRST | {"item": "true", "wet": True}
weighed, scored = [], []


@dataclass
class Box:
    sizes: list[int]
    open: bool


def weigh(item: str, code: str, count: int, ratio: float, wet: bool, tags: list[str], box: Box):
    """Weigh an item."""
    weighed.append(locals() | {"box": vars(box)})
    return f"{len(weighed)} kg"


def reward(completion, row, reasoning_content):
    scored.append((completion, reasoning_content))
    return 1.0


SCALES = Tools([weigh], reward)


def calling(*arguments, **fields):
    calls = [
        {"id": call_id(n), "type": "function", "function": {"name": "weigh", "arguments": given}}
        for n, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def results(count):
    return [
        {"role": "tool", "tool_call_id": call_id(n), "name": "weigh", "content": f"{n + 1} kg"}
        for n in range(count)
    ]


@cache
class Model:
    def __init__(self, name):
        self.name, self.tokenizer = name, tokenizer_for(name)
        self.chat = chat_for(self.tokenizer)

    def render(self, messages, prompt=True):
        return self.tokenizer.apply_chat_template(
            messages, tools=SCALES.schemas, add_generation_prompt=prompt, tokenize=False
        )

    def writes(self, message):
        """The reply that the template makes of `message`, with reasoning if the prompt leaves room for it."""
        prompt, end = self.render([QUESTION]), ends_of(self.name)["tool_calls" in message]
        thinking = dict.fromkeys(("reasoning_content", "thinking"), "Hm.")
        wholes = [self.render([QUESTION, form], prompt=False) for form in (message | thinking, message)]
        whole = next((whole for whole in wholes if whole.startswith(prompt)), wholes[1])
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        reply = whole[len(re.sub(r"<[^<>]*\Z", "", shared)) :]
        if prompt.rstrip().endswith("<think>") and "</think>" not in reply:
            reply = "Hm.</think>" + reply
        return next(
            (reply.partition(e)[0] + e for e in (end, *ends_of(self.name)) if e in reply), reply + end
        )

    def takes_two_calls(self):
        try:
            return "Nord" in self.render([QUESTION, calling(SECOND, FIRST)], prompt=False)
        except jinja2.TemplateError:
            return False

    def read(self, text, tools=SCALES.schemas):
        context, tokens = self.chat.opening([QUESTION], SCALES.schemas), list(self.chat.encode(text))
        cut_off = tokens[-1] not in self.chat.stop_tokens
        return self.chat.read(context, tokens, self.chat.reply_text(tokens), tools, cut_off=cut_off)

    def after_thought(self, text):
        return "Hm.</think>" + text if self.chat.opened_reasoning() else text


def check_before_training(chat):
    config = build({"model.name": "m", "env.name": f"{__name__}:SCALES"})
    dataset = one_row({"prompt": [QUESTION]})
    dataset.check(Tasks(config.env, "."), chat, 10**5)


def test_enough_templates_are_covered():
    assert len(WITH_CALLS) - len(REFUSED) >= 70


@pytest.mark.parametrize("name", [name for name in WITH_CALLS if name not in REFUSED])
async def test_the_tool_runs_and_its_result_comes_back_as_the_template_writes_it(name, tmp_path):
    model = Model(name)
    arguments = [FIRST, SECOND] if model.takes_two_calls() else [FIRST]
    if name == "lfm2_2_5_vl_v2":  # it does not escape the quotes in a string, so nothing could read them back
        assert model.read(model.writes(calling(FIRST))).calls is None
        arguments[0] = FIRST | {"item": FIRST["item"].replace('"', "'")}
    call, answer = model.writes(calling(*arguments)), model.writes({"role": "assistant", "content": "Heavy."})
    engine = Dictated(model.chat, [call, answer])
    weighed.clear()
    check_before_training(model.chat)
    row, env = {"prompt": [QUESTION]}, {"processes": 0}
    played = await play_one(tmp_path, model.chat, engine, f"{__name__}:SCALES", row, env, max_new_tokens=2000)

    assert json.dumps(weighed, sort_keys=True) == json.dumps(arguments, sort_keys=True)  # tells 1 from True
    assert (played.turns, played.cut_turns, played.reward) == (2, 0, 1)
    assert not set(engine.replies[0][:-1] + engine.replies[1][:-1]) & set(model.chat.stop_tokens)
    assert scored[-1][0].strip() == "Heavy."
    assert model.read(call).reasoning == ("Hm." if "Hm." in call else "")
    context = model.chat.decode(engine.requests[1].tokens)
    whole = model.render([QUESTION, calling(*arguments), *results(len(arguments))])
    last_line = call.removesuffix(model.chat.decode(engine.replies[0][-1:]))[-30:]
    assert context.rpartition(last_line)[2] == whole.rpartition(last_line)[2]


@pytest.mark.parametrize("name", [name for name in WITH_CALLS if name not in REFUSED])
def test_a_turn_to_learn_is_read_back_as_it_was_given_or_else_refused(name):
    model, arguments, learned = Model(name), FIRST | {"item": "Tea"}, 0
    chat, answer = model.chat, {"role": "assistant", "content": "Heavy."}
    for message in (answer, answer | {"reasoning_content": "Hm."}, calling(arguments)):
        calls = "tool_calls" in message
        with suppress(EpisodeError):
            tokens = chat.reply_tokens(message, SCALES.schemas, calls=calls)
            parsed, learned = model.read(text := chat.decode(tokens)), learned + 1
            assert tokens[-1] == chat.encode(model.writes(message))[-1]
            assert text.count("<think>") <= (not chat.opened_reasoning())
            assert [call.arguments for call in parsed.calls] == [arguments] * calls
            assert parsed.content.strip() == message["content"]
            assert parsed.reasoning == message.get("reasoning_content", "")
    assert learned


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "gemma4_v9"])
@pytest.mark.parametrize("calls", [False, True])
def test_a_sampled_text_to_learn_gets_the_stop_token_of_its_kind(name, calls):
    chat, reply = Model(name).chat, {"role": "assistant", "content": "x"}
    assert (
        chat.decode(chat.reply_tokens(reply, None, calls=calls, as_sampled=True))
        == "x" + ends_of(name)[calls]
    )


@pytest.mark.parametrize("name", [*REFUSED, "gemma3", "llama3", "olmo3_think", "phi4_mini", "smollm2"])
def test_a_template_that_shows_no_tools_is_refused_though_the_prompt_has_the_tools_name(name):
    with pytest.raises(ConfigError, match="no place for tools. Use a model"):
        check_before_training(Model(name).chat)


@pytest.mark.parametrize("name", FORMS)
def test_a_call_that_is_cut_off_is_neither_an_answer_nor_run_in_part(name):
    model = Model(name)
    text = model.writes(calling(FIRST))
    start = text.index("weigh") + (len("weigh<|content_invoke_tool_json|>") if name == "inkling" else 3)
    for end in range(start, len(text), 3):
        assert model.read(text[:end]).calls in (None, [ToolCall("weigh", FIRST)]), text[:end]


@pytest.mark.parametrize("name", FORMS)
def test_a_call_with_a_piece_missing_is_not_an_answer_and_loses_no_argument(name):
    model = Model(name)
    text = model.writes(calling(FIRST))
    after = text.index("75001") + 5
    broken = text[:after] + text[after + 3 :]  # the mark that ends the value
    assert model.read(broken).calls is None


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gemma4_v9", "gptoss", "muse_spark"])
def test_a_call_inside_reasoning_is_not_run(name):
    model = Model(name)
    thought, _, rest = model.writes(calling(FIRST)).partition("Hm.")
    thought = thought if rest else "<|channel>thought\n"
    call = re.sub(r"\A\s*(</think>|<\|end\|>|<\|eom\|>)", "", rest or model.writes(calling(FIRST)))
    parsed = model.read(thought + call)
    assert not parsed.calls and not parsed.content.strip() and "75001" in parsed.reasoning
    assert parsed.calls is None, "it would be scored as the answer"


@pytest.mark.parametrize("name", FORMS)
def test_no_reply_crashes_or_stalls_the_reader(name, monkeypatch):
    if (
        name != "gemma4_v9"
    ):  # transformers' reader of that dialect of JSON needs the limit; our patterns must not
        monkeypatch.setattr("rollout.chat.replies.PARSE_SECONDS", 60)
    model = Model(name)
    text = model.writes(calling(FIRST))
    nested = text.replace("0.5", "[" * 100 + "]" * 100)
    assert model.read(nested).calls is None
    tags = set(re.findall(r"<[^<>]+>|\[[A-Z_]+\]", text))
    hostile = [
        text.replace("0.5", value) for value in ("[" * 9000, '"\\ud835"', "9" * 9000, "-" * 9000 + "1")
    ]
    hostile += [
        text.replace("0.5", piece * (20_000 // len(piece))) for piece in (*tags, " ", "'", '"\\', "<")
    ]
    for reply in hostile:
        began = time.process_time()
        parsed = model.read(reply)
        json.dumps([call.arguments for call in parsed.calls or ()], ensure_ascii=False).encode()
        assert time.process_time() - began < 2, reply[:600]


F = [ToolCall("f", {"x": 1})]
JSON = '{"name": "f", "arguments": {"x": 1}}'
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", f"So. [TOOL_CALLS] [{JSON}, {JSON}]", ("So.", "", F * 2)),
        ("qwen3", f"<tool_call>{JSON}", ("", "", F)),
        ("qwen3", f"<tool_call>{JSON}}}</tool_call>", ("", "", F)),
        ("qwen3", f"<think>Hm.</think>{JSON}", ("", "Hm.", F)),
        ("qwen3", f"<tool_call>{JSON}</tool_call></think>No.", ("No.", f"<tool_call>{JSON}</tool_call>", [])),
        ("qwen3", ' {"answer": 4}\n', (' {"answer": 4}\n', "", [])),
        ("qwen3", "So.\n<tool_ca", ("So.\n<tool_ca", "", None)),
        ("llama3_1", f"<|python_tag|>{JSON}", ("", "", F)),
        ("llama3_1", '{"name": "Ann"}<|eot_id|>', ('{"name": "Ann"}', "", [])),
        ("qwen3_coder", "<function=f></function>", ("<function=f></function>", "", None)),
        ("olmo3_instruct", "<function_calls>f(1)</function_calls>", (..., "", None)),
        ("olmo3_instruct", "<function_calls>f(x=exit())</function_calls>", (..., "", None)),
        ("mistral_large_4", '[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"x": 1}</s>', ("", "Hm.", F)),
        ("gptoss", HARMONY + ' to=functions.f <|constrain|>json<|message|>{"x":1}<|call|>', ("", "Hm.", F)),
        ("gptoss", HARMONY + "<|message|>Set to=1.<|return|>", ("Set to=1.", "Hm.", [])),
        ("gptoss", HARMONY + '<|message|>{"x":1}<|call|>', ('{"x":1}', "Hm.", None)),
        (
            "gptoss",
            HARMONY + "<|message|>1.<|end|><|start|>assistant<|channel|>final<|message|>5<|return|>",
            ("1.\n5", "Hm.", []),
        ),
        ("glm4moe", "f(x=1)<|observation|>", ("f(x=1)", "", None)),
        ("qwen3", "<think>No <tool_call> is needed.<|im_end|>", ("", "No <tool_call> is needed.", [])),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"x": 1e999}}</tool_call>', (..., "", None)),
        ("gptoss", "No channel.<|return|>", ("No channel.", "", [])),
    ],
)
def test_forms_that_models_write_and_templates_do_not(name, text, expected):
    content, reasoning, calls = expected
    assert Model(name).read(text) == ParsedReply(text if content is ... else content, reasoning, calls)


def test_without_tools_a_call_stays_in_the_answer():
    call = f"<tool_call>{JSON}</tool_call>"
    assert Model("qwen3").read(f"<think>Hm.</think>\n{call}", None) == ParsedReply(call, "Hm.", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  7\n", "  7\n"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "seven", "seven"),
        ({"$ref": "#/properties/x"}, "[7]", [7]),
        ({"$ref": "#/properties/x/anyOf/0", "anyOf": [{"type": "string"}]}, "7", "7"),
        ({}, "7", 7),
    ],
)
def test_the_schema_gives_bare_text_its_type(schema, text, value):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert Model("qwen3_coder").read(call, tools).calls == [ToolCall("f", {"x": value})]


@pytest.mark.parametrize("name", [*FORMS, "deepseekv3", "deepseekv3_v5", "deepseek_r1_distill", "gemma3"])
@pytest.mark.parametrize("arguments", [[{"item": "anvil"}], ['{"item": "anvil'], [{}, {"item": "anvil"}]])
def test_a_call_in_a_history_is_kept_or_refused(name, arguments):
    chat = Model(name).chat
    history = [calling(*arguments, content="So.", reasoning_content="Hm."), *results(len(arguments))]
    for render in (
        lambda: chat.opening([QUESTION, *history]),
        lambda: chat.continuation(list(chat.encode("Yes")), [QUESTION, *history]),
    ):
        try:
            text = chat.decode(render())
        except EpisodeError as error:
            assert "Send each tool call" in str(error)
            assert name in ("gemma3", "deepseek_r1_distill") or arguments != [{"item": "anvil"}]
        else:
            assert "anvil" in text and "1 kg" in text and text.count("Hm.") <= 1
