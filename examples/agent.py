"""An agent on the stock OpenAI client. It drafts, checks its draft, then answers from a summary alone."""

from openai import AsyncOpenAI


async def agent(row: dict, base_url: str) -> float:
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:

        async def ask(messages: list[dict]) -> str:
            response = await client.chat.completions.create(model="policy", messages=messages)
            return response.choices[0].message.content

        history = [{"role": "user", "content": row["question"]}]
        history += [
            {"role": "assistant", "content": await ask(history)},
            {"role": "user", "content": "Check that."},
        ]
        notes = await ask(history)
        answer = await ask(
            [{"role": "user", "content": f"{row['question']}\nYour notes: {notes}\nAnswer in digits."}]
        )
    return float(row["answer"] in answer.replace(",", ""))
