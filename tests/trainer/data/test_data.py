import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from buffer.errors import ConfigError
from rollout.chat.messages import row_messages
from rollout.tasks.registry import Tasks
from tests.support.data import datasets, rows_of
from trainer.config.parse import build
from trainer.model_files.tokenizer import load_tokenizer

PAIRS = [
    ('Zoë buys 3 "large" eggs; then 4, more.\nHow many?', "007"),
    ("[1, 2] + {x}: what is 1.50?", "1.50"),
]


def asked(question):
    return [{"role": "user", "content": question}]


SCHEMAS = {
    "gsm8k": lambda q, a: {"question": q, "answer": a},
    "trl": lambda q, a: {"prompt": q, "question": "the raw column", "answer": a},
    "trl chat": lambda q, a: {"prompt": asked(q), "answer": a},
    "messages": lambda q, a: {"messages": asked(q), "answer": a},
    "skyrl": lambda q, a: {
        "prompt": asked(q),
        "env_class": "gsm8k",
        "reward_spec": {"ground_truth": a},
        "extra_info": {"n": 1},
    },
    "verl": lambda q, a: {"data_source": "gsm8k", "prompt": asked(q), "reward_model": {"ground_truth": a}},
}


def as_csv(rows, cell=json.dumps, **dialect):
    text = io.StringIO()
    table = [
        rows[0],
        *([value if isinstance(value, str) else cell(value) for value in row.values()] for row in rows),
    ]
    csv.writer(text, **dialect).writerows(table)
    return text.getvalue()


def as_lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def shouted(rows):
    return [{f"{name.upper()} ": value for name, value in row.items()} for row in rows]


