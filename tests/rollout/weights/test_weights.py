"""Weights on their way from the trainer, through the run folder or a store, to an engine's mirror."""

import gc
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xxhash
import zstandard

from buffer.errors import ConfigError
from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.errors import WeightsUnreadable
from rollout.model.weights import deltas, store
from rollout.model.weights.files import MANIFEST, WEIGHTS, checksum, write_manifest
from rollout.model.weights.mirror import PREFIX, Mirror
from rollout.salt import WeightVersion
from tests.rollout.weights.published import Published
from tests.support import tiny
from trainer.publish.uploads import Uploads, check_store
from trainer.run_folder import versions
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import VERSIONS
from trainer.settings import TrainerSettings

PATCH = "patch-00000.msgpack"


@pytest.fixture(scope="module")
def published(model, tmp_path_factory):
    """Versions 0, 4, 8 and 12 are whole."""
    return Published(model, tmp_path_factory.mktemp("published"), {"weights.full_every": 4}).add(15)


class Shelf:
    """Puts those versions, one at a time, in a run folder or a store."""

    def __init__(self, published, folder, in_store):
        self.published, self.locations, self.run = published, [], RunFolder(folder)
        self.folder = folder / ("store" if in_store else VERSIONS)
        self.uploads = Uploads(f"file://{self.folder}") if in_store else None

    def publish(self, count=1):
        for path in map(Path, self.published.paths[len(self.locations) :][:count]):
            self.uploads.put_version(path) if self.uploads else shutil.copytree(path, self.folder / path.name)
            self.locations.append(f"{self.uploads.url if self.uploads else self.folder}/{path.name}")
        return self

    def prune(self, in_use):
        with self.run.owned(60):
            self.uploads.prune(in_use) if self.uploads else versions.prune(self.run, in_use)

    def file(self, version, name):
        return Path(self.locations[version].removeprefix("file://")) / name

    def assert_fetches_whole(self, mirror, version, held=""):
        fetched = mirror.fetch(self.locations[version], held)
        self.published.assert_is(version % len(self.locations), fetched.whole)
        return fetched


@pytest.fixture(params=["run folder", "store"])
def shelf(request, published, tmp_path):
    return Shelf(published, tmp_path, request.param == "store")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def test_most_versions_are_a_small_patch_and_each_is_rebuilt_bit_for_bit(shelf):
    shelf.publish(10)
    assert [n for n in range(10) if shelf.file(n, WEIGHTS).exists()] == [0, 4, 8]
    assert (
        max(shelf.file(n, PATCH).stat().st_size for n in range(1, 10))
        < shelf.file(0, WEIGHTS).stat().st_size / 10
    )
    for version in range(10):
        shelf.assert_fetches_whole(Mirror(), version)


def test_an_engine_that_keeps_up_downloads_one_whole_version_ever(published, tmp_path, scratch, monkeypatch):
    names, download = [], store.download
    monkeypatch.setattr(
        store, "download", lambda url, *more: names.append(Path(url).name) or download(url, *more)
    )
    shelf, mirror, held = Shelf(published, tmp_path, in_store=True).publish(10), Mirror(), ""
    for location in shelf.locations:
        held = mirror.fetch(location, held).id
    assert names == ["config.json", "generation_config.json", WEIGHTS, *[PATCH] * 9]
    assert [path.name for path in scratch.rglob("*") if path.is_file()] == [PATCH]


def test_a_laggard_gets_the_patches_that_it_missed_unless_they_are_many(shelf):
    mirror = Mirror()
    held = shelf.publish(15).assert_fetches_whole(mirror, 2).id
    patches = mirror.fetch(shelf.locations[6], held).patches
    assert [Path(p, PATCH).read_bytes() for p in patches] == [
        shelf.file(n, PATCH).read_bytes() for n in (3, 4, 5, 6)
    ]
    shelf.assert_fetches_whole(mirror, 14, held)
    shelf.assert_fetches_whole(mirror, 3, "the id of other weights")


@pytest.mark.parametrize(
    "changes", [{"trainer.lr": 1e-2}, {"model.dtype": "float32"}, {"engine.prove_weights": False}], ids=str
)
def test_a_version_goes_whole_where_a_patch_is_of_no_use(model, tmp_path, changes):
    published = Published(model, tmp_path, changes).add(2)
    assert not Path(published.paths[1], PATCH).exists()
    assert Mirror().fetch(published.paths[1], Mirror().fetch(published.paths[0]).id).whole


