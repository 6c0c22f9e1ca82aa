"""Where a model's response template comes from, and what follows from its reasoning and turn boundaries."""

import json
import logging
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import pytest
from trl.rewards import think_format_reward

from buffer.errors import ConfigError
from rollout import Step
from rollout.chat.conversation import Conversation
from rollout.chat.template import Chat
from rollout.chat.tool_calls import ParsedReply, ToolCall
from rollout.errors import EpisodeError
from rollout.tasks.registry import Tasks
from tests.rollout.chat.test_tool_calls import (
    FIRST,
    QUESTION,
    SCALES,
    Model,
    calling,
    check_before_training,
    weighed,
)
from tests.support.data import one_row
from tests.support.rig import worker_spec
from tests.support.scripted import Dictated, play_one, sampled_text
from tests.support.servers import ROOT
from tests.support.templates import tokenizer_for
from trainer.config.parse import build
from trainer.launch.preflight import prepare
from trainer.model_files.tokenizer import load_tokenizer

MANUAL = re.search(
    r"```toml\n(\[generator.response_template.*?)```", (ROOT / "docs/tasks.md").read_text(), re.S
)
DESCRIBED = tomllib.loads(MANUAL[1])["generator"]["response_template"]
CALL = '<call>{"name": "f", "arguments": {"x": 1}}</call><|im_end|>'


@pytest.fixture
def with_template(model, tmp_path):
    def save(name, change=lambda template: template, **tokenizer_config):
        folder = shutil.copytree(model, tmp_path / "model")
        tokenizer = tokenizer_for(name)
        tokenizer.chat_template = change(tokenizer.chat_template)
        tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | tokenizer_config))
        return str(folder)

    return save


def unheard_of(template):
    return template.replace("tool_call>", "call>")


def read(chat, text):
    tokens = list(chat.encode(text))
    return chat.read(chat.opening([QUESTION]), tokens, chat.reply_text(tokens), SCALES.schemas, cut_off=False)


def test_an_unknown_form_is_refused_until_the_setting_describes_it(with_template, tmp_path):
    folder = with_template("qwen3", unheard_of)
    with pytest.raises(ConfigError, match="writes a tool call as .*<call>.* generator.response_template"):
        check_before_training(load_tokenizer(folder)[2])
    load_tokenizer(folder, None, DESCRIBED)[2].save(tmp_path)
    workers = Chat.load(tmp_path)
    check_before_training(workers)
    assert read(workers, "<think>Hm.</think>" + CALL) == ParsedReply("", "Hm.", [ToolCall("f", {"x": 1})])


@pytest.mark.parametrize("mark", ["[TOOL_CALLS]", "<|tool_call|>"])
def test_a_template_that_writes_its_calls_as_one_list_is_read(with_template, mark):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}"
        + mark
        + "{{ m.tool_calls "
        "| map(attribute='function') | list | tojson }}{% endif %}<|im_end|>{% endfor %}"
    )
    chat = load_tokenizer(with_template("qwen3", lambda _: template))[2]
    check_before_training(chat)
    assert read(chat, mark + ' [{"name": "f", "arguments": {}}]<|im_end|>').calls == [ToolCall("f", {})]


def test_a_template_that_shows_tools_but_writes_no_calls_needs_the_setting(with_template):
    folder = with_template("lfm2")
    with pytest.raises(ConfigError, match="writes no tool calls.* generator.response_template"):
        check_before_training(load_tokenizer(folder)[2])
    check_before_training(load_tokenizer(folder, None, DESCRIBED)[2])


async def test_a_template_that_only_tells_the_model_how_to_call_runs_its_tools(with_template, tmp_path):
    template = (
        '{% if tools %}{{ tools | tojson }} Write <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    chat = load_tokenizer(with_template("qwen3", lambda _: template))[2]
    check_before_training(chat)
    engine = Dictated(chat, [Model("qwen3").writes(calling(FIRST)), "Heavy.<|im_end|>"])
    played = await play_one(tmp_path, chat, engine, f"{__name__}:SCALES", max_new_tokens=2000)
    assert (played.turns, len(played.sequences)) == (2, 1)
    assert chat.decode(engine.requests[1].tokens).endswith(f"<|im_start|>{len(weighed)} kg<|im_end|>")


def test_reading_a_reply_leaves_a_users_cpu_timer_running():
    chat = Model("qwen3").chat
    before = signal.signal(signal.SIGVTALRM, print)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1000)
    try:
        read(chat, "Yes")
        assert signal.getsignal(signal.SIGVTALRM) is print
        assert signal.getitimer(signal.ITIMER_VIRTUAL)[0] > 900
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_the_tokenizers_own_response_template_is_used(with_template):
    chat = load_tokenizer(with_template("qwen3", unheard_of, response_template=DESCRIBED))[2]
    assert read(chat, CALL).calls == [ToolCall("f", {"x": 1})]


def test_a_tokenizers_template_that_misreads_gives_way_to_ours(with_template):
    chat = load_tokenizer(with_template("qwen3", response_template=DESCRIBED))[2]
    check_before_training(chat)
    assert read(chat, CALL.replace("call>", "tool_call>")).calls == [ToolCall("f", {"x": 1})]


@pytest.mark.parametrize(("setting", "fault"), [(DESCRIBED, "cannot read"), ({"fields": 1}, "is not valid")])
def test_a_setting_that_fails_is_refused(with_template, setting, fault):
    with pytest.raises(ConfigError, match=f"^generator.response_template {fault}"):
        load_tokenizer(with_template("qwen3"), None, setting)


