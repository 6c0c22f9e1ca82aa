"""Grades GSM8K with math-verify, which needs a main thread for its timeouts. A plain reward function has one."""

from math_verify import parse, verify


def reward(completion: str, row: dict) -> float:
    gold = row["answer"].rpartition("####")[2]
    marked = completion.rpartition("####")[2]  # the whole reply, if it has no such mark
    return float(verify(parse(gold), parse(marked)))
