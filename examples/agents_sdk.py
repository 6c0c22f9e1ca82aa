"""An agent on the openai-agents SDK, which calls the model through the Responses API."""

from agents import Agent, ModelBehaviorError, OpenAIProvider, RunConfig, Runner, function_tool
from openai import AsyncOpenAI


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


CALCULATOR = Agent(name="Calculator", instructions="Use the tool for sums.", model="policy", tools=[multiply])


async def agent(row: dict, base_url: str) -> float:
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        # With tracing on and OPENAI_API_KEY set, the SDK would upload every episode to OpenAI.
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
        try:
            result = await Runner.run(CALCULATOR, row["question"], run_config=config)
        except ModelBehaviorError:  # the model's own mistake, such as a call to a tool that does not exist
            return 0.0
    return float(row["answer"] in result.final_output.replace(",", ""))