SLOW = DESCRIBED | {"fields": DESCRIBED["fields"] | {"other": {"open_pattern": r"(?:a|aa)+(?<!a)b"}}}


async def test_a_pattern_that_blows_up_is_stopped_in_a_tasks_process_too(with_template, tmp_path):
    chat = load_tokenizer(with_template("qwen3", unheard_of), None, SLOW)[2]
    engine = Dictated(chat, ["a" * 20_000 + " b<|im_end|>", "Done<|im_end|>"])
    name, env = "tests.rollout.tasks.unruly:TOOLS", {"processes": 1}
    played = await play_one(tmp_path, chat, engine, name, env=env, max_new_tokens=30_000)
    assert "is malformed" in played.messages[2]["content"] and played.scored


def test_a_pattern_that_blows_up_costs_one_reply_a_second(with_template):
    chat, began = load_tokenizer(with_template("qwen3", unheard_of), None, SLOW)[2], time.thread_time()
    assert read(chat, "a" * 20_000 + " b").calls is None
    assert time.thread_time() - began < 4


def test_a_chat_file_without_a_reply_format_opens_and_parses_without_torch(tmp_path):
    Model("qwen3_coder").chat.save(tmp_path)
    form = json.loads((tmp_path / "chat.json").read_text())
    del form["replies"]
    (tmp_path / "chat.json").write_text(json.dumps(form))
    script = """
import pathlib, sys, rollout.worker
chat = rollout.worker.Chat.load(pathlib.Path(sys.argv[1]))
assert chat.read([], [0], "<tool_call><function=f></function></tool_call>", [], cut_off=False).calls
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)


class Doubts:
    def __init__(self, row):
        pass

    def step(self, action):
        return Step([{"role": "user", "content": "Sure?"}])


@pytest.mark.parametrize(
    ("name", "reply", "sequences"),
    [
        ("gptoss", "<|channel|>final<|message|>Yes<|return|>", 3),
        ("olmo3_instruct", "Yes<|endoftext|>", 3),
        ("olmo3_instruct", "Yes<|im_end|>", 1),
        ("inkling", "<|content_text|>Yes<|end_message|><|content_model_end_sampling|>", 1),
    ],
)
async def test_three_turns_have_the_templates_boundaries_and_train_what_was_sampled(
    name, reply, sequences, tmp_path
):
    model = Model(name)
    engine = Dictated(model.chat, [reply])
    played = await play_one(
        tmp_path, model.chat, engine, f"{__name__}:Doubts", env={"processes": 0}, max_turns=3
    )
    turn = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Sure?"}]
    assert model.chat.decode(engine.requests[-1].tokens) == model.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello?"}, *turn, *turn], add_generation_prompt=True, tokenize=False
    )
    assert "".join(sampled_text(model.chat, sequence) for sequence in played.sequences) == reply * 3
    assert (len(played.sequences), played.cut_turns) == (sequences, 0)


def test_with_no_observations_one_reply_follows_another():
    chat = Model("qwen2_5").chat
    tokens = chat.continuation(list(chat.encode("Yes<|im_end|>")), [])
    assert chat.decode(tokens) == "Yes<|im_end|>\n<|im_start|>assistant\n"


async def test_a_result_without_a_name_gets_that_of_its_call(tmp_path):
    model = Model("gptoss")
    engine, spec = (
        Dictated(model.chat, [model.writes(calling(FIRST))]),
        worker_spec(tmp_path, {}, context=10**5),
    )
    conversation = Conversation(engine.generate, model.chat, spec, 1.0, ())
    reply = await conversation.ask(await conversation.opening([QUESTION], SCALES.schemas), [QUESTION])
    context = await conversation.after(reply, [{"role": "tool", "tool_call_id": "a", "content": "1 kg"}])
    assert "<|call|><|start|>functions.weigh to=assistant" in model.chat.decode(context.tokens)
    assert (await conversation.read(reply, SCALES.schemas, stop=("75001",))).calls is None


def test_tool_calls_of_the_wrong_shape_get_a_clear_error():
    with pytest.raises(EpisodeError, match="tool_calls must be a list of"):
        Model("qwen3").chat.opening(
            [QUESTION, {"role": "assistant", "content": "", "tool_calls": "f()"}, QUESTION]
        )


def whole(completion, row):
    return completion == "Hm.</think>\n\nYes"


def apart(completion, row, reasoning_content):
    return (completion, reasoning_content) == ("Yes", "Hm.")


def apart_in_trls_form(completions, reasoning_content, **columns):
    return [(completions, reasoning_content) == (["Yes"], ["Hm."])]


REWARDS = [whole, apart, apart_in_trls_form]
FORMAT = [think_format_reward, whole]


async def test_a_reward_gets_the_whole_reply_unless_it_asks_for_the_reasoning_apart(tmp_path):
    chat = Model("qwen3_5_think").chat
    engine = Dictated(chat, ["Hm.</think>\n\nYes<|im_end|>"])
    assert (await play_one(tmp_path, chat, engine, f"{__name__}:REWARDS")).reward == 3


@pytest.mark.parametrize(
    ("name", "task", "warnings"),
    [("qwen3_5_think", "FORMAT", 1), ("qwen3", "FORMAT", 0)],
)
async def test_a_run_says_if_its_replies_begin_inside_a_tag(with_template, caplog, name, task, warnings):
    config = build({"model.name": with_template(name), "env.name": f"{__name__}:{task}"})
    rows = one_row({"prompt": [QUESTION]})
    with caplog.at_level(logging.INFO):
        await prepare(config, Tasks(config.env, "."), rows, rows, None)
    assert caplog.text.count("ends each prompt with <think>") == warnings
