"""Keeps vLLM's CPU build from crashing on a seeded request whose prompt takes more than one pass.

vLLM samples after every chunk of a prompt, throws the token away, and winds the request's random generator back.
A CPU's generator cannot be wound back, and the error kills the engine. Long prompts are cut into chunks, and a
hybrid model's are cut at each block of the cache.
"""

from typing import Any


def never_rewind(runner: Any) -> None:
    """Hide the generators from the code that winds them back.

    The draws stay random, but the tokens that a seed gives then depend on where its prompt was cut.
    """
    bookkeeping = runner._bookkeeping_sync

    def without_generators(*args: object, **options: object) -> Any:
        batch = runner.input_batch
        generators, batch.generators = batch.generators, {}
        try:
            return bookkeeping(*args, **options)
        finally:
            batch.generators = generators

    runner._bookkeeping_sync = without_generators
