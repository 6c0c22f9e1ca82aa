"""An agent on Anthropic's client. It runs a tool for the model until the model answers."""

from anthropic import AsyncAnthropic

MULTIPLY = {
    "name": "multiply",
    "description": "Multiply two integers.",
    "input_schema": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
}


def run_tool(name: str, arguments: dict) -> str:
    a, b = arguments.get("a"), arguments.get("b")
    if name == "multiply" and isinstance(a, int) and isinstance(b, int):
        return str(a * b)
    return "Error: the only tool is multiply, which takes the integers a and b."


async def agent(row: dict, base_url: str) -> float:
    messages = [{"role": "user", "content": row["question"]}]
    async with AsyncAnthropic(base_url=base_url, api_key="unused") as client:
        while True:  # generator.max_turns ends it, with a reward of 0
            reply = await client.messages.create(
                model="policy", max_tokens=256, messages=messages, tools=[MULTIPLY]
            )
            if reply.stop_reason != "tool_use":
                return float(row["answer"] in reply.content[0].text.replace(",", ""))
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": run_tool(block.name, block.input)}
                for block in reply.content
                if block.type == "tool_use"
            ]
            messages += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": results},
            ]
