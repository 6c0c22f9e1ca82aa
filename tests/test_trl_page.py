"""The part of docs/migrating.md that is about TRL, against our settings and the installed trl."""

import dataclasses
import json
import re

from trl import GRPOConfig

from tests.support.servers import ROOT
from trainer.config.schema import SETTINGS
from trainer.settings import Config, value_of

PAGE = (ROOT / "docs/migrating.md").read_text().partition("## From SkyRL")[0]
THEIRS = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}


def rows(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n#")[0]
    found = [[cell.strip("` ") for cell in row.split("|")[1:]] for row in re.findall(r"(?m)^\| `.*", section)]
    assert found
    return found


def value(cell):
    return None if cell == "unset" else json.loads(cell)


def test_every_setting_on_either_side_exists():
    ours = re.findall(r"[`' ]((?:run|model|data|env|engine|generator|trainer|track)\.[a-z_.]+)[`=]", PAGE)
    tables = "".join(re.findall(r"(?m)^\| In `GRPOConfig` .*\n((?:\|.*\n)+)", PAGE))
    theirs = re.findall(r"`(\w+)[`=]", " ".join(re.findall(r"(?m)^\|[^|]*", tables)))
    assert ours and set(ours) <= SETTINGS.keys()
    assert theirs and set(theirs) <= THEIRS.keys()


def test_every_default_is_the_real_one():
    for theirs, their_default, ours, our_default, *_ in rows("Defaults that differ"):
        assert (THEIRS[theirs], SETTINGS[ours].default) == (value(their_default), value(our_default)), ours
    for their_names, our_names, *_ in rows("The same meaning and default"):
        for theirs, ours in zip(their_names.split("`, `"), our_names.split("`, `"), strict=True):
            assert THEIRS[theirs] == value_of(Config(), ours), ours
