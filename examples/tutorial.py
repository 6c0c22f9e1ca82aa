"""The reward function of docs/tutorial.md."""

import re


def reward(completion: str, answer: str) -> float:
    """1 if the first number in the reply is the answer, and otherwise 0."""
    first_number = re.search(r"\d+", completion)
    return float(first_number is not None and first_number[0] == answer)
