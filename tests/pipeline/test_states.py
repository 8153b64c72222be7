"""A state is refused by every other stream, and accepted by the same one in any run and any container."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import grain
import jax.numpy as jnp
import numpy as np
import pytest
from released import release_0_1, release_0_2

import rooms
import viewgrain as vg
from examples import write_tar, write_zip
from support import encode, texture, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources.stores import hashes

PNGS = [encode(texture(6, 9, seed)) for seed in range(40)]
FILES = {f"{'ab'[i // 20]}/{i:02}.png": png for i, png in enumerate(PNGS)}


def state_of(ds, size=2):
    return json.loads(json.dumps(iter(vg.batches(ds, size, start_step=3)).get_state(), sort_keys=True))


def restore(ds, state, size=2):
    iter(vg.batches(ds, size)).set_state(state)


def plain(source):
    return vg.stream(source, [])


def edited(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def renamed(files, old, new):
    return {new if name == old else name: data for name, data in files.items()}


def nerf(focal=30):
    frames = [{"file_path": name, "transform_matrix": np.eye(4).tolist(), "fl_x": 30} for name in FILES]
    frames[2]["fl_x"] = focal
    return FILES | {"transforms.json": json.dumps({"frames": frames})}


def captions(third):
    lines = (json.dumps({"file_name": name, "text": third if i == 2 else "a bird"}) for i, name in enumerate(FILES))
    return FILES | {"metadata.jsonl": "\n".join(lines)}


def pair_list(score):
    return rooms.blended() | {"57f8d9bb/cams/pair.txt": f"2\n0\n1 1 {score}\n1\n1 0 5\n"}


# Each change is to record 2 of 40, which is not among those that are sampled.
CHANGES = {
    "a name": lambda: (FILES, renamed(FILES, "a/02.png", "a/02b.png")),
    "a focal length": lambda: (nerf(), nerf(31)),
    "a caption in a table": lambda: (captions("an owl"), captions("a jay")),
    "a pair list": lambda: (pair_list(5), pair_list(6)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_what_the_index_holds_is_noticed(change, tmp_path):
    before, after = CHANGES[change]()
    source = vg.open(write_files(tmp_path / "before", before))
    state = state_of(plain(source))
    for same in (write_zip(tmp_path / "moved.zip", before), vg.convert(source, tmp_path / "out", codec="zstd").folder):
        restore(plain(vg.open(same)), state)
    with pytest.raises(ValueError, match="data was"):
        restore(plain(vg.open(write_files(tmp_path / "after", after))), state)


def test_the_cached_hashes_of_many_names_follow_a_change(tmp_path, monkeypatch):
    root = write_files(tmp_path, captions("an owl"))
    uncached = vg.open(root).fingerprint
    monkeypatch.setattr(hashes, "_FEW_RECORDS", 1)
    assert vg.open(root).fingerprint == vg.open(root).fingerprint == uncached
    assert vg.open(write_files(root, captions("a jay"))).fingerprint != uncached


def test_a_key_of_a_shard_is_noticed(tmp_path):
    flat = {name[2:]: data for name, data in FILES.items()} | {f"{i:02}.cls": "1" for i in range(40)}
    other = renamed(renamed(flat, "02.png", "02b.png"), "02.cls", "02b.cls")
    one, two = (vg.open(write_tar(tmp_path / f"{n}.tar", files)) for n, files in enumerate([flat, other]))
    assert (one.layout, one.fingerprint == two.fingerprint) == ("webdataset", False)


def test_a_mesh_and_its_symmetries_are_noticed(poses, tmp_path):
    state = state_of(plain(vg.open(poses, split="train")))
    for number, (name, old, new) in enumerate(
        [("obj_000002.ply", "ply\n", "ply\ncomment another\n"), ("models_info.json", '"diameter": ', '"diameter": 1')]
    ):
        root = shutil.copytree(poses, tmp_path / str(number))
        restore(plain(vg.open(root, split="train")), state)
        (file := root / "models" / name).write_text(edited(file.read_text(), old, new))
        with pytest.raises(ValueError, match="data was"):
            restore(plain(vg.open(root, split="train")), state)


def test_the_same_records_have_one_fingerprint_however_they_were_chosen(tmp_path):
    root = write_files(
        tmp_path / "data", {f"{('train', 'val')[i % 2]}/{name}": FILES[name] for i, name in enumerate(FILES)}
    )
    whole, train = vg.open(root), vg.convert(root, tmp_path / "train", split="train", codec="zstd", workers=0)
    ways = (
        whole[:8],
        whole[:12][:8],
        whole[list(range(8))],
        vg.open(root, split="train[:8]", cache="encoded"),
        train[:8],
    )
    assert len({way.fingerprint for way in ways}) == 1
    assert len({each.fingerprint for each in (whole, train, whole[:8], whole[1:9], whole[7::-1])}) == 5
    assert whole[np.arange(40)].fingerprint == whole.fingerprint
    mirrored = [vg.open(path, split="train", max_size=9, xflip=True) for path in (root, train.folder)]
    assert mirrored[0].fingerprint == mirrored[1].fingerprint != mirrored[0][list(range(9)) * 2].fingerprint
    for split in ("train", "val"):
        vg.convert(root / split, tmp_path / "both" / split, workers=0)
    assert vg.open(tmp_path / "both").fingerprint == whole.fingerprint


def test_a_recipe_is_named_by_its_call(pictures):
    source = vg.open(pictures)
    state = state_of(vg.recipes.classification(source, 16, "imagenet"))
    assert (state["version"], state["fingerprint"]["steps"]) == (2, "classification(normalize='imagenet', size=16)")
    restore(vg.recipes.classification(source=source, normalize="imagenet", size=16, crop_fraction=0.875), state)
    repeated = vg.repeated_augmentation(vg.recipes.classification(source, 16, "imagenet"), 2, 2)
    assert state_of(repeated)["fingerprint"]["steps"] == state["fingerprint"]["steps"]
    assert pickle.loads(pickle.dumps(vg.recipes.classification)) is vg.recipes.classification


def test_a_source_among_the_arguments_counts(poses, pictures):
    source, backgrounds = vg.open(poses, split="train"), vg.open(pictures)
    state = state_of(vg.recipes.pose(source, backgrounds=backgrounds))
    restore(vg.recipes.pose(source, backgrounds=vg.open(pictures)), state)
    with pytest.raises(ValueError, match="data was"):
        restore(vg.recipes.pose(source, backgrounds=backgrounds[1:]), state)


class Holder(grain.transforms.Map):
    def __init__(self, setting):
        self.setting = setting

    def map(self, sample):
        return sample


class Callable:
    __slots__ = ("setting",)

    def __init__(self, setting):
        self.setting = setting

    def __call__(self, sample):
        return sample


Mode = enum.Enum("Mode", "ONE OTHER")
SETTINGS = [
    ([1, 2], [1, 3]),
    (np.arange(5000.0), np.arange(5000.0) * (np.arange(5000) != 2500)),
    ({"a": [1]}, {"a": [2]}),
    ({"x", "y"}, {"x", "z"}),
    (list(range(500)), [*range(499), 0]),
    (None, 0),
    (np.zeros((2, 3)), np.zeros((3, 2))),
    (np.zeros(2, np.int32), np.zeros(2, np.float32)),
    (argparse.Namespace(mean=1), argparse.Namespace(mean=2)),
    (collections.deque([1]), collections.deque([2])),
    (re.compile("a"), re.compile("b")),
    (Mode.ONE, Mode.OTHER),
    (np.float16, np.float32),
    (Path("a"), Path("b")),
    (Holder(1), Holder(2)),
    ([T.Resize(3)], [T.Resize(4)]),
    (functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)),
]


@pytest.mark.parametrize("kind", [Holder, Callable])
@pytest.mark.parametrize("place", ["stream", "recipe", "map"])
def test_the_public_settings_of_a_users_transform_count(kind, place, pictures):
    source = vg.open(pictures)

    def ds(setting):
        if place == "recipe":
            return vg.recipes.classification(source, 8, steps=[kind(setting)])
        return vg.stream(source, [kind(setting)]) if place == "stream" else plain(source).map(kind(setting))

    for one, other in [*SETTINGS, (jnp.ones(3), jnp.zeros(3))]:
        restore(ds(pickle.loads(pickle.dumps(one))), state := state_of(ds(one)))
        with pytest.raises(ValueError, match="setting="):
            restore(ds(other), state)


def test_the_seed_of_a_random_map_counts():
    one, other = (plain(range(9)).random_map(lambda x, rng: x, seed=seed) for seed in (1, 2))
    with pytest.raises(ValueError, match=r"seed=1.*seed=2"):
        restore(other, state_of(one))


def test_a_default_or_class_attribute_of_a_users_transform_counts():
    def steps(value):
        @dataclasses.dataclass
        class Field(Holder):
            mean: int = value

        class Attribute(Holder):
            mean = value

        return Field(), Attribute(0)

    for one, other in zip(steps(1), steps(2), strict=True):
        with pytest.raises(ValueError, match=r"mean=1.*mean=2"):
            restore(vg.stream(range(9), [other]), state_of(vg.stream(range(9), [one])))


PROGRAM = """
import dataclasses, functools, json, logging, os, threading, grain, numpy as np, viewgrain as vg

