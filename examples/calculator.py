"""Tools from plain functions. The model's own chat template presents them."""

from rollout import Tools


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


def reward(completion: str, row: dict) -> float:
    return float(row["answer"] in completion.replace(",", ""))


task = Tools([multiply], reward)
