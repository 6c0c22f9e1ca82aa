"""report.html, from a real run whose model is made to write markup."""

import json
import shutil
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.runs import ASYNC, Recorded, lines, run_here, tiny_settings
from tests.support.servers import RedisServer
from trainer.report import charts
from trainer.report.page import render

SCRIPT = "</pre><script>document.title='taken'</script><img src=x onerror=alert(1)>"


class Markup(Recorded):
    def __init__(self, spec, view, chat):
        super().__init__(spec, view, chat)
        self._markup = list(chat.encode(SCRIPT))

    async def generate(self, request):
        reply = await super().generate(request)
        tokens = self._markup + reply.tokens
        return replace(
            reply, tokens=tokens, logprobs=[-5.0] * len(tokens), labels=[(reply.labels[0][0], len(tokens))]
        )


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "rows.jsonl").write_text(
        json.dumps({"id": '"><b id="injected">', "prompt": "\x1b[31m<i>Hello</i>"})
    )
    rows, redis = str(folder / "rows.jsonl"), RedisServer(folder)
    changes = {
        f"{ASYNC}.max_staleness_steps": 1,
        "data.train": rows,
        "data.eval": rows,
        "generator.max_context_tokens": 512,
    }
    settings = tiny_settings(model, folder, changes)
    try:
        anyio.run(run_here, settings, redis, Markup)
    finally:
        redis.stop()
    assert [line["step"] for line in lines(settings, "samples")] == [1, 2, 3, 4]
    return Path(settings["run.dir"])


@pytest.mark.services
def test_a_browser_opens_it_offline_with_no_error_and_markup_shows_as_text(run):
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    problems, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-quic", "--disable-sync"]
        )
        page = browser.new_context(offline=True, bypass_csp=True).new_page()  # escaping alone must suffice
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run / "report.html").as_uri())

        assert page.title() == "run · Saltstream" and page.locator("script, img, i, #injected").count() == 0
        replies = page.locator("details[open] .model pre")
        assert all(text.startswith(SCRIPT) for text in replies.all_inner_texts())
        assert len(set(replies.evaluate_all("all => all.map(e => getComputedStyle(e).borderLeftColor)"))) > 1
        assert page.locator("figure").first.locator("circle").count() == 4 + 2  # steps and evaluations
        assert page.locator("#timeline rect").count() == 4 + 4 + 8  # steps, versions and groups
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        browser.close()
    assert not problems and [url for url in requests if not url.startswith("data:")] == [
        (run / "report.html").as_uri()
    ]


def test_a_run_leaves_a_report_with_its_text_escaped(run):
    page = (run / "report.html").read_text()
    assert page == render(run)
    assert "&lt;script&gt;" in page and "<script" not in page and r"\x1b[31m" in page and "\x1b" not in page


def test_the_command_reports_on_a_damaged_run_and_explains_a_wrong_folder(run, tmp_path, start):
    copy = shutil.copytree(run, tmp_path / "run")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    for name in ("samples.jsonl", "ledger.jsonl", "config.toml", "report.html"):
        (copy / name).unlink()
    start("trainer.report", copy).wait()
    assert "metrics.jsonl that could not be read and are left out: 1" in (copy / "report.html").read_text()
    assert "is not a run folder" in start("trainer.report", tmp_path).wait(code=2)


@given(
    st.lists(st.floats(-(2.0**40), 2.0**40, width=32), max_size=600),
    st.sampled_from(["number", "count", "percent", "log"]),
)
def test_every_point_falls_inside_its_chart(values, unit):
    (line,) = charts.chart("", "", {"": list(enumerate(values, 1))}, max(1, len(values)), unit).lines
    assert min(1, len(values)) <= len(line.points) <= charts.MOST_POINTS
    for x, y, _ in line.points:
        assert charts.LEFT <= x <= charts.WIDTH and charts.TOP <= y <= charts.HEIGHT - charts.BOTTOM


def test_thinning_a_long_run_keeps_its_highest_staleness():
    points = [(step, 9 if step == 4321 else 1) for step in range(1, 10**4)]
    (line,) = charts.chart("", "", {"highest": points}, 10**4, "count").lines
    assert [text for _, _, text in line.points if text.endswith(": 9")]
