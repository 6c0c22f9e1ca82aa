"""The model sees the prompt that the user meant, or the row is refused."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from tokenizers import AddedToken, processors

from buffer.errors import ConfigError
from tests.support.servers import ROOT
from tests.support.templates import FOLDER
from trainer.config.parse import build
from trainer.data.readers import read_rows
from trainer.launch.dry_run import dry_run
from trainer.launch.run import check
from trainer.model_files.tokenizer import load_tokenizer

FORMATTED = "<|open|>user\nWhy?<|close|>\n<|open|>assistant\n"
RAW = {"generator.chat_template": "none"}


@pytest.fixture
def copy(model, tmp_path):
    """A copy of the tiny model, after `change` has had its tokenizer."""

    def copy(change):
        folder = Path(shutil.copytree(model, tmp_path / "model"))
        (folder / "chat_template.jinja").unlink()
        change(tokenizer := transformers.AutoTokenizer.from_pretrained(model))
        tokenizer.save_pretrained(folder)
        return str(folder)

    return copy


@pytest.fixture
def checked(model, tmp_path):
    def checked(row, settings=None, name="rows.jsonl"):
        (tmp_path / name).write_text(row if isinstance(row, str) else json.dumps(row))
        usual = {
            "model.name": model,
            "env.name": "none",
            "env.processes": 0,
            "run.dir": str(tmp_path / "run"),
        }
        return check(build(usual | {"data.train": str(tmp_path / name)} | (settings or {})))

    return checked


def shown(run):
    return dict(line.strip().partition(": ")[::2] for line in dry_run(run))


@pytest.mark.parametrize("text", [FORMATTED, "Q: Why?\nA: <think>"])
def test_a_formatted_prompt_is_refused_unless_it_is_sent_as_written(checked, text):
    with pytest.raises(ConfigError, match="control token.*generator.chat_template = none"):
        checked({"prompt": text})
    lines = shown(checked({"prompt": text}, RAW))
    assert json.loads(lines["prompt"]) == text and '"<|close|>"' in lines["stop tokens"]


def test_check_shows_the_prompt_as_the_template_in_use_renders_it(checked, tmp_path):
    assert json.loads(shown(checked({"prompt": "Why?"}))["prompt"]).endswith(FORMATTED)
    (tmp_path / "mine.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    mine = {"generator.chat_template": str(tmp_path / "mine.jinja")}
    assert shown(checked({"prompt": "Use <think> tags."}, mine))["prompt"] == '"[Use <think> tags.]"'
    (tmp_path / "mine.jinja").write_text("{% for")
    with pytest.raises(ConfigError, match="generator.chat_template: .* cannot be used"):
        checked({"prompt": "Why?"}, mine)


@pytest.mark.parametrize("text", ["Why?", "<s>Why?"])
def test_a_prompt_as_written_begins_with_one_bos_token_if_the_tokenizer_adds_one(copy, text):
    def with_bos(tokenizer):
        tokenizer.add_special_tokens({"bos_token": "<s>"})
        start = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=start
        )

    chat = load_tokenizer(copy(with_bos), chat_template="none")[2]
    assert chat.decode(chat.opening([{"role": "user", "content": text}])) == "<s>Why?"


def test_a_newline_that_is_an_added_token_stops_no_reply(copy):
    def base_model(tokenizer):
        tokenizer.chat_template = None
        tokenizer.add_tokens([AddedToken("\n", normalized=False, special=False)])

    _, tokenizer, chat = load_tokenizer(copy(base_model))
    assert chat.stop_tokens == (tokenizer.eos_token_id,)


def test_a_template_that_only_the_processor_has_is_used(copy):
    folder = copy(lambda tokenizer: setattr(tokenizer, "chat_template", None))
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    chat = load_tokenizer(folder)[2]
    assert chat.decode(chat.opening([{"role": "user", "content": "Why?"}])) == "[Why?]"


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "look"}}]])
def test_a_named_template_for_tools_is_used_as_transformers_uses_it(copy, tools):
    def named(tokenizer):
        tokenizer.chat_template = {
            "default": tokenizer.chat_template,
            "tool_use": (FOLDER / "qwen2_5.jinja").read_text().replace("<|im_end|>", "<|close|>"),
        }

    (_, tokenizer, chat), asked = load_tokenizer(copy(named)), [{"role": "user", "content": "Why?"}]
    expected = tokenizer.apply_chat_template(asked, tools=tools, add_generation_prompt=True, tokenize=False)
    assert chat.decode(chat.opening(asked, tools)) == expected and ("look" in expected) == bool(tools)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        *(({name: ["x"]}, {}, f"column '{name}'") for name in ("videos", "tools", "chat_template_kwargs")),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "text": ""}]}]}, {}, "type 'video'"),
        ({}, RAW | {"data.system_prompt": "Be brief."}, "must be one text"),
        ({"deep": json.loads("[" * 200 + "]" * 200)}, {}, "limit is 64 levels"),
    ],
)
def test_what_would_not_reach_the_model_is_refused_by_name(checked, row, settings, message):
    with pytest.raises(ConfigError, match=f"line 1: .*{message}"):
        checked({"prompt": "Why?"} | row, settings)


def test_a_row_that_reads_like_a_header_is_not_taken_for_one(checked):
    with pytest.raises(ConfigError, match="No prompt column.* text"):
        checked("text\nfirst\nsecond\nquestion\nthird\n", name="rows.csv")


def test_the_context_follows_the_reply_limit(checked, copy):
    config = Path(folder := copy(lambda _: None), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 32768}))
    contexts = [
        checked(
            {"prompt": "Why?"}, {"model.name": folder, "generator.max_new_tokens": most}
        ).spec.max_context_tokens
        for most in (256, 8192, 32000)
    ]
    assert contexts == [4096, 8192 + 3840, 32768]


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_is_read_in_any_encoding_and_across_row_groups(tmp_path, encoding):
    table, path = pyarrow.table({"prompt": list("abcde")}), tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(table, path, row_group_size=2, use_dictionary=False, column_encoding=encoding)
    assert [row for _, row in read_rows("data.train", str(path), ["prompt"])] == table.to_pylist()


READ_UNDER_CAPS = """
import resource, sys
import pyarrow.compute, pyarrow.parquet
from buffer.errors import SaltstreamError
from trainer.data.readers import read_rows
from trainer.data.rows import encoded
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
before = peak()
for path in sys.argv[1:]:
    try:
        [encoded(row) for _, row in read_rows("data.train", path, ["prompt"])]
    except SaltstreamError as error:
        print(error)
print((peak() - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_oversized_rows_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    shared = pyarrow.DictionaryArray.from_arrays([0] * 1024, ["x" * 10**7])
    columns = {
        "shared": shared,
        "listed": pyarrow.ListArray.from_arrays([0, 1024], shared),
        "one": ["x" * 2 * 10**8],
    }
    for name, column in columns.items():
        table = pyarrow.table({"prompt": column})
        options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**28}
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet", **options)
    (tmp_path / "one.jsonl").write_text('{"prompt": "' + "x" * 2 * 10**8 + '"}')
    (tmp_path / "one.csv").hardlink_to(tmp_path / "one.jsonl")
    command = [sys.executable, "-c", READ_UNDER_CAPS, *map(str, tmp_path.iterdir())]
    *refusals, megabytes = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert ["1048576" in line for line in refusals] == [True] * 5 and int(megabytes) < 300
    (tmp_path / "one.jsonl").unlink(), (tmp_path / "one.csv").unlink()
