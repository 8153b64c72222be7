"""Whichever way a batch goes through its steps, row r is the dataset's element r, or both are refused."""

import dataclasses
import pickle

import grain
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import assert_same, encode, take, texture
from viewgrain import transforms as T
from viewgrain.pipeline.loading import loader
from viewgrain.pipeline.order.stream import Stream
from viewgrain.transforms.steps import declared

B = 3  # As many rows as channels, so that a step which took the one for the other would not fail by itself.


class Arrays(vg.grain_sources.Source):
    def __init__(self, shape, dtype=np.uint8):
        self.values = np.random.default_rng(0).integers(0, 9, (7, *shape)).astype(dtype)

    def __len__(self):
        return len(self.values)

    def read(self, index):
        return vg.View(x=self.values[index], label=np.int32(index % 3))


def photo(i, size=None):
    exif = PIL.Image.Exif()
    exif[0x0112] = 1 + i % 8
    format = "PNG" if i % 3 == 2 else "JPEG"
    pixels = texture(*(size or (70 + 31 * i, 190 - 9 * i)), seed=i, channels=3 + (format == "PNG"))
    return vg.Image(encode(pixels, format, exif=exif), exif=size is None)


SOURCES = {f"arrays {shape}": Arrays(shape) for shape in [(), (3,), (4, 3), (3, 4, 1), (5, 4, 3), (2, 4, 5, 1)]} | {
    "long arrays": Arrays((4000, 3)),
    "floats": Arrays((3, 4, 3), np.float64),
    "photos": [vg.View(x=photo(i), label=np.int32(i % 3), weight=i / 7, vector=np.arange(2) + i) for i in range(7)],
    "photos of one size": [vg.View(x=photo(i, (50, 61)), label=i % 3) for i in range(7)],
    "photos, some mirrored": [T.Flip().map(v) if i % 2 else v for i in range(7) for v in [vg.View(x=photo(i))]],
    "photos, some with masks": [
        vg.View({"mask": vg.Mask(texture(50, 61))} if i % 3 else {}, x=photo(i, (50, 61)), label=1) for i in range(7)
    ],
}
CROP = T.RandomResizedCrop((24, 37))
BEFORE_RENDER = [
    T.Resize((20, 33)),
    T.ResizeShortestEdge(40),
    T.ResizeToCover((30, 45)),
    T.Crop((9, 20), top=3, left=5),
    T.CenterCrop((30, 41)),
    T.CenterCrop(500),
    T.RandomCrop((30, 41)),
    CROP,
    T.InceptionCrop((24, 37)),
    T.Pad((1, 2, 3, 4), fill=(9, 99, 199)),
    T.Flip(direction="vertical"),
    T.RandomFlip(),
    T.AdmCrop(24),
    T.Select(["x"], optional=["label"]),
    T.Rename({"index": "number"}),
    T.OneHot(3),
    T.Normalize(fields="x"),
    T.ChannelsFirst("x"),
]
AFTER_RENDER = [
    [],
    [T.Select(["label"])],
    [T.Select(["x"]), T.Apply(np.flip, "x"), lambda sample: {"x": sample["x"] / 255}],
    [T.Select(["x"]), lambda sample: {"x": sample["x"] / 255}],
    [T.Rename({"x": "y"}), T.Normalize("[0,1]", fields="y")],
    [T.Normalize(fields="x")],
    [T.Normalize("[-1,1]", fields="x")],
    [T.Normalize("[-1,1]", fields="label")],
    [T.Normalize(fields="x", channel_axis=-3)],
    [T.Normalize(fields="x"), T.ChannelsFirst("x"), T.Normalize(fields="x", channel_axis=-3)],
    [T.ChannelsFirst("x"), T.Normalize(fields="x", channel_axis=-3)],
    [T.ChannelsFirst("x"), T.ChannelsFirst("x")],
    [T.LabelMap("x")],
    [T.OneHot(3)],
    [T.OneHot(9, field="x")],
    [T.OneHot(2)],
    [T.Apply(np.flip, "x"), T.DropLabel(0.5, null_label=3)],
]