FORMATS = {
    "rows.jsonl": lambda rows: as_lines(rows).encode(),
    "windows.jsonl": lambda rows: ("\r\n" + as_lines(rows).replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "lines.json": lambda rows: as_lines(shouted(rows)).encode("utf-16"),
    "list.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "indented.jsonl": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "joined.jsonl": lambda rows: b"".join((as_lines([row]) + "\n").encode("utf-8-sig") for row in rows),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}).encode(),
    "rows.csv": lambda rows: as_csv(rows).encode(),
    "pandas.csv": lambda rows: as_csv(rows, repr).encode(),
    "excel.CSV": lambda rows: (
        "sep=;\r\nMy questions, 2nd try;;\r\n\r\n" + as_csv(shouted(rows), delimiter=";") + ";;\r\n"
    ).encode("utf-8-sig"),
    "rows.tsv": lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
    "rows.parquet": None,
    "folder": None,
}


def load(path, **changes):
    return datasets({"env.name": "gsm8k", "data.train": str(path)} | changes)[0]


@pytest.fixture(scope="module")
def described(model):
    return load_tokenizer(model)


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_and_schema_gives_the_same_tokens_and_answers(
    tmp_path, described, schema, name, monkeypatch
):
    _, tokenizer, chat = described
    rows, path = [SCHEMAS[schema](*pair) for pair in PAIRS], tmp_path / name
    if FORMATS[name]:
        path.write_bytes(FORMATS[name](rows))
    else:
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        file = path / "train.parquet" if name == "folder" else path
        file.parent.mkdir(exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    read = [(list(chat.opening(row_messages(row))), row["answer"]) for row in rows_of(load(path))]
    assert read == [
        (tokenizer.apply_chat_template(asked(q), add_generation_prompt=True, return_dict=False), a)
        for q, a in PAIRS
    ]


def test_the_user_may_name_the_prompts_column_and_every_column_keeps_its_name(tmp_path):
    (tmp_path / "rows.csv").write_text("Title\nProblem,question,GroundTruth\nWhy?,other,1\n")
    (row,) = rows_of(load(tmp_path / "rows.csv", **{"data.prompt_column": "Problem"}))
    assert (row["prompt"], row["question"], row["GroundTruth"], row["groundtruth"]) == (
        "Why?",
        "other",
        "1",
        "1",
    )


def test_an_object_that_may_be_a_row_or_a_wrapper_around_rows_is_refused(tmp_path):
    row = {"prompt": "Write add.", "tests": [{"prompt": "1 2", "output": "3"}]}
    (tmp_path / "rows.json").write_text(json.dumps(row, indent=2))
    with pytest.raises(ConfigError, match="keys prompt, tests. Save the list alone, or put a single row in"):
        load(tmp_path / "rows.json")
    for name, content in (("rows.json", [row]), ("rows.jsonl", row)):
        (tmp_path / name).write_text(json.dumps(content))
        assert rows_of(load(tmp_path / name)) == [row]


def test_a_wrapper_may_be_indented_and_hold_messages_beside_its_rows(tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    (tmp_path / "rows.txt").write_text(json.dumps({"few_shot": asked("?"), "data": rows}, indent=2))
    assert rows_of(load(tmp_path / "rows.txt")) == rows


def test_cells_keep_their_spaces_and_a_cell_is_never_taken_for_the_header(tmp_path):
    (tmp_path / "rows.csv").write_text("code,kind,n\n    return x,other,1\ny,question,2\n")
    assert [row["code"] for row in rows_of(load(tmp_path / "rows.csv"))] == ["    return x", "y"]


@pytest.mark.parametrize("first", ["The door is red.", '"Well, the door is red."', "Hello"])
def test_a_label_that_is_a_prompt_columns_name_does_not_make_its_row_the_header(tmp_path, described, first):
    path = tmp_path / "labels.csv"
    path.write_text(f"sentence,kind\n{first},claim\nWhere is it?,question\nSit down.,order\nWhy,question\n")
    tasks = Tasks(build({"model.name": "m", "env.name": "tests.support.tasks:letters"}).env, ".")
    with pytest.raises(
        ConfigError, match="No prompt column; set data.prompt_column to one of: sentence, kind"
    ):
        load(path).check(tasks, described[2], 512)
    prompts = [row["prompt"] for row in rows_of(load(path, **{"data.prompt_column": "sentence"}))]
    assert prompts == [first.strip('"'), "Where is it?", "Sit down.", "Why"]


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Dog" in German?'],
        ['"Complete the saying', "a plain row", 'The shelf is 30"', "the end"],
        ['"Never closed', "a plain row"],
    ],
    ids=["opening quote", "stray quotes", "one quote"],
)
def test_quotes_in_a_typed_tsv_are_text(tmp_path, prompts):
    (tmp_path / "rows.tsv").write_text("prompt\tanswer\n" + "".join(f"{prompt}\t1\n" for prompt in prompts))
    assert [row["prompt"] for row in rows_of(load(tmp_path / "rows.tsv"))] == prompts


def test_stray_quotes_that_join_the_rows_of_a_csv_get_a_warning(tmp_path, caplog):
    (tmp_path / "rows.csv").write_text('prompt,answer\n"Complete it,1\nplain,2\nIt is 30",3\nthe end,4\n')
    assert len(load(tmp_path / "rows.csv")) == 2
    assert "line 2: a quote opens a cell that runs to line 4" in caplog.text


def test_parquet_may_have_nanosecond_times_at_any_depth(tmp_path):
    times = pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns"))
    columns = {
        "prompt": ["When?"],
        "made": times,
        "extra_info": pyarrow.StructArray.from_arrays([times], ["seen"]),
        "edits": pyarrow.ListArray.from_arrays([0, 1], times),
        "took": pyarrow.array([1_500_000_001], pyarrow.duration("ns")),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    time = "2023-11-14T22:13:20.123456"
    assert rows_of(load(tmp_path / "rows.parquet")) == [
        {"prompt": "When?", "made": time, "extra_info": {"seen": time}, "edits": [time], "took": "PT1.5S"}
    ]


def test_a_hub_name_gives_its_subset_and_split(monkeypatch):
    from datasets import Dataset

    monkeypatch.setattr(
        "datasets.load_dataset", lambda *names, split: Dataset.from_list([{"prompt": f"{names} {split}"}])
    )
    assert rows_of(load("openai/gsm8k:main@test[:9]"))[0]["prompt"] == "('openai/gsm8k', 'main') test[:9]"
    assert rows_of(load("owner/rows"))[0]["prompt"] == "('owner/rows', None) train"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'question,answer\n"two\nlines",1\nOne, two?,3\n', "line 4: it has 3 cells for 2 columns"),
        ("a.csv", b'question,answer\n"open,1\nb,2\n', "line 2: unexpected end of data"),
        ("a.csv", b"question,answer\ncaf\xe9,1\n", "line 2: this is not UTF-8"),
        ("a.csv", "question\na\n".encode("utf-16-le"), "is not UTF-8 text"),
        ("a.csv", b"question,answer,answer\na,1,2\n", "line 1: the column 'answer' is there twice"),
        ("a.csv", b"question,answer\n ,1\n", "line 2: The prompt is empty"),
        ("a.csv", b"id,question\n1,a\n1,b\n", "line 3: The id '1' is also that of line 2"),
        ("a.csv", b"question,answer\n", "has no rows"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.json", b'[{"question": "a", "answer": 1},\n 7]', "row 2: A row must be an object"),
        ("a.json", b'[{"question": "a"},\n]', "line 2: not JSON"),
        ("a.json", b'{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "one list of rows"),
        ("a.json", b'{"prompt": {"0": "a", "1": "b"}}', "orient='records'"),
        ("a.jsonl", b'{"prompt": "a"\n{"prompt": "b"}\n', "line 2: not JSON .* begins on line 1"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": \n\n', "line 2: not JSON"),
        ("a.csv", b'prompt\n"[{""role"": ""user"""\n', "line 2: a cell starts like a list of messages"),
        ("a.parquet", b"PAR1 torn", "cannot be read as Parquet"),
        ("a.jsonl", b'{"messages": "a", "question": "b"}', "line 1: Both messages and question"),
        ("a.jsonl", b'{"prompt": "a", "Prompt": "bb"}', "differ only in spelling"),
        ("a.jsonl", b'{"prompt": [{"role": "assistant", "content": "4"}]}', "ends with the assistant"),
        (
            "a.jsonl",
            b'{"prompt": "a", "env_class": "x"}\n{"prompt": "a", "env_class": "y"}',
            "line 2: .*different tasks",
        ),
        pytest.param(
            "a.jsonl", b'{"prompt": "%s"}' % (b"x" * 2**20), "line 1: .*the limit is 1048576", id="big row"
        ),
        pytest.param("a.jsonl", b"x" * 2**25, "line 1: the line has over", id="huge line"),
    ],
)
def test_a_bad_file_is_reported_with_its_name_and_row(tmp_path, described, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{name}.* {message}" if "line" in message[:5] else message):
        config = build({"model.name": "m", "env.name": "gsm8k"})
        load(tmp_path / name).check(Tasks(config.env, "."), described[2], 512)
