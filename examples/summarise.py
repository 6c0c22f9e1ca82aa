"""An agent that reads more than its context holds. When that is full, it goes on from a summary of its own."""

from openai import AsyncOpenAI, BadRequestError


async def agent(row: dict, base_url: str) -> float:
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:

        async def ask(history: list[dict], text: str) -> list[dict]:
            messages = [*history, {"role": "user", "content": text}]
            response = await client.chat.completions.create(model="policy", messages=messages)
            return [*messages, {"role": "assistant", "content": response.choices[0].message.content}]

        history: list[dict] = []
        for text in [*row["pages"], row["question"]]:
            try:
                history = await ask(history, text)
            except BadRequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                said = " ".join(message["content"] for message in history if message["role"] == "assistant")
                summary = await ask([], f"Sum up your notes: {said}")
                history = await ask([], f"So far: {summary[-1]['content']}\n{text}")
    return float(row["answer"] in history[-1]["content"].lower())
