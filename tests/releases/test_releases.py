"""Programs written against a release keep working, and what it stored still opens. record.py makes the inputs."""

import json
import pkgutil
import re
import runpy
import shlex
import shutil
import tarfile
import tomllib
from pathlib import Path

import pytest

from buffer.errors import ConfigError
from rollout.tasks.registry import Tasks
from tests.releases.record import parameters
from tests.support.runs import assert_accounted, lines
from tests.support.servers import ROOT, RedisServer
from trainer.audit import audit
from trainer.config.parse import from_arguments, read_file
from trainer.config.schema import SETTINGS
from trainer.launch.run import check
from trainer.report.page import render
from trainer.run_folder.identity import FORMAT
from trainer.run_folder.saved_model import find_model

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture
def interface(release):
    return json.loads((release / "interface.json").read_text())


@pytest.fixture
def files(release, tmp_path, monkeypatch):
    with tarfile.open(release / "files.tar.xz") as archive:
        # Python has had filters only since 3.11.4.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_import_is_there_and_takes_the_same_arguments(interface):
    assert {"trainer.losses:LossInputs", "buffer.messages:unpack_groups"} <= interface["imports"].keys()
    for name, before in interface["imports"].items():
        now = parameters(pkgutil.resolve_name(name))
        if before:
            assert list(now)[: len(before)] == list(before), name
            assert all(before.get(parameter) for parameter, required in now.items() if required), name


@pytest.mark.slow
def test_every_command_has_its_flags(interface, start):
    for command, flags in interface["flags"].items():
        assert set(flags) <= set(re.findall(r"--[a-z-]+", start(command, "--help").wait())), command


def test_every_setting_takes_the_value_that_was_its_default(interface):
    assert len(interface["settings"]) > 60
    for name, default in interface["settings"].items():
        SETTINGS[name].check(SETTINGS[name].default if default == "unset" else json.loads(default))


def test_the_manuals_command_lines_the_examples_and_the_recipes_load(interface, files, monkeypatch):
    (files / "trainer").mkdir()
    shutil.copy(ROOT / "trainer/demo.toml", files / "trainer")
    for path in files.glob("examples/reasoning.*"):  # it needs a package that only `make test-services` has
        path.unlink()
    # The manual leaves these two to the reader.
    shutil.copy(files / "config.toml", files / "run.toml")
    with (files / "task.py").open("a") as task:
        task.write("\nrewards = [reward, reward]\n")
    commands = [line for line in interface["command_lines"] if "examples/reasoning" not in line]
    given = [[word for word in shlex.split(line) if word != "--check"] for line in commands]
    configs = [[str(path)] for path in files.glob("*/*.toml") if path.parent.name != "run"]
    assert given and len(configs) > 5
    for arguments in [*given, *configs]:
        env = from_arguments(arguments).env
        assert bool(Tasks(env, str(files)).only) == bool(env.name), arguments
    monkeypatch.setattr("sys.argv", ["example", "eggs.parquet"])
    for script in files.glob("examples/*.py"):
        runpy.run_path(str(script))


def test_its_checkpoint_is_evaluated_and_branched_from_once_its_model_is_found(files):
    run = files / "run"
    branch = from_arguments(["config.toml", "run.dir=branch", "run.from=run"])
    if not json.loads((run / "run.json").read_text()).get("model"):  # the model was in another place
        for use in (lambda: check(branch), lambda: find_model("run", branch.trainer.lora)):
            with pytest.raises(ConfigError, match="which is gone.* Put the model or a link to it there"):
                use()
    recorded_model = tomllib.loads((run / "config.toml").read_text())["model"]["name"]
    (run / "run.json").write_text(
        (run / "run.json").read_text().replace(recorded_model, str(files / "model"))
    )
    assert find_model("run", branch.trainer.lora).step == len(lines({"run.dir": run}, "metrics"))
    assert len(check(branch).dataset) == 10


def test_its_run_goes_on_with_every_row_and_is_not_evaluated_on_one_that_it_trains_on(files):
    recorded_model = tomllib.loads((files / "run/config.toml").read_text())["model"]["name"]
    identity = files / "run/run.json"
    identity.write_text(identity.read_text().replace(recorded_model, str(files / "model")))
    (files / "test.csv").write_text("prompt\nQuestion 3?\nNew?\n")
    run = check(from_arguments(["config.toml", "data.eval=test.csv"]))
    assert (len(run.dataset), len(run.evaluation)) == (10, 1)


@pytest.mark.slow
def test_a_run_stopped_half_way_resumes_with_its_buffered_groups(files, start):
    run = files / "run"
    recorded_model = tomllib.loads((run / "config.toml").read_text())["model"]["name"]
    (run / "run.json").write_text(
        (run / "run.json").read_text().replace(recorded_model, str(files / "model"))
    )
    settings = read_file(files / "config.toml") | {"run.dir": str(run)}
    metrics, ledger = lines(settings, "metrics"), lines(settings, "ledger")
    assert 3 <= len(metrics) < 8 and audit(run)["ok"] and "<svg" in render(run)

    output = start("trainer.main", "config.toml").wait()
    kept = int(re.search(rf"resuming after step {len(metrics)} with (\d+) groups kept", output)[1])
    assert "warning" not in output and json.loads((run / "run.json").read_text())["format"] == FORMAT
    assert_accounted(settings, 10)
    new_metrics, new_ledger = lines(settings, "metrics"), lines(settings, "ledger")
    assert new_metrics[: len(metrics)] == metrics and new_ledger[: len(ledger)] == ledger
    assert metrics[0].keys() <= new_metrics[-1].keys() and ledger[0].keys() <= new_ledger[-1].keys()
    assert 0 < kept == sum(line["worker"] == ledger[0]["worker"] for line in new_ledger[len(ledger) :])
    assert audit(run)["ok"] and "<svg" in (run / "report.html").read_text()

    redis = RedisServer(files, "--dir", run / "redis", "--appendonly", "yes")
    try:
        for stream in ("groups", "steps", "prompts"):  # the release wrote each one's first entry
            first, *_, last = redis.entries("config", stream)
            assert first.keys() <= last.keys()
    finally:
        redis.stop()
