"""The three APIs through the real `openai`, `openai-agents` and `anthropic` packages."""

import json
import re
from types import SimpleNamespace

import agents
import aiohttp
import anthropic
import openai
import pytest

from rollout.tasks.agent_apis.server import MAX_BODY
from rollout.tasks.agent_apis.unused import MOST_NAMES
from tests.support.scripted import Dictated, play_one, sampled_text
from tests.support.templates import chat_for, tokenizer_for

agents.set_tracing_disabled(True)  # or the SDK would send traces to OpenAI

END = "<|im_end|>"
CHAT = chat_for(tokenizer_for("qwen3"))
HELLO = [{"role": "user", "content": "Hello?"}]
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
LOOK = {"name": "look", "description": "Look.", "parameters": SCHEMA}
# The template would write these calls with spaces, so rendering them again would give other tokens.
CALLS = "\n".join(
    f'<tool_call>\n{{"name":"look","arguments":{{"at":"{at}"}}}}\n</tool_call>' for at in ("sky", "sea")
)
TOOL_REPLIES = [f"<think>\nHmm.\n</think>\n\nWait.\n{CALLS}{END}", f"<think>\nSo.\n</think>\n\nBlue.{END}"]
RESULTS = (
    "\n<|im_start|>user\n<tool_response>\nThe sky is blue.\n</tool_response>"
    f"\n<tool_response>\nThe sea is blue.\n</tool_response>{END}\n<|im_start|>assistant\n"
)
PLAIN = {
    "chat/completions": {"messages": HELLO},
    "responses": {"input": HELLO},
    "messages": {"messages": HELLO, "max_tokens": 9},
}
script = None


async def agent(row, base_url):
    async with (
        openai.AsyncOpenAI(base_url=base_url, api_key="unused") as for_openai,
        anthropic.AsyncAnthropic(base_url=base_url, api_key="unused") as for_anthropic,
        aiohttp.ClientSession() as session,
    ):

        async def post(route, body):
            data = body if isinstance(body, bytes) else json.dumps(PLAIN.get(route, {}) | body)
            async with session.post(f"{base_url}/{route}", data=data) as response:
                return response.status, await response.json()

        await script(SimpleNamespace(openai=for_openai, anthropic=for_anthropic, post=post))
    return 1


@pytest.fixture
def run(tmp_path):
    async def run(
        function, replies=("One" + END, "Two" + END, "Three" + END), seconds=0.0, chat=CHAT, **options
    ):
        global script
        script, run.engine, run.warnings = function, Dictated(chat, replies, seconds), []
        return await play_one(
            tmp_path, chat, run.engine, f"{__name__}:agent", warn=run.warnings.append, **options
        )

    return run


def look(at: str) -> str:
    """Look."""
    return f"The {at} is blue."


async def on_chat_completions(clients, stream):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    options = {"model": "policy", "messages": messages, "tools": [{"type": "function", "function": LOOK}]}
    options["extra_body"] = {"separate_reasoning": True}
    for expected in (("Hmm.", "Wait."), ("So.", "Blue.")):
        if stream:
            async with clients.openai.chat.completions.stream(**options) as events:
                reply = (await events.get_final_completion()).choices[0].message
        else:
            reply = (await clients.openai.chat.completions.create(**options)).choices[0].message
        assert (reply.reasoning_content, reply.content) == expected
        messages.append(reply)
        for call in reply.tool_calls or ():
            result = look(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def on_responses(clients, stream, by_id=False):
    options = {
        "model": "policy",
        "instructions": "Be brief.",
        "input": HELLO,
        "tools": [{"type": "function"} | LOOK],
    }
    for expected in (("Hmm.", "Wait."), ("So.", "Blue.")):
        if stream:
            async with clients.openai.responses.stream(**options) as events:
                deltas = [event.delta async for event in events if event.type.endswith("text.delta")]
                reply = await events.get_final_response()
            assert tuple(deltas) == expected
        else:
            reply = await clients.openai.responses.create(**options)
            openai.types.responses.Response.model_validate(reply.to_dict())
        assert (reply.output[0].content[0].text, reply.output_text) == expected
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": look(**json.loads(c.arguments))}
            for c in reply.output[2:]
        ]
        if by_id:
            options |= {"previous_response_id": reply.id, "input": results}
        else:
            options["input"] = [*options["input"], *reply.output, *results]


