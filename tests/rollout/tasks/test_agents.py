"""Agents on the real `openai` client, against the worker's endpoint."""

import asyncio
from contextlib import suppress

import anyio
import openai
import pytest

from rollout.errors import BadSample, EpisodeError
from tests.support.scripted import Dictated, play_one, sampled_text
from tests.support.templates import chat_for, tokenizer_for

END = "<|im_end|>"
HELLO = [{"role": "user", "content": "Hello?"}]
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
]
CALL = 'Wait.\n<tool_call>\n{"name":"look","arguments":{"at":"sky"}}\n</tool_call>'
CHAT = chat_for(tokenizer_for("qwen2_5"))
script = None


async def agent(row, base_url):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:

        async def ask(messages, **options):
            return await client.chat.completions.create(model="any", messages=messages, **options)

        return await script(ask, client)


def blocking_agent(row, base_url):
    with openai.OpenAI(base_url=base_url, api_key="unused") as client:
        assert client.models.list().data
        return len(client.chat.completions.create(model="any", messages=HELLO).choices[0].message.content)


@pytest.fixture
def run(tmp_path):
    async def run(function, replies=("One" + END, "Two" + END, "Three" + END), seconds=0.0, **options):
        global script
        script, run.engine = function, options.pop("engine", None) or Dictated(CHAT, replies, seconds)
        return await play_one(tmp_path, CHAT, run.engine, f"{__name__}:agent", **options)

    return run


def said(response):
    return response.choices[0].message


async def test_a_growing_history_is_one_sequence_under_one_salt(run):
    async def converse(ask, _):
        first = await ask(HELLO, temperature=0, top_p=0.1)
        assert (said(first).content, first.choices[0].finish_reason, first.usage.completion_tokens) == (
            "One",
            "stop",
            4,
        )
        await ask([*HELLO, said(first), {"role": "user", "content": [{"type": "text", "text": "More."}]}])
        return 0.5

    trajectory = await run(converse)
    assert [sampled_text(CHAT, s) for s in trajectory.sequences] == [
        f"One{END}Two{END}"
    ] and trajectory.reward == 0.5
    assert {(request.salt, request.temperature) for request in run.engine.requests} == {("rig:a:v0", 1.0)}


async def test_each_token_of_a_branched_or_edited_history_is_kept_once_in_its_own_context(run):
    async def branch(ask, _):
        history = [*HELLO, said(await ask(HELLO))]
        await asyncio.gather(
            *(ask([*history, {"role": "user", "content": side}]) for side in ("Left?", "Right?"))
        )
        await ask([*HELLO, {"role": "assistant", "content": "Edited."}, {"role": "user", "content": "So?"}])
        return 1

    sequences = (await run(branch, [word + END for word in ("One", "Two", "Three", "Four")])).sequences
    assert [sampled_text(CHAT, s).replace(END, " ") for s in sequences] == ["One Two ", "Three ", "Four "]
    contexts = [s.tokens[: span.start].tolist() for s in sequences for span in s.spans]
    assert contexts == [list(request.tokens) for request in run.engine.requests]
    assert "Edited." in CHAT.decode(contexts[3]) and "One" in CHAT.decode(contexts[2])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_comes_back_parsed_and_continues_from_its_own_tokens(run, stream):
    async def use_tool(ask, client):
        if stream:
            options = {"stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(
                model="any", messages=HELLO, tools=TOOLS, **options
            ) as events:
                response = await events.get_final_completion()
        else:
            response = await ask(HELLO, tools=TOOLS)
        (call,) = said(response).tool_calls
        assert (said(response).content, call.function.arguments) == ("Wait.", '{"at": "sky"}')
        assert response.choices[0].finish_reason == "tool_calls" and response.usage.total_tokens
        await ask(
            [*HELLO, said(response), {"role": "tool", "tool_call_id": call.id, "content": "Blue."}],
            tools=TOOLS,
        )
        return 1

    (sequence,) = (await run(use_tool, [CALL + END, "Done" + END])).sequences
    assert f"{CALL}{END}\n<|im_start|>user\n<tool_response>\nBlue." in CHAT.decode(sequence.tokens.tolist())


async def test_stop_strings_and_token_limits_are_honoured(run):
    async def limited(ask, _):
        stopped, cut = await ask(HELLO, stop="ne"), await ask(HELLO, max_tokens=2)
        assert (said(stopped).content, said(cut).content, cut.choices[0].finish_reason) == (
            "O",
            "Tw",
            "length",
        )
        return 1

    assert (await run(limited)).cut_turns == 1


async def test_bad_requests_and_wrong_addresses_get_clear_errors(run):
    urls = []

    async def misuse(ask, client):
        for options, message in (({"n": 2}, "n must be 1"), ({"tool_choice": "required"}, "Forced tools")):
            with pytest.raises(openai.BadRequestError, match=message):
                await ask(HELLO, **options)
        with pytest.raises(openai.BadRequestError, match="not valid"):
            await ask([{"content": "No role."}])
        urls.append(client.base_url)
        other = client.with_options(base_url=client.base_url.copy_with(path="/guess/v1"))
        with pytest.raises(openai.NotFoundError):
            await other.chat.completions.create(model="any", messages=HELLO)
        await ask(HELLO)
        return 1

    await run(misuse)
    await run(misuse)
    assert urls[0].host == "127.0.0.1" and urls[0].path != urls[1].path and len(urls[0].path) > 32


@pytest.mark.parametrize(("limit", "finish"), [({"max_turns": 3}, "max_turns"), ({"context": 260}, "length")])
async def test_an_agent_that_runs_into_a_limit_keeps_its_turns(run, limit, finish):
    async def endless(ask, _):
        history = list(HELLO)
        while True:
            history += [said(await ask(history)), *HELLO]

    trajectory = await run(endless, **limit)
    assert (trajectory.finish, trajectory.reward) == (finish, 0) and trajectory.turns >= 3


async def test_time_spent_generating_does_not_count_against_the_agent(run):
    async def hang(ask, _):
        await ask(HELLO)
        await ask(HELLO)
        await anyio.sleep(60)

    with pytest.raises(EpisodeError, match="The agent took longer"):
        await run(hang, seconds=1.2, env={"timeout_s": 1})
    assert len(run.engine.requests) == 2


async def test_an_agent_that_retries_past_its_limit_for_ever_times_out(run):
    async def stubborn(ask, _):
        while True:
            with suppress(openai.BadRequestError):
                await ask(HELLO)

    with pytest.raises(EpisodeError, match="The agent took longer"):
        await run(stubborn, max_turns=1, env={"timeout_s": 1})


async def test_a_call_that_the_client_repeats_after_a_timeout_is_sampled_once(run):
    async def impatient(ask, _):
        return len(said(await ask(HELLO, timeout=0.5)).content)

    trajectory = await run(impatient, seconds=1.0)
    assert (trajectory.reward, trajectory.turns) == (len("One"), 1)


async def test_an_engines_failure_voids_the_episode_even_if_the_agent_would_swallow_it(run):
    class Failing:
        async def generate(self, request):
            raise BadSample("wrong weights")

    async def swallow(ask, _):
        try:
            await ask(HELLO)
        except openai.OpenAIError:
            return 0

    with pytest.raises(BadSample):
        await run(swallow, engine=Failing())


async def test_an_agent_may_be_a_plain_function(tmp_path):
    assert (
        await play_one(tmp_path, CHAT, Dictated(CHAT, ["Four" + END]), f"{__name__}:blocking_agent")
    ).reward == 4
