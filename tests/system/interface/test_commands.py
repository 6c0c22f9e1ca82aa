"""The commands as a user runs them."""

import stat
import subprocess
import unicodedata
from collections import Counter
from pathlib import Path

import psutil
import pytest
import transformers

from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, tiny_settings
from tests.support.servers import alive, wait_until
from tests.support.tasks import ROWS

GROUP_FIELDS = (
    "prompt_id epoch salt start_version end_version rewards turns tokens cached_tokens worker preview"
)


def redis_cli(url, *command):
    arguments = ["redis-cli", "--no-auth-warning", "-u", url, *command]
    return subprocess.run(arguments, capture_output=True, check=True).stdout.decode()


def test_one_command_trains_and_leaves_no_process_behind(model, tmp_path, start):
    settings = tiny_settings(model, tmp_path, {f"{ASYNC}.max_staleness_steps": 1, "trainer.steps": 30})
    folder = Path(settings["run.dir"])
    trainer = start("trainer.main", *as_arguments(settings))
    wait_until(lambda: lines(settings, "metrics") or not trainer.running)
    children = psutil.Process(trainer.popen.pid).children(recursive=True)
    url = (folder / "redis.url").read_text().strip()
    password = url.split(":")[2].partition("@")[0]
    assert "weight_version" in redis_cli(url, "XRANGE", "saltstream:run:events", "-", "+")
    assert "NOAUTH" in redis_cli(url.replace(f"default:{password}@", ""), "PING")
    assert not any(password in " ".join(child.cmdline()) for child in children)

    output = trainer.wait()
    assert "step 30/30" in output and "warning" not in output and password not in output
    wait_until(lambda: not alive([c.pid for c in children]), 2)
    assert stat.S_IMODE((folder / "redis.url").stat().st_mode) == 0o600
    assert_accounted(settings, ROWS)
    rewards = [line["reward_mean"] for line in lines(settings, "metrics")]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:3]) / 3 + 0.2
    assert all(0 < line["env_seconds"] < 60 for line in lines(settings, "metrics"))
    assert len(list((folder / "weights").glob("v*"))) <= 3
    assert transformers.AutoModelForCausalLM.from_pretrained(folder / "final").config.model_type == "llama"
    assert transformers.AutoTokenizer.from_pretrained(folder / "final").chat_template

    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert "finished at step 30" in start("trainer.main", *as_arguments(settings)).wait()
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


@pytest.mark.parametrize("order", ["worker worker redis trainer", "redis trainer worker worker"])
@pytest.mark.slow
def test_two_workers_started_by_hand_share_the_work(model, tmp_path, redis, start, order):
    changes = {
        "redis.url": redis.url,
        "generator.workers": 0,
        "trainer.steps": 20,
        f"{ASYNC}.max_staleness_steps": 1,
    }
    settings = tiny_settings(model, tmp_path, changes | {"env.args.pause": 0.2})
    redis.stop()
    processes = []
    for name in order.split():
        if name == "redis":
            redis.start()
        elif name == "worker":
            processes.append(start("rollout.worker", "--redis", redis.url, "--run", "run"))
        else:
            processes.append(start("trainer.main", *as_arguments(settings)))
            wait_until(lambda: redis.entries("run", "events"))
    for process in processes:
        process.wait()
    assert_accounted(settings, ROWS)
    groups = redis.entries("run", "groups")
    shares = Counter(group["worker"] for group in groups)
    assert len(shares) == 2 and min(shares.values()) >= 0.3 * len(groups)
    assert set(GROUP_FIELDS.split()) <= set(groups[0])
    for stream in ("groups", "events", "prompts"):
        text = redis_cli(redis.url, "XRANGE", f"saltstream:run:{stream}", "-", "+")  # decodes as UTF-8
        assert text and not any(unicodedata.category(letter) == "Cc" for letter in text.replace("\n", ""))
    assert not redis.client.keys("saltstream:run:tokens:*")


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        ("trainer.main", ["missing.toml"], "missing.toml cannot be read"),
        ("trainer.main", ["trainer.stepz=1"], "Did you mean trainer.steps?"),
        ("rollout.worker", ["--run=r", "--wait=0", "--redis=redis://127.0.0.1:{port}"], "Cannot reach Redis"),
        ("rollout.vllm_server", [], "Name the model first"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(start, unused_tcp_port, module, arguments, message):
    (line,) = start(module, *(a.format(port=unused_tcp_port) for a in arguments)).wait(2).splitlines()
    assert line.startswith("error: ") and message in line
