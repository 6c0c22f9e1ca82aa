"""Mixing sources, and what `data` does to their rows."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buffer.errors import ConfigError
from rollout import Step
from tests.support.data import datasets, rows_of, write_rows
from tests.support.runs import tiny_settings
from trainer.config.parse import build, from_arguments
from trainer.data.order import mixed
from trainer.launch.dry_run import dry_run
from trainer.launch.run import check


def questions(name, count):
    return [{"question": f"{name} {n}?", "answer": str(n)} for n in range(count)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "easy.jsonl", questions("easy", 20))
    write_rows(tmp_path / "hard.jsonl", questions("hard", 10))


def load(**data):
    defaults = {"env.name": "gsm8k", "data.train": ["easy.jsonl", "hard.jsonl"]}
    return datasets(defaults | {f"data.{name}": value for name, value in data.items()})


def ids(dataset):
    return {dataset.evaluation_prompt(index).prompt_id for index in range(len(dataset))}


def only_odd(row):
    return row | {"question": row["question"].upper()} if int(row["answer"]) % 2 else None


def forgets_to_return(row):
    row["question"] += "!"


def returns_text(row):
    return row["question"]


def fails(row):
    return row["level"]


def level(completion, row, times=1):
    return row["level"] * times


def length(completions, **_):
    return [len(completion) for completion in completions]


class Opens:
    def __init__(self, row):
        self.row = row

    def reset(self):
        return [{"role": "user", "content": self.row["prompt"]}]

    def step(self, action):
        return Step(reward=0, done=True)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any), st.integers(0, 2**31))
def test_any_stretch_of_tickets_has_the_weights_and_no_source_skips_a_row(weights, seed):
    total = sum(weights)
    order = [mixed(ticket, weights, seed) for ticket in range(3 * total)]
    for start in range(2 * total):
        assert Counter(source for source, _ in order[start : start + total]) == +Counter(
            dict(enumerate(weights))
        )
    for source, weight in enumerate(weights):
        assert [count for one, count in order if one == source] == list(range(3 * weight))


@pytest.mark.parametrize("train", ["r.jsonl", ["r.jsonl"], {"path": "r.jsonl", "name": "sums"}])
def test_one_source_has_the_order_and_fingerprint_of_the_first_release(tmp_path, train):
    """The expected values were printed by that release."""
    write_rows(tmp_path / "r.jsonl", questions("r", 5))
    rows, _ = datasets({"env.name": "gsm8k", "data.train": train, "run.seed": 7})
    assert "".join(rows.prompt_at(ticket).prompt_id for ticket in range(15)) == "412303201414203"
    assert rows.fingerprint == "8da0e8b575660ff8398ea4485a1bcb249f34047560ad55f189a1dbffba7bd21b"


@pytest.mark.parametrize("weights", [[1, 3], [0.25, 0.75], {"hard": 6, "easy": 2}])
def test_each_source_has_epochs_of_its_own(weights):
    rows, _ = load(weights=weights)
    assert Counter(rows.prompt_at(ticket).task for ticket in range(80)) == {"easy": 20, "hard": 60}
    issued = Counter((prompt.epoch, prompt.prompt_id) for prompt in map(rows.prompt_at, range(80)))
    assert issued == Counter(
        [(0, f"easy/{n}") for n in range(20)]
        + [(epoch, f"hard/{n}") for epoch in range(6) for n in range(10)]
    )


def test_without_weights_an_epoch_has_every_row_once():
    rows, _ = load()
    assert {rows.prompt_at(ticket).prompt_id for ticket in range(30)} == ids(rows) and len(ids(rows)) == 30


def test_whatever_changes_a_tickets_row_or_task_changes_the_fingerprint():
    hard = {"path": "hard.jsonl", "task": f"{__name__}:level"}
    changes = [
        {},
        {"weights": [3, 1]},
        {"eval_fraction": 0.1},
        {"eval_fraction": 0.2},
        {"system_prompt": "Be brief."},
        {"transform": f"{__name__}:only_odd"},
        {"train": ["hard.jsonl", "easy.jsonl"]},
        {"train": ["easy.jsonl", hard]},
        {"train": ["easy.jsonl", hard | {"args": {"times": 2}}]},
        {"train": "easy.jsonl"},
        {"train": "easy.jsonl", "eval_fraction": 0.1},
    ]
    assert len({load(**change)[0].fingerprint for change in changes}) == len(changes)
    assert load(eval=hard)[0].fingerprint == load()[0].fingerprint


def test_the_hold_out_is_a_share_of_each_source_and_the_same_under_any_seed(caplog):
    train, held = load(eval_fraction=0.2)
    assert Counter(held.evaluation_prompt(index).task for index in range(len(held))) == {"easy": 4, "hard": 2}
    assert ids(train) == ids(load()[0]) - ids(held)
    assert ids(load(eval_fraction=0.2, system_prompt="Hi", weights=[1, 1])[1]) == ids(held)
    settings = {"env.name": "gsm8k", "data.train": ["easy.jsonl", "hard.jsonl"], "data.eval_fraction": 0.2}
    assert ids(datasets(settings | {"run.seed": 1})[1]) == ids(held)
    assert "left out" not in caplog.text


def test_copies_of_a_prompt_stay_on_one_side_of_the_hold_out(tmp_path):
    halves = load(train=write_rows(tmp_path / "thrice.jsonl", questions("q", 10) * 3), eval_fraction=0.3)
    train, held = ({row["prompt"] for row in rows_of(half)} for half in halves)
    assert (len(train), len(held), len(train | held)) == (7, 3, 10)


@pytest.mark.parametrize("system_prompt", [None, "Be brief."])
def test_evaluation_rows_that_are_also_training_rows_are_left_out_of_training(
    tmp_path, caplog, system_prompt
):
    caplog.set_level("INFO")
    (tmp_path / "test.csv").write_text("prompt,answer\nnew 1?,1\neasy  3?,3\nhard 0?,0\nnew 2?,2\nnew 3?,3\n")
    train, evaluation = load(eval="test.csv", system_prompt=system_prompt)
    assert ids(load()[0]) - {train.prompt_at(ticket).prompt_id for ticket in range(99)} == {
        "easy/3",
        "hard/0",
    }
    assert len(evaluation) == 5 and "1 of the 20 rows of easy.jsonl are left out of training" in caplog.text


def test_a_source_that_is_named_for_both_stays_and_a_copy_of_it_is_refused(tmp_path):
    assert [len(rows) for rows in load(eval="./hard.jsonl")] == [30, 10]
    with pytest.raises(ConfigError, match="Every prompt of hard.jsonl is also an evaluation prompt"):
        load(eval=write_rows(tmp_path / "copy.jsonl", questions("hard", 10)))


def test_a_prompt_that_one_source_holds_out_is_not_trained_on_from_another(tmp_path):
    backwards = write_rows(tmp_path / "backwards.jsonl", questions("easy", 20)[::-1])
    train, held = load(train=["easy.jsonl", backwards], eval_fraction=0.2)
    assert len(held) == 8 and not {r["prompt"] for r in rows_of(train)} & {r["prompt"] for r in rows_of(held)}


def test_the_system_prompt_comes_first_and_a_source_may_have_its_own(tmp_path):
    def message(role, content):
        return {"role": role, "content": content}

    write_rows(tmp_path / "a.jsonl", [{"prompt": "Why?"}])
    write_rows(tmp_path / "b.jsonl", [{"prompt": [message("system", "Be kind."), message("user", "How?")]}])
    own = [
        {"path": "a.jsonl", "name": name, "system_prompt": text}
        for name, text in (("c", "Rhyme."), ("d", ""))
    ]
    train, evaluation = load(train=["a.jsonl", "b.jsonl", *own], eval="a.jsonl", system_prompt="Be brief.")
    assert [row["prompt"] for row in rows_of(train)] == [
        [message("system", "Be brief."), message("user", "Why?")],
        [message("system", "Be brief.\n\nBe kind."), message("user", "How?")],
        [message("system", "Rhyme."), message("user", "Why?")],
        "Why?",
    ]
    assert rows_of(evaluation) == rows_of(train)[:1]


def test_a_system_prompt_says_what_it_changes_and_is_refused_where_it_would_be_lost(caplog):
    caplog.set_level("INFO")
    load(train={"path": "easy.jsonl", "task": f"{__name__}:length"}, system_prompt="Be brief.")
    assert caplog.text.count("that length gets is one too") == 1
    with pytest.raises(ConfigError, match="writes its own opening messages"):
        load(train={"path": "easy.jsonl", "task": f"{__name__}:Opens"}, system_prompt="Be brief.")


def test_a_transform_rewrites_and_drops_rows_which_keep_their_ids(caplog):
    caplog.set_level("INFO")
    train, evaluation = load(train="hard.jsonl", eval="easy.jsonl", transform=f"{__name__}:only_odd")
    assert [row["prompt"] for row in rows_of(train)] == [f"HARD {n}?" for n in (1, 3, 5, 7, 9)]
    assert ids(train) == set("13579") and len(evaluation) == 10
    assert "hard.jsonl: data.transform dropped 5 of 10 rows" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"weights": [1]}, "has 1 weights, and data.train has 2 sources"),
        ({"weights": [0, 0]}, "all 0"),
        ({"weights": [1, -1]}, "data.weights .* is not valid"),
        ({"weights": {"easy": 1, "tough": 1}}, "the sources in data.train are easy, hard"),
        ({"train": ["easy.jsonl", "easy.jsonl"]}, "Two sources in data.train are named easy"),
        ({"train": [{"path": "easy.jsonl", "weight": 2}]}, "weights go in data.weights"),
        ({"train": "[easy.jsonl, hard.jsonl]", "weights": [3, 1]}, "Quote the names"),
        ({"eval": "hard.jsonl", "eval_fraction": 0.1}, "each give an evaluation set"),
        ({"eval_fraction": 0.99}, "leaves nothing to train on in easy.jsonl"),
        ({"transform": f"{__name__}:forgets_to_return"}, "dropped all 20 rows of easy.jsonl"),
        ({"transform": f"{__name__}:returns_text"}, "easy.jsonl, line 1: data.transform must return a row"),
        ({"transform": f"{__name__}:fails"}, "(?s)easy.jsonl, line 1: data.transform failed.*KeyError"),
    ],
)
def test_a_mistake_in_data_is_named(data, message):
    with pytest.raises(ConfigError, match=message):
        load(**data)


def test_sources_are_read_from_the_command_line():
    train = 'data.train=["easy.jsonl", {path="hard.jsonl", task="gsm8k", args={level="high"}}]'
    data = from_arguments(["model.name=m", train, "data.weights.easy=3", "data.weights.hard=1"]).data
    assert data.train[0] == "easy.jsonl" and data.train[1].args == {"level": "high"}
    assert data.weights == {"easy": 3, "hard": 1}


def test_check_plays_each_source_with_its_own_task_and_arguments(model, tmp_path):
    write_rows(tmp_path / "levels.jsonl", [{"prompt": "Why?", "level": 2}])
    sources = [
        "levels.jsonl",
        {"name": "triple", "path": "levels.jsonl", "args": {"times": 3}},
        {"path": "hard.jsonl", "task": "gsm8k"},
    ]
    changes = {"env.name": f"{__name__}:level", "data.train": sources, "data.weights": [2, 1, 1]}
    summary = "\n".join(dry_run(check(build(tiny_settings(model, tmp_path, changes | {"env.processes": 0})))))
    assert "levels has 1 and gives 50%; triple has 1 and gives 25%; hard has 10 and gives 25%" in summary
    assert re.findall(r"in (\w+), replying .*? earned (\d)", summary) == [
        ("levels", "2"),
        ("triple", "6"),
        ("hard", "0"),
    ]


def test_check_plays_an_evaluation_row_that_lacks_a_column(model, tmp_path):
    changes = {
        "env.name": f"{__name__}:level",
        "env.processes": 0,
        "data.train": write_rows(tmp_path / "train.jsonl", [{"prompt": "Why?", "level": 2}]),
        "data.eval": write_rows(
            tmp_path / "test.jsonl", [{"prompt": "Who?", "level": 1}, {"prompt": "How?"}]
        ),
    }
    with pytest.raises(ConfigError, match=r"(?s)test.jsonl, line 2\) .*KeyError: 'level'"):
        dry_run(check(build(tiny_settings(model, tmp_path, changes))))
