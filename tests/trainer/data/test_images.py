"""Rows with images, in the forms that data sets have, and those that are refused with their row."""

import base64
import json
import shutil
import struct
import zlib
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
from PIL import Image

from buffer.errors import ConfigError
from rollout.chat.image_files import open_image, plain_file
from rollout.chat.images import MARK
from rollout.errors import EpisodeError
from rollout.limits import IMAGE_BYTES
from tests.support.data import write_rows
from tests.support.runs import tiny_settings
from tests.support.tiny_vision import chat_of, file_of, picture
from trainer.config.parse import build
from trainer.launch.run import check

PHOTO, DRAWING = file_of(picture(1), "JPEG"), file_of(picture(2))
TASK = "tests.support.tasks:letters"


@pytest.fixture
def read(vision_model, tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.jpg").write_bytes(PHOTO)
    (tmp_path / "b.png").write_bytes(DRAWING)
    monkeypatch.chdir(tmp_path)

    def read(source, **changes):
        """The first prompt's row, with a letter for each image that is the very file that was given."""
        path = write_rows(Path("set/rows.jsonl"), source) if isinstance(source, list) else source
        settings = tiny_settings(
            vision_model(), tmp_path, {"env.name": TASK, "data.train": str(path)} | changes
        )
        prompt = check(build(settings)).dataset.evaluation_prompt(0)
        letters = {PHOTO: "A", DRAWING: "B"}
        return json.loads(MARK.sub(lambda mark: letters[prompt.images[mark[1]]], prompt.row))

    return read


def said(*parts):
    return [
        {"role": "system", "content": "Hi"},
        {"role": "user", "content": list(parts) if parts[1:] else parts[0]},
    ]


def text(words):
    return {"type": "text", "text": words}


DATA_URL = f"data:image/png;base64,{base64.b64encode(DRAWING).decode()}"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "What?", "image": "a.jpg"}, "AWhat?"),
        ({"prompt": said("What?"), "images": ["a.jpg", "b.png"]}, said("ABWhat?")),
        ({"messages": said(text("Is "), {"type": "image"}, text("?")), "Image": DATA_URL}, said("Is B?")),
        (
            {"prompt": said("<image> or <image>?"), "images": [{"image": "b.png"}, {"path": "a.jpg"}]},
            said("B or A?"),
        ),
        ({"prompt": said({"type": "image_url", "image_url": {"url": DATA_URL}}, text("?"))}, said("B?")),
        ({"prompt": said({"type": "image", "image": "a.jpg"}, text("?")), "images": []}, said("A?")),
        ({"prompt": said({"type": "image", "image": "a.jpg"}, text("?")), "images": ["a.jpg"]}, said("A?")),
    ],
)
def test_each_form_of_row(read, row, prompt):
    found = read([row])
    assert found["prompt"] == prompt and "base64" not in json.dumps(found)


def test_parquet_as_verl_writes_it_and_a_data_sets_image_column(read, tmp_path):
    rows = [{"prompt": said("<image>What?"), "images": [{"bytes": PHOTO, "path": "gone.jpg"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "verl.parquet")
    assert read("verl.parquet") == {"prompt": said("AWhat?"), "images": ["A"]}
    stored = {"bytes": PHOTO, "path": None}
    for name, value, feature in (
        ("image", stored, datasets.Image()),
        ("images", [stored], [datasets.Image()]),
    ):
        features = datasets.Features({"prompt": datasets.Value("string"), name: feature})
        datasets.Dataset.from_list([{"prompt": "What?", name: value}], features).to_parquet(
            f"{name}/train.parquet"
        )
        assert read(tmp_path / name)["prompt"] == "AWhat?"


def test_a_table_with_an_empty_cell_and_a_system_prompt(read):
    Path("set/rows.csv").write_text("prompt,image\nWhat?,a.jpg\nWhy?,\n")
    assert read("set/rows.csv", **{"data.system_prompt": "Hi"})["prompt"] == said("AWhat?")


def agent(row, base_url): ...


def test_an_agents_rows_may_name_a_containers_image(read, model):
    changes = {"env.name": f"{__name__}:agent", "model.name": model}
    assert read([{"prompt": "Fix it", "image": "python:3.11"}], **changes)["image"] == "python:3.11"
    assert read([{"prompt": "Fix it", "image": {"tag": 3}}], **changes)["image"] == {"tag": 3}
    del changes["model.name"]
    assert read([{"prompt": "What?", "image": "a.jpg"}], **changes)["prompt"] == "AWhat?"
    assert read([{"image": DATA_URL}], **changes)["prompt"] == "B"


def test_qwens_older_bounds_give_way_to_the_setting(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "model")
    config = folder / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"min_pixels": 64, "max_pixels": 4096}))
    chat = chat_of(str(folder), size={"shortest_edge": 64, "longest_edge": 256})
    assert len(chat.processor.tokens(file_of(picture(0, 64, 64)))) == 4


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + DRAWING[24:29]
    return DRAWING[:12] + header + struct.pack(">I", zlib.crc32(header)) + DRAWING[33:]