async def on_responses_by_id(clients, stream):
    await on_responses(clients, stream, by_id=True)


async def on_anthropic(clients, stream, thinking=True):
    messages = list(HELLO)
    options = {"model": "policy", "max_tokens": 200, "system": "Be brief.", "messages": messages}
    options["tools"] = [{"name": "look", "description": "Look.", "input_schema": SCHEMA}]
    options |= {"thinking": {"type": "adaptive"}} if thinking else {}
    for thought, text, reason in (("Hmm.", "Wait.", "tool_use"), ("So.", "Blue.", "end_turn")):
        if stream:
            async with clients.anthropic.messages.stream(**options) as events:
                reply = await events.get_final_message()
        else:
            reply = await clients.anthropic.messages.create(**options)
            anthropic.types.Message.model_validate(reply.to_dict())
        assert [b.thinking for b in reply.content if b.type == "thinking"] == [thought] * thinking
        assert (reply.content[thinking].text, reply.stop_reason) == (text, reason)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": look(**block.input)}
            for block in reply.content[thinking + 1 :]
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


async def on_anthropic_without_thinking(clients, stream):
    await on_anthropic(clients, stream, thinking=False)


async def run_sdk(clients, stream):
    tool = agents.function_tool(look, strict_mode=False)
    looker = agents.Agent(name="Looker", instructions="Be brief.", model="policy", tools=[tool])
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=clients.openai))
    if not stream:
        return (await agents.Runner.run(looker, "Hello?", run_config=config)).final_output
    result = agents.Runner.run_streamed(looker, "Hello?", run_config=config)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def on_the_agents_sdk(clients, stream):
    assert await run_sdk(clients, stream) == "Blue."


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "play",
    [
        on_chat_completions,
        on_responses,
        on_responses_by_id,
        on_the_agents_sdk,
        on_anthropic,
        on_anthropic_without_thinking,
    ],
)
async def test_reasoning_and_tool_calls_continue_from_the_sampled_tokens(run, play, stream):
    (sequence,) = (await run(lambda clients: play(clients, stream), TOOL_REPLIES)).sequences
    first, second = run.engine.requests
    opening = CHAT.decode(first.tokens)
    assert (
        opening.startswith("<|im_start|>system\nBe brief.")
        and '"name": "look", "description": "Look."' in opening
    )
    assert CHAT.decode(sequence.tokens.tolist()) == opening + RESULTS.join(TOOL_REPLIES)
    assert sampled_text(CHAT, sequence) == "".join(TOOL_REPLIES)
    assert first.salt == second.salt == "rig:a:v0" and run.warnings == []


async def test_anthropics_tool_runner_continues_a_thread_with_its_system_prompt_and_tools(run):
    @anthropic.beta_async_tool(name="look")
    async def look_async(at: str) -> str:
        """Look."""
        return look(at)

    async def use_runner(clients):
        runner = clients.anthropic.beta.messages.tool_runner(
            model="policy", max_tokens=200, system="Be brief.", messages=HELLO, tools=[look_async]
        )
        assert (await runner.until_done()).content[0].text == "Blue."

    replies = [TOOL_REPLIES[0], *TOOL_REPLIES]
    (sequence,) = (await run(use_runner, replies)).sequences
    text = CHAT.decode(sequence.tokens.tolist())
    assert text.startswith("<|im_start|>system\nBe brief.") and text.endswith(RESULTS.join(replies))


