"""Sources, layouts and fields from outside the package."""

import json
import os
import pickle
import re
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import viewgrain as vg
from examples import PNGS, STORES
from support import ROOT, assert_same, take, viewgrain, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources import Catalog, Frame, Lens, Scenes, Source
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.layout import Evidence


class Own(Source):
    """It uses names that the package has used for itself."""

    class_names = ("even", "odd")

    def __init__(self, store=None):
        self._paths, self._about, self._notes, self.catalog, self.title = list("abcdefgh"), 1, 2, 3, 4
        self.labels, self.groups = np.arange(8, dtype=np.int32) % 2, np.arange(8) // 4
        self.splits, self.unit = {"train": [range(6)], "val": [range(6, 8)]}, "metre"

    def __len__(self):
        return len(self._paths)

    def read(self, index):
        return vg.View(x=np.float32(ord(self._paths[index])), label=self.labels[index])

    def _columns(self):
        return "mine"


def opened_as_layout(tmp_path, source, **options):
    vg.register_layout("own", detect=lambda store: False, open=lambda store: source)
    return vg.open(write_files(tmp_path / "data", {"file": ""}), layout="own", **options)


def test_a_source_may_describe_itself_and_assign_attributes_too(tmp_path):
    class Described(vg.grain_sources.CatalogSource):
        class_names = ("even", "odd")

        def describe(self):
            return Catalog(4, columns={"labels": np.arange(4) % 2}, splits={"train": [range(3)], "val": [range(3, 4)]})

        def __len__(self):
            return 4

        def read(self, index):
            return vg.View(label=index % 2)

    val = opened_as_layout(tmp_path, Described(), split="val")
    assert (val.labels.tolist(), val.class_names) == ([1], ("even", "odd"))
    Described.describe = lambda self: "four numbers"
    with pytest.raises(TypeError, match=r"Described.describe\(\) must return a Catalog"):
        vg.open(Described())


def test_open_wraps_a_source_and_never_changes_it(tmp_path):
    own = Own()
    before = dict(vars(own))
    source = opened_as_layout(tmp_path, own)
    assert (source.layout, source.unit, source.class_names) == ("own", "metre", ("even", "odd"))
    assert vars(own).keys() == before.keys()
    assert all(vars(own)[name] is value for name, value in before.items())
    assert (source.fingerprint, own.layout) == (own.fingerprint, "custom")
    val = opened_as_layout(tmp_path, own, split="val")
    assert (val.labels.tolist(), val.groups.tolist(), [view["x"] for view in val]) == ([0, 1], [1, 1], [103, 104])
    assert len(opened_as_layout(tmp_path, own, scenes=1)) == 4


@pytest.mark.slow
def test_assigned_labels_reach_workers():
    (batch,) = take(vg.batches(vg.stream(vg.open(Own(), split="all"), [T.Render()], train=False), 8, workers=1))
    assert batch["label"].tolist() == [0, 1] * 4


def test_derived_labels_are_not_pickled_and_assigned_ones_are(pictures):
    source = vg.open(pictures, first=20)
    size = len(pickle.dumps(source))
    assert len(source.labels) == 20
    assert len(pickle.dumps(source)) == size
    source.labels = np.arange(20)
    assert pickle.loads(pickle.dumps(source)).labels.tolist() == list(range(20))


@pytest.mark.parametrize("kind", ["subclass", "duck", "opened"])
def test_conversion_keeps_assigned_groups(pictures, tmp_path, kind):
    class Duck(list):
        pass

    source = {"subclass": Own, "duck": lambda: Duck(Own()), "opened": lambda: vg.open(pictures, first=8)}[kind]()
    source.groups, source.group_names = [0, 0, 1, 1, 1, 2, 2, 2], ["a", "b", "c"]
    converted = vg.convert(source, tmp_path / "out", workers=0, limit=7)
    assert (converted.groups.tolist(), converted.group_names) == ([0, 0, 1, 1, 1, 2, 2], ("a", "b", "c"))


def test_a_ducks_attributes_of_another_meaning_are_left_alone(tmp_path):
    class Duck(list):
        labels, groups, splits, class_names = {"cat": 0}, ["x"], 0.8, None

    assert vg.convert(Duck(Own()), tmp_path / "out", workers=0).labels.tolist() == [0, 1] * 4
    Duck.labels = np.arange(100, 108)
    assert opened_as_layout(tmp_path, Duck(Own())).labels.tolist() == [0, 1] * 4