def test_patches_go_on_after_a_step_that_changed_too_much_or_nothing(model, tmp_path):
    published = Published(model, tmp_path).add()
    for lr in (1e-2, 1e-6, 0):
        published.learners._learner._settings = TrainerSettings(lr=lr)
        published.add()
    assert [versions.is_whole(Path(path)) for path in published.paths] == [True, True, False, False]
    mirror = Mirror()
    published.assert_is(3, mirror.fetch(published.paths[3]).whole)


def test_pruning_bounds_the_versions_kept_and_spares_the_chain_of_one_in_use(shelf):
    shelf.publish(3)
    for _ in range(12):
        shelf.publish().prune({shelf.locations[2]})
        assert len(list(shelf.folder.iterdir())) <= 4 + 5
        for version in (2, -2, -1):
            shelf.assert_fetches_whole(Mirror(), version)


def test_a_restarted_trainer_prunes_what_the_one_before_left_in_the_store(published, tmp_path):
    shelf = Shelf(published, tmp_path, in_store=True).publish(4)
    shelf.uploads = Uploads(shelf.uploads.url)
    shelf.publish(2).prune(set())
    assert len(list(shelf.folder.iterdir())) == 2


DAMAGES = {
    "missing": Path.unlink,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": lambda path: path.write_bytes(bytes(b ^ (n == 60) for n, b in enumerate(path.read_bytes()))),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("version", "name"), [(0, WEIGHTS), (1, PATCH), (1, MANIFEST), (2, PATCH)])
def test_a_damaged_file_is_never_handed_out(shelf, scratch, damage, version, name):
    DAMAGES[damage](shelf.publish(3).file(version, name))
    with pytest.raises(WeightsUnreadable):
        Mirror().fetch(shelf.locations[2])
    assert not list(scratch.rglob("*.safetensors"))


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_whole_version_makes_up_for_a_damaged_patch_before_it(shelf, damage):
    mirror = Mirror()
    held = shelf.publish(6).assert_fetches_whole(mirror, 2).id
    DAMAGES[damage](shelf.file(3, PATCH))
    shelf.assert_fetches_whole(mirror, 5, held)


def test_a_patch_is_never_applied_to_other_weights_under_the_same_name(shelf):
    shelf.publish(2)
    shutil.copy(Path(shelf.published.paths[4], WEIGHTS), shelf.file(0, WEIGHTS))
    write_manifest(shelf.file(0, ""))
    with pytest.raises(WeightsUnreadable, match="not the version that the next patch was made from"):
        Mirror().fetch(shelf.locations[1])


def test_a_store_of_format_1_still_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(deltas, "BLOCK", 64)
    contents = np.random.default_rng(0).integers(256, size=(3, 300), dtype=np.uint8)
    for version, content in enumerate(contents):
        (folder := tmp_path / f"v{version}").mkdir()
        (folder / WEIGHTS).write_bytes(content)
        entry = {"checksum": checksum(folder / WEIGHTS)}
        if version:
            (folder / WEIGHTS).unlink()
            (folder / f"{WEIGHTS}.delta").write_bytes(
                zstandard.compress((content ^ contents[version - 1]).data)
            )
            entry |= {"whole": False, "delta_from": xxhash.xxh3_128_hexdigest(contents[version - 1])}
        manifest = {"files": {WEIGHTS: entry}, "previous": f"v{version - 1}" if version else None}
        (folder / MANIFEST).write_text(json.dumps(manifest))
    mirror = Mirror()
    assert Path(mirror.fetch(f"file://{tmp_path}/v2").whole, WEIGHTS).read_bytes() == contents[2].tobytes()


@pytest.mark.parametrize("field", ['"config.json"', '"v000000'])
def test_a_manifest_cannot_name_a_file_elsewhere(shelf, field):
    version = int(field != '"config.json"')
    manifest = shelf.publish(2).file(version, MANIFEST)
    manifest.write_text(manifest.read_text().replace(field, f'"../{field[1:]}'))
    with pytest.raises(WeightsUnreadable, match="matching regex"):
        Mirror().fetch(shelf.locations[version])


def test_mirrors_clear_away_their_own_files_and_those_of_the_dead(shelf, scratch):
    (scratch / f"{PREFIX}dead").mkdir()
    first, second = Mirror(), Mirror()
    kept = Path(first.fetch(shelf.publish(2).locations[1]).whole)
    second.fetch(shelf.locations[1])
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
    assert (await engine.status()).version == ""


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
