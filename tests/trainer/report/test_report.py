"""The pages of a real run whose model, tasks, rewards and metrics are all made to write markup."""

import json
import shutil
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from rollout import Step
from tests.support.runs import ASYNC, Recorded, lines, run_here, tiny_settings
from tests.support.servers import RedisServer
from tests.support.tasks import Chatter
from tests.trainer.report.folders import run_folder
from trainer.report.comparison import compare
from trainer.report.page import render
from trainer.run_folder.episode_files import read_episodes

SCRIPT = "</pre></script><script>document.title='taken'</script><img src=x onerror=alert(1)>"
NAME = '\x1b[31m"></option></select></title></script><i>red'
SHOWN_NAME = NAME.replace("\x1b", r"\x1b")


class Markup(Recorded):
    def __init__(self, spec, view, chat):
        super().__init__(spec, view, chat)
        self._markup = list(chat.encode(SCRIPT))

    async def generate(self, request):
        reply = await super().generate(request)
        tokens = self._markup + reply.tokens
        return replace(
            reply,
            tokens=tokens,
            logprobs=[-5.0] * len(tokens),
            versions=[(reply.versions[0][0], len(tokens))],
        )


class Named(Chatter):
    async def step(self, action):
        step = await super().step(action)
        return Step(step.observations, step.reward, step.done, {NAME: 7}, {NAME: step.reward})


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = [
        {"id": '"><b id="injected">', "prompt": "\x1b]0;title\x07<i>Hello</i><!--", "env_class": NAME},
        {"id": "other", "prompt": "Hello", "env_class": "plain"},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    changes = {
        f"{ASYNC}.max_staleness_steps": 1,
        "env.name": None,
        "env.routes": {NAME: f"{__name__}:Named", "plain": "tests.support.tasks:Chatter"},
        "data.train": str(folder / "rows.jsonl"),
        "data.eval": str(folder / "rows.jsonl"),
        "generator.max_context_tokens": 512,
    }
    settings, redis = tiny_settings(model, folder, changes), RedisServer(folder)
    try:
        anyio.run(run_here, settings, redis, Markup)
    finally:
        redis.stop()
    assert [line["step"] for line in lines(settings, "samples")] == [1, 2, 3, 4]
    return Path(settings["run.dir"])


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--disable-sync"])


@pytest.fixture(params=[False, True], ids=["with its policy", "with escaping alone"])
def page(run, chromium, request):
    """A tab that must load one file, log no error, make no element of markup, and fit a phone."""
    problems, requests = [], []
    with chromium.new_context(offline=True, bypass_csp=request.param) as context:
        page = context.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert page.locator("img, i, #injected").count() == 0
        assert not {"\x1b", "\x07"} & set(page.content())
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert not problems and len([url for url in requests if not url.startswith("data:")]) == 1


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


@pytest.mark.services
def test_a_person_browses_episodes_in_a_browser_and_markup_shows_as_text(run, page):
    def listed():
        return page.locator(".episode:visible summary b").all_inner_texts()

    def stored(step, task=None, evaluation=False):
        episodes = read_episodes(run, step, evaluation=evaluation)
        return [f"reward {r:.4g}" for r in sorted(e.reward for e in episodes if task in (None, e.task))]

    page.goto((run / "report.html").as_uri())
    assert page.title() == "run · Saltstream" and page.locator("script").count() == 1
    assert chart(page, "Reward").locator("circle").count() == 4 + 2  # steps and evaluations
    for title in (
        f"reward/{SHOWN_NAME}",
        f"metric/{SHOWN_NAME}",
        "task/plain/reward_mean",
        "Entropy",
    ):
        assert chart(page, title).locator("circle").count() > 1
    assert (
        f"task/{SHOWN_NAME}/reward_mean is in “reward/{SHOWN_NAME}”"
        in page.locator(".repeats").all_inner_texts()[0]
    )
    assert page.locator("#timeline rect").count() == 4 + 4 + 8  # steps, versions and groups

    assert listed() == stored(4) != stored(4)[::-1]
    page.select_option("#step", label="Training step 1")
    assert listed() == stored(1) != stored(4)
    page.select_option("#order", label="Best first")
    assert listed() == stored(1)[::-1]
    page.select_option("#step", label="Evaluation at step 0")
    page.select_option("#task", label=SHOWN_NAME)
    assert listed() == stored(0, NAME, evaluation=True)[::-1] != stored(0, evaluation=True)[::-1]
    command = page.locator(".count:visible code").inner_text()
    assert command.endswith(f"{run} --eval --step 0 --task=$'{SHOWN_NAME}'")

    page.select_option("#step", label="Training step 1")
    page.locator(".episode:visible summary").last.click()
    opened = page.locator(".episode[open]:visible")
    assert opened.count() == 2  # the first opens by itself
    worst = min((e for e in read_episodes(run, 1) if e.task == NAME), key=lambda e: e.reward)
    first, second = (f"{reward:.4g}" for reward in worst.turn_rewards)
    roles = ["user", f"reply 1 reward {first}", "user", f"reply 2 reward {second}"]
    turns = opened.last.locator(".turn:not(.remark)")
    assert turns.locator("span").all_text_contents() == ["row id", "row env_class", *roles]
    assert "was cut off" in opened.last.locator(".remark").first.inner_text()
    shown_id, _, question, reply, *_ = turns.locator("pre").all_inner_texts()
    assert shown_id == '"><b id="injected">'
    assert question == r"\x1b]0;title\x07<i>Hello</i><!--" and reply.startswith(SCRIPT)
    names = [f"reward/{SHOWN_NAME}", "turn rewards", f"metric/{SHOWN_NAME}"]
    assert opened.last.locator("dt").all_inner_texts() == names
    figures = [f"{worst.rewards[SHOWN_NAME]:.4g}", f"{first}, {second}", f"{worst.metrics[SHOWN_NAME]:.4g}"]
    assert opened.last.locator("dd").all_inner_texts() == figures

    sampled = page.locator("#tokens .model pre")
    assert all(text.startswith(SCRIPT) for text in sampled.all_text_contents())
    assert len(set(sampled.evaluate_all("all => all.map(e => getComputedStyle(e).borderLeftColor)"))) > 1


@pytest.mark.services
def test_a_browser_shows_two_runs_in_one_chart_and_the_settings_that_differ(run, page, tmp_path):
    config = {"run": {"name": "run"}, "trainer": {"lr": 0.5}, "env": {"args": {NAME: SCRIPT}}}
    config["data"] = {"system_prompt": SCRIPT}
    branch = run_folder(
        tmp_path / "<i>branch", {step: {f"metric/{SHOWN_NAME}": 1} for step in (3, 4, 5)}, config
    )
    (tmp_path / "both.html").write_text(compare([run, branch]))
    page.goto((tmp_path / "both.html").as_uri())

    assert page.locator("script").count() == 0 and chart(page, "Reward").locator("circle").count() == 4 + 3
    figure = chart(page, f"metric/{SHOWN_NAME}")
    labels = page.locator("#runs .key").all_inner_texts()
    assert figure.locator(".key").all_inner_texts() == labels and labels[1].endswith("/<i>branch)")
    keys = figure.locator(".key").evaluate_all(
        "all => all.map(e => getComputedStyle(e, ':before').borderTopColor)"
    )
    assert figure.locator("polyline").evaluate_all("all => all.map(e => getComputedStyle(e).stroke)") == keys
    assert len(set(keys)) == 2
    rows = [row.locator("pre").all_inner_texts() for row in page.locator("#differences tbody tr").all()]
    assert ["trainer.lr", "0.003", "0.5"] in rows and ["data.system_prompt", "unset", f'"{SCRIPT}"'] in rows
    assert [f"env.args.{SHOWN_NAME}", "unset", '"<private>"'] in rows


def test_a_run_leaves_a_report_with_its_text_escaped(run):
    page = (run / "report.html").read_text()
    assert page == render(run) and page.count("<script") == page.count("</script") == 1
    assert "&lt;script&gt;" in page and r"metric/\x1b[31m" in page and "\x1b" not in page


def test_the_command_reports_on_a_damaged_run_and_explains_a_wrong_folder(run, tmp_path, start):
    copy = shutil.copytree(run, tmp_path / "run")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    for name in ("samples.jsonl", "ledger.jsonl", "config.toml", "report.html"):
        (copy / name).unlink()
    start("trainer.report", copy).wait()
    assert "metrics.jsonl that could not be read and are left out: 1" in (copy / "report.html").read_text()
    assert "is not a run folder" in start("trainer.report", tmp_path).wait(code=2)