def test_a_subclasss_own_special_methods_still_count(tmp_path):
    class Special(Source):
        scale, splits = 1, {"even": [range(0, 6, 2)]}

        def __len__(self):
            return 6

        def read(self, index):
            return vg.View(label=self.scale * index)

        def __getitem__(self, index):
            return {"mine": index}

        def __getstate__(self):
            return dict(vars(self))

        def __repr__(self):
            return "Special(v1)"

    own = Special()
    assert own.labels.tolist() == cloudpickle.loads(cloudpickle.dumps(own)).labels.tolist() == list(range(6))
    source = opened_as_layout(tmp_path, own)
    assert (repr(source), source[2], source.__wrapped__) == ("Special(v1)", {"mine": 2}, own)
    source.scale = 10
    assert [view["label"] for view in opened_as_layout(tmp_path, own, split="even")] == [0, 20, 40]


def test_a_subclass_of_a_converted_source_keeps_its_overrides(pictures, tmp_path):
    class Grouped(vg.grain_sources.ArrayRecordSource):
        groups = property(lambda self: np.arange(23) // 2)

    vg.convert(pictures, tmp_path / "first", workers=0)
    assert vg.convert(Grouped(tmp_path / "first"), tmp_path / "next", limit=4).groups.tolist() == [0, 0, 1, 1]
    assert opened_as_layout(tmp_path, Grouped(tmp_path / "first")).layout == "own"


def test_a_layout_that_replaces_a_fallback_is_tried_first_unless_it_says_that_it_is_one(scenes, pictures):
    vg.register_layout("class_folders", detect=lambda store: True, open=Own)
    assert vg.open(scenes).layout == "class_folders"
    vg.register_layout("class_folders", detect=lambda store: True, open=Own, evidence=Evidence.ANY_TREE)
    assert (vg.open(scenes).layout, len(vg.open(pictures))) == ("shapenet", 8)


def manuals_posed_layout():
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if "def frames" in block)
    return code


def rig_files(shift=0):
    files = {}
    for number, (scene, split) in enumerate([("kitchen", "train"), ("hall", "train"), ("yard", "test")]):
        shots = []
        for view in range(4):
            pose = np.eye(4)
            pose[:2, 3] = number + shift, view
            shots.append({"file": f"{view}.png", "pose": pose.tolist()})
            files[f"{scene}/{view}.png"] = PNGS[4 * number + view]
        files[f"{scene}/rig.json"] = json.dumps({"K": [30, 31, 11, 7], "split": split, "shots": shots})
    return files


@pytest.mark.slow
@pytest.mark.parametrize("store", ["folder", "wrapped zip"])
def test_the_manuals_posed_layout_gets_pairs_splits_the_cache_and_conversion(tmp_path, store, monkeypatch):
    code, module = manuals_posed_layout(), {}
    assert len([line for line in code.splitlines() if line]) <= 20
    exec(code, module)
    vg.register_layout("rig", detect=module["detect"], open=module["open"])
    monkeypatch.setattr("viewgrain.grain_sources.files.local.time.time", lambda: 1e9)  # The files count as settled.
    path = STORES[store](tmp_path / "data", rig_files())
    source = vg.open(path, split="train")
    assert (source.layout, len(source), source.group_names) == ("rig", 8, ("hall", "kitchen", "yard"))
    np.testing.assert_array_equal(source[1]["camera"].K, [[30, 0, 11], [0, 31, 7], [0, 0, 1]])

    def pairs(source):
        return take(vg.batches(vg.recipes.multiview(source, 8, 8, novel_view=True, sr_size=8), 8, workers=0), 2)

    for batch in pairs(source):  # x is the scene, and y the view.
        assert (batch["c"][:, 3] == batch["nv_c"][:, 3]).all()
        assert (batch["c"][:, 7] != batch["nv_c"][:, 7]).all()
    vg.convert(path, tmp_path / "out", workers=0)
    assert_same(pairs(vg.open(tmp_path / "out", split="train")), pairs(source))

    with monkeypatch.context() as patch:
        patch.delattr(vg.grain_sources.Reader, "json")
        assert len(vg.open(path)) == 12
    STORES[store](path, rig_files(shift=100))
    assert vg.open(path)[0]["camera"].world_from_camera[0, 3] == 101
    exec(code.replace("Lens(*rig[", "Lens(*[9] + rig[").replace('"K"]', '"K"][1:]'), module)
    vg.register_layout("rig", detect=module["detect"], open=module["open"])
    assert vg.open(path)[0]["camera"].K[0, 0] == 9


def test_the_manuals_posed_layout_opens_one_scene_and_names_a_bad_file(tmp_path):
    exec(manuals_posed_layout(), module := {})
    vg.register_layout("rig", detect=module["detect"], open=module["open"])
    write_files(tmp_path, rig_files() | {"hall/rig.json": '{"shots": [{}]}'})
    source = vg.open(tmp_path / "yard")
    assert (source.layout, len(source), source.group_names) == ("rig", 4, ("yard",))
    with pytest.raises(vg.DataError, match=r"hall/rig\.json: it lacks 'file'"):
        vg.open(tmp_path)


