"""Each way in which a task can show the model an image, and the ways that are refused."""

import base64
import socket
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
import pytest

from rollout import MCP, Step, Tools
from rollout.chat.image_files import open_image
from rollout.errors import EpisodeError
from tests.support.scripted import Dictated, play_group
from tests.support.templates import chat_for, tokenizer_for
from tests.support.tiny_vision import chat_of, file_of, picture

FIRST, SECOND = file_of(picture(1)), file_of(picture(2))
CALL = '<tool_call>{{"name": "{}", "arguments": {}}}</tool_call>'.format


def encoded(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{encoded(file)}"


@pytest.fixture(scope="module")
def chat(vision_model):
    return chat_of(vision_model("qwen3_vl"))


@pytest.fixture
def play(chat, tmp_path):
    async def play(name, *replies, row=None, chat=chat, **env):
        engine = Dictated(chat, [f"{reply}<|close|>" for reply in replies])
        play = partial(play_group, tmp_path, chat, name=f"{__name__}:{name}", row=row, env=env)
        try:
            return await play(engine)
        except EpisodeError as error:
            return SimpleNamespace(error=str(error))

    return play


def shown(group):
    """The pixels of each sequence's images."""
    return [[open_image(group.images[span.name]).tobytes() for span in one.images] for one in group.sequences]


def pixels(*seeds):
    return [picture(seed).tobytes() for seed in seeds]


class Shows:
    def __init__(self, row):
        self.row, self.turns = row, 0

    def reset(self):
        return [
            {
                "role": "user",
                "content": [{"type": "image", "image": picture(1)}, {"type": "text", "text": "?"}],
            }
        ]

    def step(self, action):
        self.turns += 1
        part = self.row.get("part", picture(2))
        return Step([{"role": "user", "content": ["x" * 500, part, action]}], 1.0, done=self.turns == 2)


@pytest.mark.parametrize("processes", [0, None])
async def test_an_environment_shows_images_and_a_cut_spares_them(play, chat, processes):
    group = await play("Shows", "a", processes=processes, max_observation_tokens=64)
    assert shown(group) == [pixels(1, 2)]
    [sequence], said = group.sequences, group.trajectories[0].messages[2]["content"]
    assert "characters cut" in said and said.endswith(f"[image:{sequence.images[1].name}]a")
    assert {*(t for span in sequence.images for t in sequence.tokens[span.start : span.end])} == {
        chat.processor.placeholder
    }


class Stays(Shows):
    def step(self, action):
        return super().step("")


async def test_a_placeholder_that_the_model_samples_is_no_image(play):
    assert shown(await play("Stays", "<|image_pad|>")) == [pixels(1, 2)]
    assert "their text holds <|image_pad|>" in (await play("Shows", "<|image_pad|>")).error


def look(seed: int):
    return (
        picture(seed)
        if seed == 1
        else [{"type": "text", "text": "Here:"}, {"type": "image", "image": SECOND}]
    )


def search(how: str):
    return {
        "data": {"name": "web", "image": "nginx"},
        "pair": ("See", picture(1)),
        "inside": {"a": picture(1)},
    }[how]


async def test_a_tools_data_is_no_image_and_no_image_is_shown_as_data(play):
    async def called(how):
        return await play("tools", CALL("search", f'{{"how": "{how}"}}'), "Done")

    assert (await called("data")).trajectories[0].messages[2][
        "content"
    ] == '{"name": "web", "image": "nginx"}'
    assert shown(await called("pair")) == [pixels(1)]
    assert "an image inside other data" in (await called("inside")).error


tools = Tools([look, search], lambda completion: 1.0)


async def test_a_tool_returns_an_image_or_parts(play):
    group = await play("tools", CALL("look", '{"seed": 1}'), CALL("look", '{"seed": 2}'), "Done")
    assert shown(group) == [pixels(1, 2)]


def __getattr__(name):
    if name != "served":
        raise AttributeError(name)
    return Tools([MCP([sys.executable, Path(__file__).with_name("unruly_mcp.py")])], lambda completion: 1.0)


@pytest.mark.slow
async def test_an_mcp_tool_returns_an_image(play):
    assert shown(await play("served", CALL("act", '{"how": "picture"}'), "Done")) == [[b"\xff\0\0" * 64]]


def user(*parts):
    return {"role": "user", "content": list(parts)}


async def completions(row, base_url):
    def image(file):
        return {"type": "image_url", "image_url": {"url": row.get("url") or data_url(file)}}

    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        messages = [user(image(FIRST), {"type": "text", "text": "?"})]
        reply = await client.chat.completions.create(model="m", messages=messages)
        if row.get("swap"):
            messages = [user(image(SECOND), {"type": "text", "text": "?"})]
        messages += [{"role": "assistant", "content": reply.choices[0].message.content}, user(image(SECOND))]
        await client.chat.completions.create(model="m", messages=messages)
    return 1


async def responses(row, base_url):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        first = user({"type": "input_image", "image_url": data_url(FIRST), "detail": "auto"})
        tools = [{"type": "function", "name": "look", "parameters": {}}]
        reply = await client.responses.create(model="m", input=[first], tools=tools)
        output = [{"type": "input_image", "image_url": data_url(SECOND)}]
        result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": output}
        await client.responses.create(model="m", input=[result], tools=tools, previous_response_id=reply.id)
    return 1


async def messages(row, base_url):
    def image(file):
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": encoded(file)},
        }

    async with anthropic.AsyncAnthropic(base_url=base_url, api_key="unused") as client:
        options = {
            "model": "m",
            "max_tokens": 99,
            "tools": [{"name": "look", "input_schema": {"type": "object"}}],
        }
        history = [user(image(FIRST))]
        reply = await client.messages.create(messages=history, **options)
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": [image(SECOND)]}
        await client.messages.create(
            messages=[*history, {"role": "assistant", "content": reply.content}, user(result)], **options
        )
    return 1


@pytest.mark.parametrize("api", ["completions", "responses", "messages"])
async def test_an_agent_sends_images_through_each_api(play, api):
    assert shown(await play(api, "a" if api == "completions" else CALL("look", "{}"), "Done")) == [
        pixels(1, 2)
    ]


async def test_a_history_with_another_image_in_the_same_place_is_a_new_sequence(play):
    assert shown(await play("completions", "a", row={"swap": True})) == [pixels(1), pixels(2, 2)]


async def test_no_url_is_fetched_and_no_path_is_read(play, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(FIRST)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for address, message in (
            (url, "no URL is ever fetched"),
            (str(path), "only from a local"),
            (path.as_uri(), "only from a local"),
        ):
            for name, row in (
                ("completions", {"url": address}),
                ("Shows", {"part": {"type": "image", "url": address}}),
            ):
                assert message in (await play(name, "a", row=row)).error
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_a_run_for_text_refuses_an_image_and_says_how_to_ask_for_them(play):
    group = await play("Shows", "a", chat=chat_for(tokenizer_for("qwen2_5")))
    assert "Set generator.image_kwargs = {}" in group.error
