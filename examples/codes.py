"""A reward function. Every cell of a CSV is text, so the answers keep their leading zeros."""

import re


def reward(completion: str, row: dict) -> float:
    return float(re.findall(r"\d+", completion)[-1:] == [row["answer"]])