async def test_a_history_from_elsewhere_is_rendered_alike_in_every_api(run):
    call = {"name": "look", "arguments": '{"at": "sky"}'}
    chat = [
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning_content": "Hmm.",
            "tool_calls": [{"id": "x", "function": call}],
        },
        {"role": "tool", "tool_call_id": "x", "content": "Blue."},
    ]
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "x"} | call,
        {"type": "function_call_output", "call_id": "x", "output": [{"type": "input_text", "text": "Blue."}]},
    ]
    said = [
        {"type": "thinking", "thinking": "Hmm.", "signature": "s"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "x", "name": "look", "input": {"at": "sky"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "x", "content": [{"type": "text", "text": "Blue."}]}
    turns = [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]

    async def send(clients):
        await clients.post("chat/completions", {"messages": HELLO + chat})
        await clients.post("responses", {"input": HELLO + items})
        await clients.post("messages", {"messages": HELLO + turns})

    await run(send)
    assert len(run.engine.requests) == 3
    (prompt,) = {CHAT.decode(request.tokens) for request in run.engine.requests}
    assert 'Hmm.\n</think>\n\nWait.\n<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}' in prompt
    assert "<tool_response>\nBlue." in prompt and run.warnings == []


@pytest.mark.parametrize(
    ("family", "arguments"),
    [("qwen3", '{"at": "sk'), ("qwen3_5_think", '{"at": "sk'), ("deepseekv3", '{"at": "sky"}')],
)
async def test_a_call_that_is_hard_to_render_is_kept_or_refused_and_never_erased(run, family, arguments):
    call = {"name": "look", "arguments": arguments}
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "x", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "x", "content": "Blue."},
    ]
    items = [
        {"type": "function_call", "call_id": "x"} | call,
        {"type": "function_call_output", "call_id": "x", "output": "Blue."},
    ]
    chat = chat_for(tokenizer_for(family))

    async def send(clients):
        for route, body in (
            ("chat/completions", {"messages": HELLO + messages}),
            ("responses", {"input": HELLO + items}),
        ):
            status, answer = await clients.post(route, body)
            if status == 200:
                assert re.search(r"(?s)look.*sk.*Blue", chat.decode(run.engine.requests[-1].tokens))
            else:
                assert status == 400 and "template" in answer["error"]["message"]
        await ask_responses(clients)

    await run(send, chat=chat)


async def test_a_tool_call_that_cannot_be_read_comes_back_as_text(run):
    async def ask(clients):
        reply = await ask_responses(clients, tools=[{"type": "function"} | LOOK])
        assert '{"name": "look", "argu' in reply.output_text and len(reply.output) == 1

    await run(ask, ['<tool_call>\n{"name": "look", "argu\n</tool_call>' + END])


async def test_reasoning_tells_equal_replies_apart_and_editing_it_starts_a_new_sequence(run):
    async def choose(clients):
        for _ in range(2):
            await clients.post("chat/completions", {"separate_reasoning": True})
        for reasoning in ("First.", "Edited."):
            reply = {"role": "assistant", "content": "Yes.", "reasoning_content": reasoning}
            await clients.post("chat/completions", {"messages": [*HELLO, reply, *HELLO]})

    replies = [f"<think>\n{thought}\n</think>\n\nYes.{END}" for thought in ("First.", "Second.", "Third.")]
    sequences = (await run(choose, replies)).sequences
    assert [sampled_text(CHAT, s) for s in sequences] == [replies[0] + replies[2], replies[1], replies[2]]


async def test_stop_strings_and_token_limits_are_reported_in_each_apis_words(run):
    async def limited(clients):
        create = clients.anthropic.messages.create
        stopped = await create(model="policy", max_tokens=9, messages=HELLO, stop_sequences=["e", "ne"])
        assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
            "O",
            "stop_sequence",
            "ne",
        )
        cut = await create(model="policy", max_tokens=2, messages=HELLO)
        assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("Tw", "max_tokens", 2)
        cut = await clients.openai.responses.create(model="policy", input="Hello?", max_output_tokens=2)
        assert (cut.output_text, cut.status, cut.incomplete_details.reason) == (
            "Th",
            "incomplete",
            "max_output_tokens",
        )

    assert (await run(limited)).cut_turns == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("reply", "output"), [("Endless" + END, "End"), (END, "")])
async def test_the_sdk_takes_a_reply_that_is_empty_or_that_the_run_cut_off(run, stream, reply, output):
    async def ask(clients):
        assert await run_sdk(clients, stream) == output

    assert (await run(ask, [reply], max_new_tokens=3)).turns == 1


async def test_counting_tokens_uses_no_turn(run):
    async def count(clients):
        counts = [
            await clients.anthropic.messages.count_tokens(model="policy", messages=HELLO),
            await clients.openai.responses.input_tokens.count(model="policy", input=HELLO),
            (await clients.anthropic.messages.create(model="policy", max_tokens=9, messages=HELLO)).usage,
        ]
        assert {counted.input_tokens for counted in counts} == {len(CHAT.opening(HELLO))}
        assert [model.display_name async for model in clients.anthropic.models.list()] == ["policy"]

    trajectory = await run(count, max_turns=1)
    assert (trajectory.turns, trajectory.finish, trajectory.reward) == (1, "done", 1)


def ask_responses(clients, text="Hello?", **options):
    return clients.openai.responses.create(model="policy", input=text, **options)