@dataclasses.dataclass
class Busy(grain.transforms.Map):
    calls: int = 0
    seen: list = dataclasses.field(default_factory=list)
    _process: int = os.getpid()

    def __post_init__(self):
        self.words, self.myself = {"owl", "jay", "tit", frozenset("abc")}, self
        self.helpers = object(), np.random.default_rng(), logging.getLogger(), lambda: 0, {object(): 1}

    @functools.cached_property
    def start(self):
        return os.getpid()

    def map(self, sample):
        self.calls, self.last = self.calls + 1, self.start
        self.seen.append(os.getpid())
        return sample

iterator = iter(vg.batches(vg.stream([{"x": 1}] * 9, [Busy()]).map(Busy()), 2, workers=0))
for _ in range(int(os.environ["PYTHONHASHSEED"])):
    next(iterator)
print(json.dumps(iterator.get_state()["fingerprint"]))
"""


@pytest.mark.slow
def test_nothing_in_a_state_differs_between_runs():
    command = [sys.executable, "-c", PROGRAM]
    one, other = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "03")
    assert one == other
    assert b"'jay'" in one


def test_version_1_resumes_and_says_what_it_could_not_check(caplog):
    state = release_0_2.RELEASE.states()["latents"]
    iterator = iter(vg.batches(release_0_2.latents(), 3))
    iterator.set_state(state)
    assert "not the records' contents or the transforms" in caplog.text
    assert (iterator.get_state()["version"], iterator.get_state()["step"]) == (2, state["step"])


def test_version_1_resumes_a_run_that_chose_training_records_itself():
    source = release_0_1.opened("photos")
    state = release_0_2.RELEASE.states()["stream_order"]
    state["fingerprint"]["data"] = edited(state["fingerprint"]["data"], "9 records", "12 records")
    iterator = iter(vg.batches(vg.stream(source, release_0_2.SMALL, order=[0, 0, 4, 7], seed=2), 3))
    iterator.set_state(state)
    assert next(iterator)["index"].tolist() == release_0_2.RELEASE.batches("stream_order")[1]["index"].tolist()


def latents(**options):
    return release_0_1.latents(**options)


@pytest.mark.parametrize(
    ("name", "other", "size", "change"),
    [
        ("latents", lambda: latents(seed=1), 3, "seed was 0 and is 1"),
        ("latents", latents, 4, "batch_size was 3 and is 4"),
        ("latents", lambda: latents(train=False), 3, "order was shuffled None and is fixed None"),
        ("latents", lambda: vg.recipes.latents(release_0_1.opened("latents", first=9)), 3, "records was 10 and is 9"),
        ("latents", lambda: latents().shuffle(1), 3, "operations was None"),
        ("shard_local", lambda: vg.shard_local(latents(name="latents_converted"), 4, window=3), 4, "window=2"),
        ("map_one_hot", lambda: latents(seed=2).map(T.OneHot(10)), 3, "seed was 0 and is 2"),
        ("random_map_function", lambda: latents().seed(5).random_map(release_0_1.with_noise), 3, "seed=5 is new"),
        ("mix_latents", lambda: vg.mix([latents(), latents(seed=2)], [0.3, 0.7]), 4, "seed was 0, 1 and is 0, 2"),
        ("mix_latents", lambda: vg.mix([latents(), latents(seed=1)], [1, 1]), 4, "3/10:7/10.*1/2:1/2"),
        ("diffusion", release_0_1.diffusion, 3, "held-out records too.*split='all'"),
    ],
)
def test_version_1_is_refused_by_another_stream(name, other, size, change):
    state = json.loads(json.dumps(release_0_1.RELEASE.states()[name], sort_keys=True))
    with pytest.raises(ValueError, match=f"{change}.*start_step="):
        restore(other(), state, size)


def test_grains_loader_resumes_on_converted_data(pictures, tmp_path):
    def loader(source):
        sampler = grain.samplers.IndexSampler(len(source), shuffle=True, seed=0)
        return iter(grain.DataLoader(data_source=source, sampler=sampler, operations=[T.Select("label"), T.Render()]))

    first, second = loader(vg.open(pictures)), loader(vg.convert(pictures, tmp_path / "out", workers=0))
    next(first)
    second.set_state(first.get_state())
    assert [int(next(second)["label"]) for _ in range(9)] == [int(next(first)["label"]) for _ in range(9)]