@pytest.mark.parametrize(
    ("file", "row", "message"),
    [
        (PHOTO[:-200], {}, "cannot be read"),
        (DRAWING[:-200], {}, "cannot be read"),
        (b"<html>", {}, "cannot be read"),
        (claiming(9000, 9000), {}, "9,000 x 9,000 pixels"),
        (claiming(90000, 90000), {}, "exceeds limit"),
        (bytes(IMAGE_BYTES + 1), {}, "which is the limit"),
        (file_of(picture(1), "GIF", save_all=True, append_images=[picture(2)]), {}, "several frames"),
        (PHOTO, {"image": "gone.png"}, "'gone.png' is no file"),
        (PHOTO, {"image": "https://example.invalid/a.png?key=1"}, "no URL is ever fetched"),
        (PHOTO, {"prompt": None, "problem": "What?"}, "an image and no prompt"),
        (PHOTO, {"prompt": " "}, "an image and no prompt"),
        (PHOTO, {"image": 3}, "must be a Pillow image"),
        (PHOTO, {"prompt": "<image><image>"}, "2 places for images, and the row has 1"),
        (PHOTO, {"images": ["a.jpg"]}, "both image and images"),
        (PHOTO, {"image": None, "images": ["a.jpg"] * 20}, "leaves no room for a reply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_row(read, file, row, message):
    Path("set/x").write_bytes(file)
    with pytest.raises(ConfigError, match=f"rows.jsonl, line 2: .*{message}"):
        read([{"prompt": "Fine", "image": "a.jpg"}, {"prompt": "What?", "image": "x"} | row])


def test_settings_under_which_an_image_would_not_be_seen_are_refused(read, model):
    rows = [{"prompt": "Why?"}, {"prompt": "What?", "image": "a.jpg"}]
    for changes, message in (
        ({"model.name": model}, "line 2: It has an image. .* reads only text"),
        ({"generator.chat_template": "none"}, "line 2: It has an image. Images need a chat template"),
        ({"generator.image_kwargs.do_splitting": False}, "has 'do_splitting'.*do_image_splitting"),
        ({"generator.image_kwargs.size": "large"}, "processor fails with generator.image_kwargs"),
    ):
        with pytest.raises(ConfigError, match=message):
            read(rows, **changes)


def test_what_decoders_disagree_on_is_settled_once():
    turned = Image.Exif()
    turned[0x0112] = 6
    upright = open_image(plain_file(file_of(picture(1), exif=turned)))
    assert upright.tobytes() == picture(1).rotate(-90, expand=True).tobytes() and not upright.getexif()
    for mode, colour, wanted in (("RGBA", 0, (255,) * 3), ("I;16", 2**15, (128,) * 3), ("1", 1, (255,) * 3)):
        assert open_image(plain_file(file_of(Image.new(mode, (4, 4), colour)))).getpixel((0, 0)) == wanted
    with pytest.raises(EpisodeError, match="0 x 4 pixels"):
        plain_file(Image.new("RGB", (0, 4)))
