"""Weights on their way from the trainer, through a store, to an engine's mirror."""

import gc
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from buffer.errors import ConfigError
from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.errors import WeightsUnreadable
from rollout.salt import WeightVersion
from rollout.weights import deltas, store
from rollout.weights.files import MANIFEST, write_manifest
from rollout.weights.mirror import PREFIX, Mirror
from tests.support import tiny
from trainer.weights.uploads import Uploads, check_store
from trainer.weights.versions import version_path

SIZE = 100_000


class Shelf:
    """Publishes versions that each change a few bytes of a file."""

    def __init__(self, folder, full_every=4):
        self.folder, self.store = folder, folder / "store"
        self.uploads = Uploads(f"file://{self.store}", full_every)
        self.rng, self.contents, self.urls, self.sent = np.random.default_rng(0), [], [], []

    def publish(self, count=1, changed=50):
        for _ in range(count):
            data = np.frombuffer(
                self.contents[-1] if self.contents else self.rng.bytes(SIZE), np.uint8
            ).copy()
            data[self.rng.choice(SIZE, changed, replace=False)] = self.rng.integers(256, size=changed)
            path = version_path(self.folder, "0" * 15, len(self.contents))
            path.mkdir(parents=True)
            (path / "model.safetensors").write_bytes(data.tobytes())
            (path / "config.json").write_text("{}")
            write_manifest(path)
            self.sent.append(self.uploads.put_version(path))
            self.contents.append(data.tobytes())
            self.urls.append(f"{self.uploads.url}/{path.name}")
        return self

    def file(self, version, name):
        return Path(self.urls[version].removeprefix("file://")) / name

    def assert_fetches(self, mirror, version):
        assert (Path(mirror.fetch(self.urls[version])) / "model.safetensors").read_bytes() == self.contents[
            version
        ]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.fixture
def downloads(monkeypatch):
    names, download = [], store.download
    monkeypatch.setattr(
        store, "download", lambda url, file: names.append(Path(url).name) or download(url, file)
    )
    return names


@given(st.integers(0, 300).flatmap(lambda size: st.tuples(*[st.binary(min_size=size, max_size=size)] * 2)))
def test_a_delta_rebuilds_any_file_bit_for_bit(tmp_path, monkeypatch, pair):
    monkeypatch.setattr(deltas, "BLOCK", 64)
    old, new, delta, rebuilt = (tmp_path / name for name in "abcd")
    old.write_bytes(pair[0])
    new.write_bytes(pair[1])
    deltas.write_delta(old, new, delta)
    deltas.apply_delta(old, delta, rebuilt)
    assert rebuilt.read_bytes() == pair[1]


def test_an_engine_that_keeps_up_downloads_one_full_copy_ever(tmp_path, downloads, scratch):
    shelf, mirror = Shelf(tmp_path), Mirror()
    for version in range(10):
        shelf.publish().assert_fetches(mirror, version)
    assert downloads == ["config.json", "model.safetensors", *["model.safetensors.delta"] * 9]
    assert max(shelf.sent[1:]) < SIZE / 100
    assert len(list(scratch.rglob("model.safetensors"))) == 1


def test_a_late_joiner_starts_from_the_last_full_copy_and_a_laggard_from_its_own(tmp_path, downloads):
    shelf, mirror = Shelf(tmp_path).publish(8), Mirror()
    shelf.assert_fetches(mirror, 5)
    shelf.assert_fetches(mirror, 7)
    assert downloads[1:] == ["model.safetensors", *["model.safetensors.delta"] * 3]


def test_a_file_that_changed_throughout_goes_whole(tmp_path):
    shelf = Shelf(tmp_path).publish().publish(changed=SIZE)
    assert not list(shelf.store.rglob("*.delta"))
    shelf.assert_fetches(Mirror(), 1)


def test_pruning_bounds_the_store_and_spares_the_chain_of_a_version_in_use(tmp_path):
    shelf = Shelf(tmp_path).publish(3)
    for _ in range(12):
        shelf.publish().uploads.prune({shelf.urls[2]})
        assert len(list(shelf.store.iterdir())) <= 4 + 5
        for version in (2, -2, -1):
            shelf.assert_fetches(Mirror(), version)
    shelf.uploads = Uploads(shelf.uploads.url, 4)  # the trainer restarts
    shelf.publish(2).uploads.prune(set())
    assert len(list(shelf.store.iterdir())) == 2


DAMAGES = {
    "missing": Path.unlink,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": lambda path: path.write_bytes(bytes(b ^ (n == 60) for n, b in enumerate(path.read_bytes()))),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    ("version", "name"), [(0, "model.safetensors"), (1, "model.safetensors.delta"), (2, MANIFEST)]
)
def test_a_damaged_file_is_never_handed_out(tmp_path, scratch, damage, version, name):
    shelf = Shelf(tmp_path).publish(3)
    DAMAGES[damage](shelf.file(version, name))
    with pytest.raises(WeightsUnreadable):
        Mirror().fetch(shelf.urls[2])
    assert not list(scratch.rglob("*.safetensors"))


def test_a_full_copy_makes_up_for_a_damaged_delta_or_a_damaged_mirror(tmp_path):
    shelf, mirror = Shelf(tmp_path).publish(6), Mirror()
    shelf.assert_fetches(mirror, 3)
    DAMAGES["flipped"](shelf.file(4, "model.safetensors.delta"))
    DAMAGES["flipped"](Path(mirror.fetch(shelf.urls[4])) / "model.safetensors")
    shelf.assert_fetches(mirror, 5)


def test_a_manifest_cannot_name_a_file_elsewhere(tmp_path):
    shelf = Shelf(tmp_path).publish()
    manifest = shelf.file(0, MANIFEST)
    manifest.write_text(manifest.read_text().replace('"config.json"', '"../config.json"'))
    with pytest.raises(WeightsUnreadable, match="matching regex"):
        Mirror().fetch(shelf.urls[0])


def test_mirrors_clear_away_their_own_files_and_those_of_the_dead(tmp_path, scratch):
    (scratch / f"{PREFIX}dead").mkdir()
    shelf, first, second = Shelf(tmp_path).publish(), Mirror(), Mirror()
    kept = Path(first.fetch(shelf.urls[0]))
    second.fetch(shelf.urls[0])
    del second
    gc.collect()
    assert list(scratch.iterdir()) == [kept.parent]


async def test_one_changed_bit_in_a_local_folder_never_reaches_the_engine(tmp_path):
    path = Path(tiny.save_model(tmp_path / "model"))
    write_manifest(path)
    Mirror().fetch(str(path))
    data = bytearray((path / "model.safetensors").read_bytes())
    data[-5] ^= 1
    (path / "model.safetensors").write_bytes(data)
    engine = EmbeddedEngine("float32", 64, 64)
    with pytest.raises(WeightsUnreadable, match="does not match its checksum"):
        await engine.sync(Update(WeightVersion("run", "a", 0), str(path)))
    assert (await engine.status()).label == ""


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("nosuch://x", "Check its scheme"),
        ("simplecache::file:///x", "one plain URL"),
        ("s3://me:secret@bucket/x", "credentials in the environment"),
        ("file:///dev/null/x", "Check weights.url"),
    ],
)
def test_a_store_that_cannot_be_used_is_explained(url, message):
    with pytest.raises(ConfigError, match=message) as caught:
        check_store(url)
    assert "secret" not in str(caught.value)
