"""The recipes parse. None is trained here."""

import pytest

from rollout.tasks.registry import Tasks
from tests.support.servers import ROOT
from trainer.config.parse import from_arguments


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda path: path.name)
def test_a_recipe_is_a_valid_config(path):
    config = from_arguments([str(path)])
    Tasks(config.env, ".")
    assert (
        config.generator.max_new_tokens
        < config.generator.max_context_tokens
        <= (config.trainer.micro_batch_tokens or 2048)
    )
