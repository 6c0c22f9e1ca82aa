"""Token handling for each family of chat templates, judged against transformers' own full render."""

import json

import pytest

from buffer.errors import ConfigError
from rollout import Step, Tools
from rollout.tasks.registry import Tasks
from tests.support.data import one_row
from tests.support.scripted import Dictated, play_one, sampled_text
from tests.support.templates import FAMILIES, chat_for, tokenizer_for
from trainer.config.parse import build

CALLS = {
    "qwen2_5": '<tool_call>\n{"name": "divide", "arguments": {"a": 6, "b": 3}}\n</tool_call>',
    "qwen3": '<tool_call>\n{"name": "divide", "arguments": {"a": 6, "b": 3}}\n</tool_call>',
    "llama3_1": '{"name": "divide", "parameters": {"a": 6, "b": 3}}',
    "llama3_2": '{"name": "divide", "parameters": {"a": 6, "b": 3}}',
    "mistral_medium_3_5": '[TOOL_CALLS]divide[ARGS]{"a": 6, "b": 3}',
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


class Replies:
    """The row says what to answer on each turn."""

    def __init__(self, row):
        self.left = row["observations"]

    async def step(self, action):
        return Step(self.left.pop(0), 1.0) if self.left else Step(reward=1.0, done=True)


def divide(a: int, b: int = 1):
    """Divide a by b."""
    if a == 13:
        raise OSError("the calculator is down")
    return {"quotient": a // b}


CALCULATOR = Tools([divide], lambda completion, row: len(completion))


class Family:
    def __init__(self, name, folder, **arguments):
        self.name, self.folder, self.end, self.arguments = name, folder, FAMILIES[name][1], arguments
        self.tokenizer = tokenizer_for(name)
        self.chat = chat_for(self.tokenizer, **arguments)
        self.space = " " if name == "mistral" else ""  # that template has the model write it

    def render(self, messages, **options):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **self.arguments, **options
        )

    async def play(self, replies, observations=(), prompt="Hello?", task="Replies", **generator):
        self.engine = Dictated(self.chat, [self.space + reply for reply in replies])
        row = {"prompt": prompt, "observations": observations}
        return await play_one(self.folder, self.chat, self.engine, f"{__name__}:{task}", row, **generator)

    @property
    def last_context(self):
        return self.chat.decode(self.engine.requests[-1].tokens)


@pytest.fixture(params=FAMILIES)
def family(request, tmp_path):
    return Family(request.param, tmp_path)


@pytest.mark.parametrize("cut_off", [False, True])
async def test_turn_boundaries_equal_a_full_render_and_added_tokens_carry_no_loss(family, cut_off):
    reply = "Yes" if cut_off else "Yes" + family.end
    trajectory = await family.play([reply], [[user("Sure?")], [user("Really?")]])
    assert family.last_context == family.render(
        [user("Hello?"), assistant("Yes"), user("Sure?"), assistant("Yes"), user("Really?")]
    )
    (sequence,) = trajectory.sequences
    assert sampled_text(family.chat, sequence) == (family.space + reply) * 3
    assert family.chat.encode(family.end)[0] in family.engine.requests[0].stop_tokens
    assert trajectory.truncated == cut_off


async def test_there_is_one_bos_and_any_order_of_roles_works(family):
    prompt = [{"role": "system", "content": "Be brief."}, user("Hello?")]
    observations = [[user("First."), user("Second.")], [{"role": "tool", "content": "Result."}], []]
    trajectory = await family.play(["Yes" + family.end], observations, prompt)
    text = family.last_context
    assert trajectory.turns == 4
    assert [text.index(word) for word in ("Be brief.", "First.", "Second.", "Result.")] == sorted(
        text.index(word) for word in ("Be brief.", "First.", "Second.", "Result.")
    )
    if bos := family.tokenizer.bos_token:
        assert text.startswith(bos) and text.count(bos) == 1


async def test_a_message_in_a_role_that_the_template_lacks_is_never_lost(family):
    await family.play(
        ["Yes" + family.end],
        [[{"role": "environment", "content": "正确"}]],
        [{"role": "Asker", "content": "Why?"}],
    )
    assert "Why?" in family.last_context and "正确" in family.last_context


async def test_training_uses_the_thinking_that_was_sampled(family):
    thought = "<think>\nHm.\n</think>\n\nYes"
    (sequence,) = (await family.play([thought + family.end], [[user("Sure?")]])).sequences
    assert "Hm." in family.last_context
    assert family.chat.decode(sequence.tokens.tolist()).startswith(family.last_context)
    if family.name == "qwen3":
        assert "Hm." not in family.render([user("Hello?"), assistant(thought), user("Sure?")])


async def test_template_arguments_apply_on_every_turn(tmp_path):
    family = Family("qwen3", tmp_path, enable_thinking=False)
    await family.play(["Yes" + family.end], [[user("Sure?")]])
    assert family.last_context.startswith(family.render([user("Hello?")]))
    assert family.last_context.count("<think>\n\n</think>") == 2


async def test_an_observation_that_overflows_on_turn_five_ends_the_trajectory(family):
    trajectory = await family.play(
        ["Yes" + family.end], [[user("More")]] * 4 + [[user("x" * 5000)]], context=5000
    )
    assert (trajectory.finish, trajectory.turns, trajectory.reward) == ("length", 5, 5)
    assert len(trajectory.sequences[0].spans) == 5 and "xx" not in family.chat.decode(
        trajectory.sequences[0].tokens.tolist()
    )


async def test_a_stop_string_ends_a_turn_which_the_template_then_closes(family):
    trajectory = await family.play(["<ask>Why</ask>"], [[user("Because.")]], stop=["</ask>"])
    assert family.engine.requests[0].stop_strings == ("</ask>",) and not trajectory.truncated
    assert family.last_context == family.render(
        [user("Hello?"), assistant("<ask>Why</ask>"), user("Because.")]
    )


def test_a_prompt_that_fits_only_without_its_template_and_tools_is_found_first(family):
    def check(task, limit):
        config = build({"model.name": "m", "env.name": f"{__name__}:{task}"})
        one_row({"prompt": "Hello?"}, place="line 7").check(Tasks(config.env, "."), family.chat, limit)

    length = len(family.chat.encode(family.render([user("Hello?")])))
    check("Replies", length + 1)
    with pytest.raises(
        ConfigError, match=f"rows.csv, line 7: With the chat template the prompt has {length} tokens"
    ):
        check("Replies", length)
    with pytest.raises(
        ConfigError,
        match="line 7: With the chat template and tools" if family.name in CALLS else "no place for tools",
    ):
        check("CALCULATOR", length + 1)


@pytest.mark.parametrize("name", CALLS)
async def test_a_tool_call_and_its_result_equal_a_full_render(name, tmp_path):
    family = Family(name, tmp_path)
    trajectory = await family.play([CALLS[name] + family.end, "Two." + family.end], task="CALCULATOR")
    call = {
        "id": "call00000",
        "type": "function",
        "function": {"name": "divide", "arguments": {"a": 6, "b": 3}},
    }
    result = {"role": "tool", "tool_call_id": "call00000", "name": "divide", "content": '{"quotient": 2}'}
    messages = [user("Hello?"), assistant("") | {"tool_calls": [call]}, result]
    assert family.last_context == family.render(messages, tools=CALCULATOR.schemas)
    assert (trajectory.turns, trajectory.reward) == (2, len("Two."))


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        ({"name": "add", "arguments": {}}, "no such tool"),
        ({"name": "divide", "arguments": {"a": "six"}}, "Expected `int`"),
        ({"name": "divide", "arguments": {"a": 1, "b": 0}}, "by zero"),
        ("oops", "is malformed"),
    ],
)
async def test_the_models_mistakes_with_a_tool_are_shown_to_it(tmp_path, call, shown):
    family = Family("qwen2_5", tmp_path)
    await family.play([f"<tool_call>{json.dumps(call)}</tool_call>", "Sorry."], task="CALCULATOR")
    assert shown in family.last_context.rpartition("<tool_response>")[2]


async def test_a_tools_own_failure_is_an_error_and_no_reward(tmp_path):
    with pytest.raises(Exception, match="the calculator is down"):
        await Family("qwen2_5", tmp_path).play([CALLS["qwen2_5"].replace("6", "13")], task="CALCULATOR")


def test_a_tools_schema_comes_from_its_signature():
    parameters = {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}},
        "required": ["a"],
    }
    assert CALCULATOR.schemas[0]["function"] == {
        "name": "divide",
        "description": "Divide a by b.",
        "parameters": parameters,
    }
