"""Run by test_verifiers.py, with verifiers and its pins first on the path."""

import pytest

from buffer.errors import ConfigError
from rollout.tasks.registry import load_task
from tests.support.scripted import calling, play_each, results
from tests.support.servers import running
from tests.support.templates import chat_for, tokenizer_for

CHAT = chat_for(tokenizer_for("qwen2_5"))


async def play(folder, name, number, *scripts, args=None, **generator):
    row = load_task(f"verifiers:{name}", args or {}, ".").own_rows()[number]
    return await play_each(folder, CHAT, f"verifiers:{name}", scripts, row, {"args": args or {}}, **generator)


async def test_a_task_set_scores_the_replies(tmp_path):
    right, wrong = (await play(tmp_path, "verifiers_sums", 2, ["19"], ["20"])).trajectories
    assert (right.reward, wrong.reward, right.metrics) == (1, 0, {"right": 1})
    assert right.messages[0] == {"role": "user", "content": "What is 12 + 7? Answer in digits."}
    assert len(load_task("verifiers:verifiers_sums", {"rows": 3}, ".").own_rows()) == 3


async def test_the_tasks_tools_are_served_and_the_model_has_no_shell(tmp_path):
    script = [calling("bash", command="true"), calling("safe_open", code=7), "It has gold"]
    [one] = (await play(tmp_path, "with_tools", 0, script)).trajectories
    assert results(one) == ["Error: there is no such tool. Use one of: safe_open.", "gold"]
    assert (one.reward, len(one.sequences)) == (2, 1) and not running("with_tools")


async def test_a_reward_gets_neither_this_machine_for_a_sandbox_nor_a_hosted_judge(tmp_path):
    [ran] = (await play(tmp_path, "with_tools", 1, [f"touch {tmp_path}/touched"])).unscored
    assert "wants to use its sandbox" in ran.error and not (tmp_path / "touched").exists()
    import verifiers.v1 as vf

    class Later(vf.DecisionJudgeConfig):
        pass

    for config in (vf.Judge().config, vf.JudgeConfig(api_key_var="K"), vf.DecisionJudge().config, Later()):
        assert config.base_url.startswith("unset://")
    assert vf.DecisionJudgeConfig(base_url="http://127.0.0.1:1").base_url == "http://127.0.0.1:1"
    [judged] = (await play(tmp_path, "with_tools", 2, ["gold"])).unscored
    assert "onnection" in judged.error


async def test_an_environments_agents_are_roles(tmp_path):
    script = ["Add them.", "19", "###DONE###"]
    [one] = (await play(tmp_path, "verifiers_sums", 2, script, args={"id": "user-sim"})).trajectories
    assert (one.roles, one.reward) == ({"user": None, "assistant": 1}, 1)
    [out_of_turns] = (
        await play(tmp_path, "verifiers_sums", 2, ["Hm"], args={"id": "user-sim"}, max_turns=3)
    ).played
    assert (out_of_turns.finish, out_of_turns.scored, out_of_turns.error) == ("max_turns", False, "")


async def test_several_runs_of_one_role_do_not_share_a_reward(tmp_path):
    [one] = (
        await play(tmp_path, "verifiers_sums", 2, ["19", "20"], args={"id": "best-of-n", "n": 2})
    ).unscored
    assert "ran several times with different rewards" in one.error


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("no_such_set", {}, "must already be installed"),
        ("verifiers_sums", {"agent": {"harness": {"id": "bash"}}}, "bash runs commands"),
        ("verifiers_sums", {"agent": {"harness": {"id": "codex"}}}, "codex runs commands"),
        ("verifiers_sums", {"agent": {"model": "a-large-one"}}, "client.base_url"),
        ("verifiers_sums", {"agent": {"retries": {"max_retries": 1}}}, "retry's reward"),
        (
            "verifiers_sums",
            {"taskset": {"task": {"judges": [{"id": "reference"}]}}},
            "judges.0 would call a hosted",
        ),
        (
            "verifiers_sums",
            {"taskset": {"task": {"judges": [{"id": "reference", "api_key_var": "K"}]}}},
            "a hosted",
        ),
        ("verifiers_sums", {"taskset": {"task": {"judges": [{"id": "decision"}]}}}, "a hosted"),
        ("verifiers_sums", {"retries": {"max_retries": 1}}, "would have no effect"),
        ("verifiers_sums", {"agnet": {}}, "agnet"),
    ],
)
def test_what_would_leave_this_machine_or_run_on_it_must_be_asked_for(name, args, message):
    with pytest.raises(ConfigError, match=message):
        load_task(f"verifiers:{name}", args, ".")