MOVED = [[1, 0, 0, 2], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ({"world_from_camera": np.transpose(MOVED)}, vg.DataError, r"0\.png: .*last row.*Transpose"),
        ({"lens": np.eye(3)}, TypeError, "lens must be a Lens"),
        ({"lens": (30, 31, 11, 7)}, TypeError, "lens must be a Lens"),
        ({"scene": 3}, TypeError, "scene must be a str"),
        ({"image": Path("0.png")}, TypeError, "image must be a str"),
        ({"depth": "0.raw"}, ValueError, r"shape \(6,\) for 0\.raw"),
    ],
)
def test_mistakes_in_a_frame_are_named(tmp_path, mistake, error, message):
    frame = Frame("scene", "0.png", MOVED, Lens(30, 31, 11, 7))._replace(**mistake)
    decoders = {"depth": lambda data: np.frombuffer(data, np.uint8)}
    vg.register_layout("rig", detect=bool, open=lambda store: Scenes(store, lambda _: [frame], decoders=decoders))
    write_files(tmp_path, {"0.png": PNGS[0], "0.raw": bytes(6)})
    with pytest.raises(error, match=message):
        T.Render().map(vg.open(tmp_path, layout="rig")[0])


@pytest.mark.slow
def test_the_command_line_finds_a_layout_by_its_entry_point(tmp_path):
    site = {
        "rig_layout.py": manuals_posed_layout(),
        "rig-1.dist-info/METADATA": "Name: rig\nVersion: 1\n",
        "rig-1.dist-info/entry_points.txt": "[viewgrain.layouts]\nrig = rig_layout\nbroken = absent_module\n",
    }
    environment = os.environ | {"PYTHONPATH": str(write_files(tmp_path / "site", site))}
    data = write_files(tmp_path / "data", rig_files())
    result = viewgrain("info", data, "--json", env=environment)
    assert (json.loads(result.stdout)["layout"], json.loads(result.stdout)["splits"]) == (
        "rig",
        {"train": 8, "test": 4},
    )
    assert "'broken' is left out" in result.stderr


class Words(Source):
    """Each record is a letter of a word. Conversion stores the words."""

    def __init__(self, words, alphabet):
        self.words, self.alphabet = words, alphabet
        self.codes = np.array([alphabet.index(letter) for word in words for letter in word])
        self.asked = []

    def __len__(self):
        return len(self.codes)

    def describe(self):
        return Catalog(len(self), columns={"code": self.codes}, stored_form=lambda source, rows: Stored(self))

    def read(self, index):
        return vg.View(code=self.codes[index])

    def read_rows(self, indices):
        self.asked.append(indices.tolist())
        return {"code": self.codes[indices]}


class Stored(Source):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source.words)

    def describe(self):
        return Catalog(
            len(self),
            columns={"length": np.array(list(map(len, self.source.words)))},
            about={"layout": "words"},
            tables=lambda: {"alphabet": self.source.alphabet.encode()},
        )

    def read(self, index):
        return vg.View(word=self.source.words[index])


def test_a_layout_has_side_files_columns_batched_reads_and_a_stored_form(tmp_path):
    def open_words(store, *, alphabet):
        return Words(store.read("words").decode().split(), vg.grain_sources.read_file(alphabet).decode())

    def restore(stored):
        assert stored.catalog.column("length").tolist() == [3, 2]
        return Words([view["word"] for view in stored], stored.table("alphabet").decode())

    vg.register_layout("words", detect=lambda store: "words" in store.names, open=open_words, restore=restore)
    write_files(tmp_path, {"data/words": "cab ba", "alphabet": "abc"})
    source = vg.open(tmp_path / "data", alphabet=tmp_path / "alphabet", first=4)
    assert source.catalog.column("code").tolist() == [2, 0, 1, 1]
    for _ in range(2):  # The second replaces the first's files.
        converted = vg.convert(tmp_path / "data", tmp_path / "out", overwrite=True, alphabet=tmp_path / "alphabet")
    (batch,) = take(vg.batches(vg.stream(converted, [T.Render()], train=False), 5, threads=0))
    assert (batch["code"].tolist(), converted.asked) == ([2, 0, 1, 1, 0], [[0, 1, 2, 3, 4]])
    registry._registered.clear()
    with pytest.raises(vg.DataError, match="unknown layout, 'words'"):
        vg.open(tmp_path / "out")
