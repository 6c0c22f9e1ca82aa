import json

import pytest

from buffer.errors import ConfigError
from rollout.tasks.registry import Tasks
from tests.support.data import load_datasets
from tests.support.runs import ASYNC, tiny_settings
from trainer.config.parse import build, from_arguments
from trainer.launch.run import run


def parse(*arguments):
    return from_arguments(["model.name=m", *arguments])


def test_the_defaults_are_synchronous_and_salted():
    config = parse()
    settings = config.trainer.fully_async
    assert (settings.max_staleness_steps, settings.enabled, settings.on_stale) == (0, False, "wait")
    assert config.generator.use_cache_salt and not settings.clear_kv_cache_on_weight_sync
    assert config.run.dir.endswith("runs/run") and config.generator.workers is None
    assert parse(f"{ASYNC}.max_staleness_steps=1").trainer.fully_async.enabled
    assert parse('engine.urls=["http://a", "http://b"]').generator.workers == 2


def test_no_arguments_mean_the_async_demo():
    config = from_arguments([])
    assert (config.run.name, config.env.name, config.trainer.fully_async.enabled) == ("demo", "stock", True)


def test_overrides_win_over_the_file_and_are_toml_or_text(tmp_path):
    file = tmp_path / "my run.toml"
    file.write_text(
        "\ufeff[model]\r\nname = 'm'\r\n[env.args]\r\na = 1\r\nb = 2\r\n[trainer]\r\nlr = 0.5\r\n"
    )
    config = from_arguments([str(file), "trainer.lr=1e-5", "env.args.b=two words", "model.name=007"])
    assert (config.run.name, config.trainer.lr, config.model.name) == ("my-run", 1e-5, "007")
    assert config.env.args == {"a": 1, "b": "two words"}
    assert parse("run.name=2024").run.name == "2024"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trainer.stpes=3", "Did you mean trainer.steps"),
        ("max_staleness_steps=3", f"Did you mean {ASYNC}.max_staleness_steps"),
        ("trainer.use_cache_salt=true", "Did you mean generator.use_cache_salt"),
        ("data.system_promt=hi", "Did you mean data.system_prompt"),
        ("trainer.steps=many", "trainer.steps = 'many' is not valid. Expected int"),
        ("trainer.lr=nan", "trainer.lr"),
        ("generator.temperature=0", ">= 0.01"),
        ("generator.min_p=0.1", "biases the importance ratio"),
        (f"{ASYNC}.on_stale=later", "one of drop, requeue, wait"),
        (f"{ASYNC}={{enabled = false, max_staleness_steps = 2}}", "contradicts"),
        (f"{ASYNC}=true", "is a table"),
        ("run.name=a/b", "run.name"),
        ("stray", "not key=value"),
    ],
)
def test_a_bad_setting_is_named(argument, message):
    with pytest.raises(ConfigError, match=message):
        parse(argument)


@pytest.mark.parametrize("name", ["data.shuffle", "trainer.gradient_accumulation_steps", "generator.colour"])
def test_no_setting_is_suggested_unless_it_is_close(name):
    with pytest.raises(ConfigError, match=f"There is no setting {name}. .*--help lists them") as error:
        parse(f"{name}=1")
    assert "Did you mean" not in str(error.value)


@pytest.mark.parametrize(
    "line",
    [
        "env.args.a = " + "[" * 5000 + "]" * 5000,
        "env.args.a = " + "[" * 200 + "]" * 200,
        "env.args" + ".a" * 500 + " = 1",
    ],
    ids=["too deep to parse", "lists", "dotted key"],
)
def test_settings_that_are_nested_too_deeply_are_refused(tmp_path, line):
    (tmp_path / "deep.toml").write_text(line)
    for arguments in ([str(tmp_path / "deep.toml")], [line]):
        with pytest.raises(ConfigError, match="nested more than 24 deep"):
            from_arguments(arguments)


def test_each_epoch_is_a_new_order_of_all_rows(tmp_path):
    rows = [{"prompt": f"{n}", "id": f"row-{n}"} for n in range(20)]
    (tmp_path / "rows.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    config = parse("env.name=stock", f"data.train={tmp_path / 'rows.jsonl'}")
    dataset, _ = load_datasets(config, Tasks(config.env, "."))
    first, second = ([dataset.prompt_at(20 * epoch + n).prompt_id for n in range(20)] for epoch in (0, 1))
    assert first != second and set(first) == set(second) == {row["id"] for row in rows}
    assert dataset.prompt_at(20).epoch == 1


@pytest.mark.parametrize(
    ("changes", "rows", "message"),
    [
        ({"model.name": "./no/model"}, None, "no such folder"),
        ({"data.train": "no.jsonl"}, None, "no.jsonl cannot be read"),
        ({"redis.url": "redis://:hunter2@127.0.0.1:{port}"}, None, r"Cannot reach Redis at redis://127"),
        ({"redis.url": "localhost:6379"}, None, "not a Redis URL"),
        ({"engine.urls": ["http://127.0.0.1:{port}"]}, None, "Cannot reach vLLM"),
        ({"generator.max_context_tokens": 5000}, None, "the model takes 2048"),
        ({"env.name": "gsm8k"}, None, "Set data.train"),
        ({"env.name": "gsm8k"}, '{"question": "?"}', "line 1: .*`answer` column"),
        ({}, "", "has no rows"),
        ({}, '{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        ({}, '{"prompt": "a"}\n{"text": "a"}', "line 2: It has no prompt"),
        (
            {},
            '{"prompt": "a", "id": 1}\n{"prompt": "a", "id": "1"}',
            "line 2: The id '1' is also that of line 1",
        ),
        ({"generator.max_context_tokens": 6}, '{"prompt": "abc"}', "line 1: With the chat template"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    model, tmp_path, unused_tcp_port, changes, rows, message
):
    changes = json.loads(json.dumps(changes).replace("{port}", str(unused_tcp_port))) | {"run.connect_s": 0}
    if rows is not None:
        (tmp_path / "rows.jsonl").write_text(rows)
        changes["data.train"] = str(tmp_path / "rows.jsonl")
    with pytest.raises(ConfigError, match=message):
        run(build(tiny_settings(model, tmp_path, changes)))
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_not_a_run_is_left_alone(model, tmp_path):
    (tmp_path / "run" / "final").mkdir(parents=True)
    with pytest.raises(ConfigError, match="not a run folder"):
        run(build(tiny_settings(model, tmp_path)))
