"""The manual against the code. `python -m tests.test_docs` rewrites the lists of docs/settings.md."""

import itertools
import re

import pytest

from tests.support.servers import ROOT
from trainer.config.schema import SETTINGS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SETTINGS_PAGE = ROOT / "docs" / "settings.md"


def settings_page():
    text = SETTINGS_PAGE.read_text().partition("\n## ")[0]
    for table, settings in itertools.groupby(
        SETTINGS.values(), lambda setting: setting.name.rpartition(".")[0]
    ):
        text += f"\n## {table}\n\n"
        for setting in settings:
            default = (
                setting.shown_default if setting.shown_default == "unset" else f"`{setting.shown_default}`"
            )
            text += f"- `{setting.name}` ({default}): {setting.help.replace('<', '&lt;')}\n"
    return text


def test_the_settings_page_agrees_with_the_code():
    assert SETTINGS_PAGE.read_text() == settings_page(), "run: python -m tests.test_docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_setting_that_a_page_names_exists(page):
    text = page.read_text()
    # In a table headed "In SkyRL", the first column has SkyRL's names.
    for table in re.findall(r"(?m)^\| In SkyRL .*\n(?:\|.*\n)+", text):
        text = text.replace(table, re.sub(r"(?m)^\|[^|]*", "", table))
    tables = "|".join({name.partition(".")[0] for name in SETTINGS})
    for name in re.findall(rf"(?<![\w./-])(?:{tables})(?:\.[a-z_]+)+", text):
        is_other = (
            name.endswith((".json", ".jsonl", ".safetensors", ".py", ".md", ".conf", ".log", ".toml"))
            or name in NOT_SETTINGS
        )
        assert is_other or any(
            f"{known}.".startswith(f"{name}.") or name.startswith(f"{known}.") for known in SETTINGS
        ), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_or_test_path_that_a_page_names_exists(page):
    text = page.read_text()
    folders = "buffer|rollout|trainer|tests|benchmarks|examples|recipes|scripts"
    paths = re.findall(rf"(?<![\w./-])(?:{folders})/[\w./-]*", text)
    # In a table headed "In `trainer/`", the first column is relative to that folder.
    for folder, table in re.findall(r"(?m)^\| In `(\S+/)` .*\n((?:\|.*\n)+)", text):
        for cell in re.findall(r"(?m)^\|([^|]*)", table):
            paths += [folder + name for name in re.findall(r"`(.*?)`", cell)]
    assert [path for path in paths if not (ROOT / path.rstrip(".")).exists()] == []


def test_the_tutorial_shows_its_example_files_as_they_are():
    page = (ROOT / "docs" / "tutorial.md").read_text()
    blocks = dict(re.findall(r"(?s)`(examples/tutorial\.\w+)`[^`]*```\w+\n(.*?)```", page))
    assert len(blocks) == 3
    for path, block in blocks.items():
        assert block in (ROOT / path).read_text(), path


NOT_SETTINGS = {
    *(f"trainer.{name}" for name in ("main", "audit", "report", "train", "plan", "losses", "identity")),
    *(f"run.{name}" for name in ("batches", "publish", "in_use")),
    *(f"trainer.{name}" for name in ("evaluate", "episodes", "play", "sft")),
}

if __name__ == "__main__":
    SETTINGS_PAGE.write_text(settings_page())