def outcome(load):
    try:
        return load()
    except (ValueError, TypeError, LookupError, vg.DataError) as error:
        return error


def stacked(samples):
    narrow = {np.dtype(np.int64): np.int32, np.dtype(np.float64): np.float32}
    if any(sample.keys() != samples[0].keys() for sample in samples):
        raise ValueError("The fields differ.")
    columns = {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
    return {key: c.astype(narrow.get(c.dtype, c.dtype)) for key, c in columns.items()} | {"valid": np.ones(B, bool)}


def assert_rows_equal_columns(ds):
    """Returns whether there were batches to compare."""
    expected = outcome(lambda: [stacked([ds[B * step + row] for row in range(B)]) for step in range(3)])
    actual = outcome(lambda: take(vg.batches(ds, B, threads=0), 3))
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert type(actual) is type(expected)
        return False
    assert_same(actual, expected)
    return True


def test_the_cases_cover_every_transform_that_takes_columns():
    classes = [getattr(module, name) for module in (T, T.pose) for name in module.__all__]
    takers = {cls for cls in classes if isinstance(cls, type) and {"takes_columns", "canvas_warp"} & vars(cls).keys()}
    assert takers <= {T.Render, *map(type, BEFORE_RENDER), *(type(step) for steps in AFTER_RENDER for step in steps)}


@pytest.mark.parametrize("step", BEFORE_RENDER, ids=repr)
def test_a_step_before_render(step):
    named = [T.Rename({"x": "image"})] if isinstance(step, T.AdmCrop) else []
    orders = [*named, step], [*named, step, CROP], [*named, CROP, step], [*named, T.RandomFlip(), step]
    results = [
        assert_rows_equal_columns(vg.stream(source, [*steps, T.Render()], seed=1))
        for source in SOURCES.values()
        for steps in orders
    ]
    assert any(results) or step == T.CenterCrop(500)


@pytest.mark.slow
@pytest.mark.parametrize("steps", AFTER_RENDER, ids=lambda steps: "+".join(type(step).__name__ for step in steps))
@pytest.mark.parametrize("render", [T.Render(), T.Render(["x", "label"], resized={"small": ("x", 4)})], ids=["", "two"])
def test_steps_after_render(render, steps):
    results = []
    for name, source in SOURCES.items():
        before = [CROP, T.RandomFlip()] if name.startswith("photos") else []
        results.append(assert_rows_equal_columns(vg.stream(source, [*before, render, *steps])))
        mapped = vg.stream(source, [*before, render])
        for step in steps:
            mapped = mapped.random_map(step, seed=0) if hasattr(step, "random_map") else mapped.map(step)
        results.append(assert_rows_equal_columns(mapped))
    if not render.resized and steps not in ([T.OneHot(2)], [T.Normalize("[-1,1]", fields="label")]):
        assert any(results)


def test_pictures_that_are_written_straight_into_a_batch_equal_numpys():
    plain = vg.stream(SOURCES["photos"], [CROP, T.Pad(2, fill=(1, 100, 200)), T.RandomFlip(), T.Render()])
    fused = plain.map(T.ChannelsFirst("x")).map(T.Normalize("imagenet", fields="x", channel_axis=-3))
    (pixels,), (batch,) = (take(vg.batches(ds, 7), 1) for ds in (plain, fused))
    np.testing.assert_array_equal(batch["x"], np.moveaxis(T.normalize(pixels["x"]), -1, 1), strict=True)


@pytest.fixture
def no_rows(monkeypatch):
    for name in ("row", "finish_row"):
        monkeypatch.setattr(Stream, name, lambda *_: pytest.fail("A row went through the steps by itself."))


@pytest.mark.slow
@pytest.mark.usefixtures("no_rows")
def test_recipes_and_what_is_mapped_after_them_go_in_columns(pictures, tmp_path):
    source = vg.open(vg.sample_data("latents", tmp_path / "latents"))
    latents = [vg.recipes.latents(source, seed=seed) for seed in (0, 1)]
    photos = [vg.recipes.classification(vg.open(pictures), 24, "imagenet", train=train) for train in (True, False)]
    for ds in (latents[0], vg.mix(latents, [1, 1]), *photos):
        (labels,), (vectors,) = (take(vg.batches(each, 16, threads=0), 1) for each in (ds, ds.map(T.OneHot(1000))))
        np.testing.assert_array_equal(vectors["label"], np.eye(1000, dtype=np.float32)[labels["label"]], strict=True)


def test_a_subclass_is_not_taken_for_its_parent():
    @dataclasses.dataclass(frozen=True)
    class Centred(T.Normalize):
        def map(self, sample):
            return {"x": sample["x"] - sample["x"].mean()}

    class Unmoved(T.RandomFlip):
        def random_map(self, view, rng):
            return view

    assert declared(Centred(), "takes_columns") is None
    for source, before in ((SOURCES["floats"], []), (SOURCES["photos"], [CROP, Unmoved(1)])):
        assert assert_rows_equal_columns(vg.stream(source, [*before, T.Render(), Centred()]))
        assert assert_rows_equal_columns(vg.stream(source, [*before, T.Render()]).map(Centred()))


def test_a_step_of_the_users_gets_arrays():
    def check(sample):
        assert type(sample["x"]) is np.ndarray
        sample["x"][0] = 0
        return sample

    ds = vg.stream(SOURCES["photos"], [CROP, T.Render(), T.Normalize(fields="x")])
    assert assert_rows_equal_columns(ds.map(check))
    assert assert_rows_equal_columns(vg.mix([ds, grain.MapDataset.range(2**60).map(ds.__getitem__)], [1, 1]).map(check))


def test_a_step_may_fill_the_same_array_for_each_row():
    scratch = np.empty((120, 130, 3), np.uint8)
    ds = vg.stream(SOURCES["photos"], [T.Resize((120, 130)), T.Render(["x"])])
    ds = ds.map(lambda sample: {"x": np.invert(sample["x"], out=scratch)})
    assert assert_rows_equal_columns(ds.map(T.Normalize(fields="x")))
    assert assert_rows_equal_columns(ds.map(T.ChannelsFirst("x")))


def test_a_picture_that_is_dropped_after_render_is_still_judged():
    data = encode(texture(60, 90), "JPEG")
    views = [vg.View(image=vg.Image(file), label=0) for file in (data, data[:-200], data)]
    ds = vg.stream(views, [CROP, T.Render(), T.Select("label")], train=False)
    assert take(vg.batches(ds, B, on_error="replace"))[0]["valid"].tolist() == [True, False, True]


def _undecorated(method):
    return lambda *arguments: method(*arguments)


class Own(grain.transforms.Map):
    deferred = takes_columns = canvas_warp = True

    @_undecorated
    def map(self, sample):
        return sample


def test_a_users_names_declare_nothing_and_streams_nest_and_pickle():
    inner = vg.stream(SOURCES["photos"], [Own(), CROP, T.Render(), Own()], train=False)
    assert assert_rows_equal_columns(pickle.loads(pickle.dumps(inner)).repeat())
    outer = vg.stream(inner, [T.Normalize(fields="x")])
    assert_same(take(vg.batches(outer, B), 1), [stacked([outer[row] for row in range(B)])])


def test_only_so_many_files_are_held_at_once(monkeypatch):
    data, events = encode(texture(60, 90), "JPEG"), []
    views = (vg.View(image=vg.Image(lambda: events.append("read") or data)) for _ in range(12))
    ds, draw = vg.recipes.classification(list(views), 8, train=False), loader.draw_column
    monkeypatch.setattr(loader, "_MOST_HELD_BYTES", 3 * len(data))
    monkeypatch.setattr(loader, "draw_column", lambda *given: events.extend(["draw"] * len(given[0])) or draw(*given))
    take(vg.batches(ds, 12, threads=0))
    assert events == (["read"] * 4 + ["draw"] * 4) * 3
