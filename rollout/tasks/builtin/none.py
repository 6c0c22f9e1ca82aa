"""One reply to each prompt and no reward, for a run that learns from a teacher alone."""

from rollout.chat.messages import Row


async def no_reward(completion: str, row: Row) -> float:
    return 0.0
