"""Self-play on TextArena. Each seat is a role, so a move is compared with that seat's moves in other games."""

import textarena
from openai import AsyncOpenAI

SEATS = ("first", "second")


async def play(row: dict, base_url: str) -> dict:
    game = textarena.make(row["game"])
    game.reset(num_players=2)
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        done = False
        while not done:
            seat, board = game.get_observation()
            messages = [{"role": "user", "content": board}]
            response = await client.chat.completions.create(model=SEATS[seat], messages=messages)
            done, _ = game.step(response.choices[0].message.content)
    rewards, details = game.close()
    # The seats' rewards add up to 0, so they cannot show progress. The score, which is only logged, can.
    was_fair = not any(seat["invalid_move"] for seat in details.values())
    roles = {name: rewards[seat] for seat, name in enumerate(SEATS)}
    return {"score": float(was_fair), "roles": roles, "ending": details[0]["reason"]}
