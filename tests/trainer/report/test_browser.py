"""Which episodes the report embeds, and what it says of the others."""

import subprocess

from tests.trainer.report.folders import episode, keep, run_folder
from trainer.episode_view import Turn
from trainer.report.browser import STEP_BYTES, Browser
from trainer.report.page import render


def test_a_long_run_is_sampled_and_the_other_steps_are_not_read(tmp_path):
    run = run_folder(tmp_path / "run", {1: {}})
    keep(run, {step: [episode(1)] for step in range(1, 47)})
    keep(run, {step: [episode(1)] for step in range(11)}, evaluation=True)
    for step in [*range(2, 47, 3), 4]:
        next(run.glob(f"episodes/step-{step:06d}*")).write_text("damaged")
    browser = Browser(run)
    assert [step.number for step in browser.steps] == [*range(46, 4, -3), 1, *range(10, -1, -2)]
    page = " ".join(render(run).split())
    assert "are left out: training step 4." in page
    assert "15 of the 46 training steps" in page and "6 of the 11 evaluations" in page


def test_a_large_step_keeps_the_worst_and_best_of_each_task(tmp_path):
    run = run_folder(tmp_path / "run", {1: {}})
    keep(run, {1: [episode(n) for n in range(500)] + [episode(n + 0.5, "rare") for n in (250, 251, 252)]})
    (step,) = Browser(run).steps
    expected = [*range(31), 250.5, 251.5, 252.5, *range(470, 500)]
    assert [shown.episode.reward for shown in step.shown] == expected
    page = " ".join(render(run).split())
    assert "64 of 503 episodes" in page and "61 of 500 episodes" in page and "All 3 episodes" in page
    assert f"<code>python -m trainer.episodes {run} --step 1 --task=sums</code>" in page


def test_long_episodes_are_cut_in_the_middle_and_fewer_are_shown(tmp_path):
    run = run_folder(tmp_path / "run", {1: {}})
    chatty = episode(0, messages=[{"role": "user", "content": str(n)} for n in range(1000)])
    keep(run, {1: [episode(n, reply=f"First {'x' * 10**5} so 4") for n in range(64)], 2: [chatty]})
    many_turns, long_replies = Browser(run).steps
    question, reply = long_replies.shown[0].turns
    assert question.text == "2 + 2?" and reply.text.startswith("First") and reply.text.endswith("so 4")
    assert "[characters left out: 82,011]" in reply.text
    texts = [turn.text for turn in many_turns.shown[0].turns]
    assert texts[29:32] == ["29", "[messages left out: 940]", "970"] and texts[-1] == "999"
    page = render(run)
    assert len(page) < 1.3 * STEP_BYTES
    assert page.count("Shortened for this page") == len(long_replies.shown) + 1


def test_turn_rewards_go_to_the_models_own_replies_and_tool_calls_are_shown(tmp_path):
    run = run_folder(tmp_path / "run", {1: {}})
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]},
        {"role": "tool", "name": "add", "content": [{"text": "é"}]},
        {"role": "assistant", "content": "one"},
        {"role": "assistant", "reasoning_content": "hm", "content": "two"},
    ]
    keep(run, {1: [episode(1, messages=messages, turn_rewards=[0, 1])]})
    assert Browser(run).steps[0].shown[0].turns == [
        Turn("assistant", 'tool_calls: [{"name": "add"}]'),
        Turn("tool add", '[{"text": "é"}]'),
        Turn("assistant", "one", 0),
        Turn("assistant", "reasoning_content: hm\ntwo", 1),
    ]


def test_a_shell_reads_the_names_in_a_command_as_they_are(tmp_path):
    run = run_folder(tmp_path / "my $run's", {1: {}})
    names = ["-a b", "$(echo no); 'x'", "\x1b[31m'red\\n"]
    keep(run, {1: [episode(1, name) for name in names]})
    browser = Browser(run)
    for name in names:
        command = f"printf '%s\\n' {browser.steps[0].command} {browser.task_flags[name]}"
        words = subprocess.check_output(["bash", "-c", command], text=True).splitlines()
        assert words[3:] == [str(run), "--step", "1", f"--task={name}"] and "\x1b" not in command


def test_a_run_without_episodes_says_so(tmp_path):
    assert "This run kept no episodes" in render(run_folder(tmp_path / "run", {1: {}}))
