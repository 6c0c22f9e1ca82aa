"""Our CPU time for one agent episode of many turns, beside only decoding the JSON that the agent sends.

The agent sends its whole history with each call, so the bytes grow as the square of the turns. The engine answers at
once. The episode is played in this process, so that the time of its event loop's thread can be measured.
"""

import json
import time
import urllib.request

import anyio

from benchmarks.common import report, scratch
from tests.support.scripted import Dictated, play_one
from tests.support.templates import chat_for, tokenizer_for

TURNS = (20, 200, 400)
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "the next room"}}\n</tool_call><|im_end|>'
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
]


def agent(row, base_url, turns):
    messages, sent, decoding = [{"role": "user", "content": row["prompt"]}], 0, 0.0
    for turn in range(turns):
        body = json.dumps({"model": "policy", "messages": messages, "tools": TOOLS}).encode()
        began = time.thread_time()
        json.loads(body)
        sent, decoding = sent + len(body), decoding + time.thread_time() - began
        with urllib.request.urlopen(f"{base_url}/chat/completions", body) as answer:
            reply = json.load(answer)["choices"][0]["message"]
        result = {
            "role": "tool",
            "tool_call_id": reply["tool_calls"][0]["id"],
            "content": f"Room {turn} is empty.",
        }
        messages += [reply, result]
    return {"score": 1.0, "bytes": sent, "decoding": decoding}


async def measure(turns: int) -> dict[str, float]:
    chat, env = chat_for(tokenizer_for("qwen2_5")), {"args": {"turns": turns}, "processes": 0}
    with scratch() as folder:
        began = time.thread_time()
        played = await play_one(
            folder,
            chat,
            Dictated(chat, [CALL]),
            "benchmarks.long_agent:agent",
            env=env,
            max_turns=turns,
            max_new_tokens=99,
        )
    assert played.turns == turns and len(played.sequences) == 1
    return played.metrics | {"seconds": time.thread_time() - began}


def main() -> None:
    results = {turns: anyio.run(measure, turns) for turns in TURNS}
    lines = [
        f"{turns} turns: {one['seconds']:.2f} s for {one['bytes'] / 1e6:.1f} MB, which is "
        f"{one['seconds'] / one['decoding']:.0f} times what decoding takes"
        for turns, one in results.items()
    ]
    report("long_agent", lines, results)


if __name__ == "__main__":
    main()