def ask_anthropic(clients, text="Hello?", **options):
    messages = [{"role": "user", "content": text}]
    return clients.anthropic.messages.create(model="policy", max_tokens=9, messages=messages, **options)


@pytest.mark.parametrize(("ask", "package"), [(ask_responses, openai), (ask_anthropic, anthropic)])
async def test_limits_are_errors_that_the_client_does_not_retry(run, ask, package):
    async def exceed(clients):
        for text, limit in (("Hello?" * 99, "max_context_tokens"), ("Hello?", "max_turns")):
            with pytest.raises(package.BadRequestError, match=f"generator.{limit}") as refused:
                await ask(clients, text)
                await ask(clients, text)
            assert refused.value.request.headers["x-stainless-retry-count"] == "0"

    trajectory = await run(exceed, max_turns=1, context=200)
    assert (trajectory.turns, trajectory.finish, trajectory.reward) == (1, "max_turns", 1)


@pytest.mark.parametrize("ask", [ask_responses, ask_anthropic])
async def test_a_call_that_the_client_repeats_after_a_timeout_is_sampled_once(run, ask):
    assert (await run(lambda clients: ask(clients, timeout=0.5), seconds=0.8)).turns == 1


def user_sends(*parts):
    return [{"role": "user", "content": list(parts)}]


IGNORED = {
    "chat/completions": (
        {
            "logit_bias": {"5": 100},
            "logprobs": True,
            "messages": [HELLO[0] | {"name": "Ann"}],
            "tools": [{"type": "function", "function": LOOK | {"strict": True}}],
        },
        ["logit_bias", "logprobs", "messages.name", "tools.function.strict"],
    ),
    "responses": (
        {
            "reasoning": {"effort": "low"},
            "text": {"verbosity": "low"},
            "parallel_tool_calls": False,
            "input": user_sends({"type": "input_text", "text": "Hello?", "novel": 0}),
        },
        ["reasoning", "text.verbosity", "parallel_tool_calls", "input.content.novel"],
    ),
    "messages": (
        {
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        },
        ["thinking.budget_tokens", "system.cache_control"],
    ),
}


@pytest.mark.parametrize("route", IGNORED)
async def test_each_field_that_is_not_acted_on_is_named_once(run, route):
    body, names = IGNORED[route]

    async def send(clients):
        for model in ("policy", "policy"):
            common = {
                "temperature": 0,
                "top_p": 0.5,
                "not_yet_invented": False,
                "unset": None,
                "model": model,
            }
            assert (await clients.post(route, body | common))[0] == 200

    await run(send)
    named = [warning.removeprefix("An agent sent ").partition(",")[0] for warning in run.warnings]
    others = ["temperature", "top_p", "not_yet_invented"]
    assert sorted(named) == sorted(names + others)
    assert "generator.temperature applies" in run.warnings[named.index("temperature")]
    assert {request.temperature for request in run.engine.requests} == {1.0}


async def test_options_outside_the_body_are_named_and_made_up_names_cannot_flood_the_log(run):
    async def send(clients):
        await ask_anthropic(clients, extra_query={"mode": "fast"}, extra_headers={"anthropic-beta": "novel"})
        await clients.post("responses", {f"field{n}": n for n in range(500)})

    await run(send)
    assert "query parameter mode" in run.warnings[0] and "header anthropic-beta" in run.warnings[1]
    assert len(run.warnings) == MOST_NAMES + 1 and "No more are named" in run.warnings[-1]


REFUSED = [
    (
        "chat/completions",
        {"messages": user_sends({"type": "image_url", "image_url": {}})},
        "image_url.url is missing",
    ),
    ("chat/completions", {"response_format": {"type": "json_object"}}, "response_format is refused"),
    (
        "chat/completions",
        {"messages": [HELLO[0] | {"tool_calls": [{}]}]},
        "tool_calls.function.name is missing",
    ),
    ("responses", {"input": user_sends({"type": "input_file"})}, "input.content.type = 'input_file'"),
    ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "input.type = 'item_reference'"),
    ("responses", {"input": []}, "no messages"),
    ("responses", {"tools": [{"type": "web_search"}]}, "tools.type = 'web_search'"),
    ("responses", {"tool_choice": {"type": "function", "name": "look"}}, "tool_choice is refused"),
    ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format is refused"),
    ("responses", {"previous_response_id": "other"}, "'other' names no response"),
    ("responses", {"conversation": "c"}, "conversation is not supported"),
    ("responses", {"background": True}, "background is not supported"),
    ("responses", {"max_output_tokens": 0}, "not valid at max_output_tokens"),
    ("messages", {"messages": user_sends({"type": "document"})}, "messages.content.type = 'document'"),
    ("messages", {"messages": [*HELLO, {"role": "assistant", "content": "I"}]}, "cannot be prefilled"),
    ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.type = 'bash_20250124'"),
    ("messages", {"tool_choice": {"type": "any"}}, "tool_choice is refused"),
    ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "output format is refused"),
    (
        "messages",
        {"thread": {"type": "continue", "previous_message_id": "other"}},
        "'other' names no response",
    ),
    ("messages", {"thread": {"type": "fork"}}, "thread.type = 'fork'"),
    ("messages", {"system": 7}, "not valid at system"),
    *(
        (route, body, "must be a JSON object")
        for route in PLAIN
        for body in (b"[]", b'{"\xff":1}', b'{"a":' * 10**5)
    ),
]


async def test_what_cannot_be_done_is_refused_by_name_in_the_apis_own_form(run):
    async def send(clients):
        for route, body, cause in REFUSED:
            status, answer = await clients.post(route, body)
            assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), cause
            assert cause in answer["error"]["message"] and ("type" in answer) == (route == "messages")
        with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
            await ask_anthropic(clients, "x" * MAX_BODY)
        with pytest.raises(openai.NotFoundError, match="POST /embeddings is not served.*POST /responses"):
            await clients.openai.embeddings.create(model="policy", input="Hello?")
        with pytest.raises(
            anthropic.NotFoundError, match="GET /messages/batches is not served.*not_found_error"
        ):
            await clients.anthropic.messages.batches.list()
        await ask_responses(clients)

    assert (await run(send)).turns == 1


def with_one_value_replaced(value, other):
    yield other
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for changed in with_one_value_replaced(value[key], other):
                copy = value.copy()
                copy[key] = changed
                yield copy


async def test_a_wrong_value_anywhere_gets_an_answer_or_a_400(run):
    call = {"name": "look", "arguments": "{}"}
    use = {"type": "tool_use", "id": "x", "name": "look", "input": {}}
    bodies = {
        "chat/completions": {
            "messages": [
                *HELLO,
                {"role": "assistant", "tool_calls": [{"id": "x", "function": call}]},
                {"role": "tool", "tool_call_id": "x", "content": "Blue."},
            ],
            "tools": [{"type": "function", "function": LOOK}],
        },
        "responses": {
            "input": [*HELLO, {"type": "function_call", "call_id": "x"} | call],
            "tools": [{"type": "function"} | LOOK],
        },
        "messages": {
            "messages": [
                *HELLO,
                {"role": "assistant", "content": [use]},
                *user_sends({"type": "tool_result", "tool_use_id": "x"}),
            ]
        },
    }

    async def send(clients):
        for route, body in bodies.items():
            for other in (None, 7, "x", [[]], {"x": {}}):
                for changed in with_one_value_replaced(body, other):
                    assert (await clients.post(route, json.dumps(changed).encode()))[0] in (200, 400), changed

    await run(send, TOOL_REPLIES[:1], max_turns=10**4)


@pytest.mark.parametrize(
    ("name", "replies", "contents"),
    [
        ("qwen3", TOOL_REPLIES, ["<think>\nHmm.\n</think>\n\nWait.", "<think>\nSo.\n</think>\n\nBlue."]),
        (
            "qwen2_5",
            [f"<think>a</think> <answer>4</answer>{END}", "<think>b"],
            ["<think>a</think> <answer>4</answer>", "<think>b"],
        ),
        (
            "gptoss",
            [
                "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>"
            ],
            ["4"],
        ),
    ],
)
async def test_chat_completions_leave_think_tags_in_the_content(run, name, replies, contents):
    async def read_and_send_back(clients):
        messages = [*HELLO]
        for content in contents:
            _, body = await clients.post(
                "chat/completions", {"messages": messages, "tools": [{"type": "function", "function": LOOK}]}
            )
            reply = body["choices"][0]["message"]
            assert reply["content"] == content
            messages += [reply, *HELLO]

    played = await run(read_and_send_back, replies, chat=chat_for(tokenizer_for(name)))
    assert (played.turns, len(played.sequences)) == (len(contents), 1)
