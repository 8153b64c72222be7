"""A batch holds what its steps give one sample at a time in plain Grain, however its rows are divided."""

import dataclasses
import pickle
import threading

import grain
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import assert_same, encode, take, texture
from viewgrain import transforms as T
from viewgrain.core import undrawn
from viewgrain.pipeline.loading import collate
from viewgrain.pipeline.order import randomness, stream
from viewgrain.transforms.steps import takes_batches

B = 3  # As many rows as channels, so that a step which took the one for the other would not fail by itself.


class Arrays(vg.grain_sources.Source):
    def __init__(self, shape, dtype=np.uint8):
        self.values = np.random.default_rng(0).integers(0, 9, (7, *shape)).astype(dtype)

    def __len__(self):
        return len(self.values)

    def read(self, index):
        return vg.View(image=self.values[index], label=np.int32(index % 3))


def photo(i, size=None):
    exif = PIL.Image.Exif()
    exif[0x0112] = 1 + i % 8
    format = "PNG" if i % 3 == 2 else "JPEG"
    pixels = texture(*(size or (70 + 31 * i, 190 - 9 * i)), seed=i, channels=3 + (format == "PNG"))
    return vg.Image(encode(pixels, format, exif=exif), exif=size is None)


def annotated(i):
    size = 60 + 7 * i, 90 - 3 * i
    values = texture(*size, seed=i)
    return {
        "image": photo(i, size),
        "mask": vg.Mask(encode(values[..., 0]) if i % 2 else values[..., 0]),
        "depth": vg.Depth(encode(values[..., 1].astype(np.uint16) * 9), scale=0.01),
        "flow": vg.Flow(values[..., 1:] / np.float32(9)),
        "box": vg.Boxes([[3, 4, 30 + i, 40]]),
        "camera": vg.Camera([[80 + i, 0, 40], [0, 80, 30], [0, 0, 1]]),
    }


def clip(i):
    frames = [annotated(i), annotated(i) | {"image": photo(i + 1, annotated(i)["image"].size)}]
    return {name: vg.Clip([frame[name] for frame in frames]) for name in frames[0]}


PICTURES = {
    "photos": [vg.View(image=photo(i), label=np.int32(i % 3), weight=i / 7, vector=np.arange(2) + i) for i in range(7)],
    "some mirrored": [T.Flip().map(v) if i % 2 else v for i in range(7) for v in [vg.View(image=photo(i), label=1)]],
    "annotated": [vg.View(annotated(i), label=i % 3) for i in range(7)],
    "clips": [vg.View(clip(i), label=i % 3) for i in range(7)],
    "nested": [vg.View(image=photo(i, (50, 61)), label=1, more={"mask": vg.Mask(texture(50, 61))}) for i in range(7)],
}
ARRAYS = [Arrays((5, 4, 3)), Arrays((2, 4, 3, 3)), Arrays((120, 130, 3)), Arrays((3, 4, 3), np.float64)]
CROP = T.RandomResizedCrop((24, 37))
BEFORE_RENDER = [
    T.Resize((20, 33)),
    T.ResizeShortestEdge(40),
    T.ResizeToCover((30, 45)),
    T.Crop((9, 20), top=3, left=5),
    T.CenterCrop((20, 31)),
    T.RandomCrop((20, 31)),
    CROP,
    T.InceptionCrop((24, 37)),
    T.Pad((1, 2, 3, 4), fill=(9, 99, 199), mask_fill=7),
    T.Flip(direction="vertical", allow_posed=True),
    T.RandomFlip(allow_posed=True),
    T.RandomAffine(40, shear=10, scale=(0.5, 2), fill=77, mask_fill=3),
    T.Select(["image"], optional=["label", "depth"]),
    T.Rename({"index": "number"}),
    T.OneHot(3),
    T.ColorJitter(0.4, 0.4, probability=0.6),
    T.GaussianBlur(shared=False),
    T.RandAugment(),
    T.pose.AugmentColour(),
]


@dataclasses.dataclass(frozen=True)
class Noise(T.RandomBatchMap):
    def random_map_batch(self, batch, rngs):
        noise = np.array([rng.random() for rng in rngs], np.float32)
        return batch.replace(image=(batch["image"].T + noise).T, more={"noise": noise})


@T.only_moves_pictures
def renamed(sample):
    return {"picture": sample["image"], "sum": sum(np.sum(sample.get(name, 0)) for name in ("depth", "mask"))}


AFTER_RENDER = [
    [],
    [T.Select(["label"])],
    [T.Select(["image"]), T.Apply(np.flip, "image"), lambda sample: {"image": sample["image"] / 255}],
    [T.Rename({"image": "y"}), T.Normalize("[0,1]", fields="y")],
    [T.Normalize()],
    [T.Normalize("[-1,1]", dtype="float16")],
    [T.Normalize(), T.ChannelsFirst(optional=["flow", "label"]), T.Normalize(channel_axis=-3)],
    [T.ChannelsFirst(), T.Normalize(channel_axis=-3)],
    [T.ChannelsFirst(), T.ChannelsFirst()],
    [lambda sample: sample, T.Normalize(), T.RandomErasing(0.5), T.ChannelsFirst()],
    [T.OneHot(3), T.DropLabel(0.5)],
    [T.Apply(np.sum, "image", to="sum"), T.Normalize()],
    [Noise(), T.ChannelsFirst()],
    [renamed, T.Normalize(fields="picture")],
]
OF_BYTES = [[T.Grayscale()], [T.RandomGrayscale(0.5), T.Solarize(probability=0.5, shared=False), T.Normalize()]]


def stacked(samples):
    if isinstance(samples[0], dict):
        return {key: stacked([sample[key] for sample in samples]) for key in samples[0]}
    column = np.stack(samples)
    return column.astype(column.dtype.name.replace("64", "32"))


def one_at_a_time(source, steps, position):
    """Each step by Grain's own method, so that everything is drawn before the next."""
    record, names = position % len(source), []
    sample = source[record].replace(index=record)
    for step in steps:
        names.append(type(step).__name__)
        if isinstance(step, grain.transforms.RandomMap):
            sample = step.random_map(
                sample, randomness.generator(1, position, f"{names[-1]} {names.count(names[-1]) - 1}")
            )
        else:
            sample = step.map(sample) if isinstance(step, grain.transforms.Map) else step(sample)
    return sample | {"valid": True}


def assert_batches_hold_the_samples(source, steps, maps=(), threads=(0, 2)):
    expected = [stacked([one_at_a_time(source, [*steps, *maps], B * n + row) for row in range(B)]) for n in range(2)]
    ds = vg.stream(source, steps, seed=1, train=False)
    for step in maps:
        ds = ds.map(step)
    for count in threads:
        assert_same(take(vg.batches(ds, B, threads=count), 2), expected)
    return ds


@pytest.mark.parametrize("name", PICTURES)
@pytest.mark.parametrize("step", BEFORE_RENDER, ids=lambda step: type(step).__name__)
def test_a_step_before_render(step, name):
    for steps in ([step, CROP], [CROP, step]):
        assert_batches_hold_the_samples(PICTURES[name], [*steps, T.Render()], threads=[2 * (steps[0] is step)])


@pytest.mark.slow
@pytest.mark.parametrize("steps", AFTER_RENDER + OF_BYTES, ids=lambda steps: "+".join(type(s).__name__ for s in steps))
def test_steps_after_render(steps):
    for source in PICTURES.values():
        assert_batches_hold_the_samples(source, [CROP, T.Render(resized={"small": ("image", 4)}), *steps])
    for source in ARRAYS[:-1] if steps in OF_BYTES else ARRAYS:
        assert_batches_hold_the_samples(source, [T.Render(), *steps])
    if not any(isinstance(step, grain.transforms.RandomMap) for step in steps):
        assert_batches_hold_the_samples(PICTURES["annotated"], [CROP, T.Render()], steps)


def test_rows_may_differ_until_a_later_step_makes_them_alike():
    def corner(sample):
        return {"image": sample["image"][:, :9, :9]}

    some_masks = [view if i % 3 else T.Select("image").map(view) for i, view in enumerate(PICTURES["annotated"])]
    assert_batches_hold_the_samples(some_masks, [T.Render(), Noise(), T.Normalize(), T.ChannelsFirst(), corner])


@pytest.mark.parametrize(
    ("source", "steps", "error", "message"),
    [
        (Arrays((3,)), [T.Normalize(channel_axis=-3)], IndexError, "out of range"),
        (Arrays((4, 3)), [T.ChannelsFirst()], ValueError, r"has shape \(4, 3\)"),
        (Arrays((4, 3)), [T.Grayscale()], TypeError, r"not uint8 \(4, 3\)"),
        (Arrays((4, 5, 1)), [T.LabelMap("image")], ValueError, r"is \(4, 5, 1\)"),
        (Arrays(()), [T.OneHot(2)], vg.DataError, r"record 2 \(label\): 2 is not"),
        (PICTURES["photos"], [T.Normalize()], TypeError, "Put Render"),
        (PICTURES["photos"], [T.CenterCrop(500), T.Render()], ValueError, "does not fit"),
        (PICTURES["photos"], [T.Render()], ValueError, "Resize, crop, pad or cast"),
    ],
)
@pytest.mark.parametrize("threads", [0, 3])
def test_the_axis_of_rows_hides_no_mistake(source, steps, error, message, threads):
    with pytest.raises(error, match=message):
        take(vg.batches(vg.stream(source, steps, train=False), B, threads=threads), 1)


def test_what_is_written_straight_into_a_batch_equals_numpys():
    plain = vg.stream(PICTURES["annotated"], [CROP, T.Pad(2, fill=(1, 100, 200)), T.Render()])
    fused = plain.map(T.ChannelsFirst(["image", "flow"])).map(T.Normalize("imagenet", channel_axis=-3))
    (pixels,), (batch,) = (take(vg.batches(ds, 7), 1) for ds in (plain, fused))
    np.testing.assert_array_equal(batch["image"], np.moveaxis(T.normalize(pixels["image"]), -1, 1), strict=True)
    np.testing.assert_array_equal(batch["flow"], np.moveaxis(pixels["flow"], -1, 1), strict=True)


def test_every_raster_of_a_set_of_clips_is_drawn_straight_into_the_batch(monkeypatch):
    def as_set(view):
        return {"context": [view, None], "target": [view.replace(label=9)]}

    targets, write = [], collate.Destination.write
    monkeypatch.setattr(collate.Destination, "write", lambda *given: targets.append(given[1]) or write(*given))
    steps = [as_set, T.EachView([T.Resize((20, 30)), T.Render(), T.Normalize()]), T.StackViews()]
    (batch,) = take(vg.batches(vg.stream(PICTURES["clips"], steps), 4, threads=0), 1)
    plans = {path for path, column in targets[0].items() if isinstance(column, undrawn.Undrawn)}
    assert plans == {(part, name) for part in ("context", "target") for name in ("image", "mask", "depth", "flow")}
    assert batch["context"]["flow"].shape == (4, 2, 2, 20, 30, 2)
    assert_batches_hold_the_samples(PICTURES["clips"], steps)


@pytest.mark.parametrize("shared", [True, False])
def test_a_sets_views_draw_in_turn_from_one_generator(shared):
    steps, views = [CROP, T.ColorJitter(0.5), T.Render(), Noise()], PICTURES["photos"][:3]
    result = T.EachView(steps, shared=shared).random_map({"a": views[:2], "b": views[2]}, np.random.default_rng(5))
    rng = np.random.default_rng(5)
    for view, actual in zip(views, [*result["a"], result["b"]], strict=True):
        rng = np.random.default_rng(5) if shared else rng
        for step in steps:
            view = step.map(view) if type(step) is T.Render else step.random_map(view, rng)
        assert_same([actual], [view])


class Watching(T.BatchMap):
    def __init__(self):
        self._seen = []

    def map_batch(self, batch):
        self._seen.append((batch["image"].shape, threading.current_thread()))
        return batch


def test_a_users_batch_step_gets_the_rows_together_on_either_side_of_a_function():
    calls, before, after = [], Watching(), Watching()
    steps = [CROP, T.Render(), before, lambda sample: calls.append(int(sample["index"])) or sample, after]
    take(vg.batches(vg.stream(PICTURES["photos"], steps, train=False), 7, threads=0))
    assert [shape for step in (before, after) for shape, _ in step._seen] == [(7, 24, 37, 3)] * 2
    assert calls == list(range(7))


def test_a_derived_field_is_computed_from_the_drawn_pixels_in_sets_and_alone(scenes):
    def darkest(image, out):
        out[...] = image.min(axis=(-3, -2))

    class Darkest(T.BatchMap):
        def map_batch(self, batch):
            return batch.replace(darkest=batch.derived("image", (3,), np.uint8, darkest))

    source, steps = vg.open(scenes), [T.Resize((12, 16)), T.Render(["image"]), Darkest()]
    for tail in ([], [lambda sample: sample]):
        ds = vg.stream(source, [T.PairViews(source), T.EachView(steps), T.MergePair(), *tail])
        for sample in (take(vg.batches(ds, 4), 1)[0], ds[0]):
            for prefix in ("", "nv_"):
                expected = sample[f"{prefix}image"].min(axis=(-3, -2))
                np.testing.assert_array_equal(sample[f"{prefix}darkest"], expected, strict=True)


@pytest.mark.parametrize("name", ["before", "visible"])
def test_a_field_may_be_derived_from_a_derived_one(name):
    class Foreground(T.BatchMap):
        def map_batch(self, batch):
            derived = batch.derived("segmentations", (3, 12, 16), bool, lambda ids, out: np.greater(ids, 0, out=out))
            return batch.replace({name: derived})

    masks = np.random.default_rng(0).integers(0, 3, (4, 3, 12, 16), np.uint8)
    ds = vg.stream(
        [vg.View(mask=vg.Clip(own, vg.Mask)) for own in masks],
        [T.RenderSavi("segmentations"), Foreground()],
        train=False,
    )
    np.testing.assert_array_equal(take(vg.batches(ds, 4, threads=0))[0][name], masks > 0)


def test_threads_share_a_batchs_rows():
    meeting = threading.Barrier(3, timeout=60)

    class Meeting(Watching):
        def map_batch(self, batch):
            meeting.wait()
            return super().map_batch(batch)

    ds = vg.stream(PICTURES["photos"][:6], [CROP, T.Render(), step := Meeting()], train=False)
    assert take(vg.batches(ds, 6, threads=3))[0]["index"].tolist() == list(range(6))
    assert [shape[0] for shape, _ in step._seen] == [2, 2, 2]
    assert len({thread for _, thread in step._seen}) == 3


@pytest.mark.parametrize("options", [{}, {"threads": 0}, {"threads": 3}])
def test_a_users_step_runs_once_a_sample(options, scenes):
    source, calls = vg.open(scenes, first=4), []

    def count(sample):
        calls.append(int(sample["index"]))
        return sample

    for steps in ([T.Select("index"), count, T.Render()], [T.PairViews(source), count, T.Select("index")]):
        calls.clear()
        take(vg.batches(vg.stream(source, steps, train=False), 4, **options))
        assert sorted(calls) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda batch: None, TypeError, "must return a vg.Batch"),
        (lambda batch: {"x": np.ones(1)}, ValueError, "leading axis of 3 rows"),
        (lambda batch: vg.Batch([{"x": 1}]), ValueError, "returned 1 rows for 3"),
        (lambda batch: batch.replace(x=batch["lable"]), KeyError, "no field 'lable'"),
    ],
)
def test_mistakes_in_a_batch_step(function, error, message):
    class Mistaken(T.BatchMap):
        map_batch = staticmethod(function)

    with pytest.raises(error, match=message):
        take(vg.batches(vg.stream(ARRAYS[0], [T.Render(), Mistaken()]), B, threads=0), 1)


def test_a_batch_step_may_replace_typed_fields():
    class Halved(T.BatchMap):
        def map_batch(self, batch):
            return batch.replace(image=[vg.Image(image.whole()[::2, ::2]) for image in batch["image"]])

    ds = assert_batches_hold_the_samples(PICTURES["photos"], [Halved(), T.CenterCrop(30), T.Render()])
    np.testing.assert_array_equal(ds[0]["image"], PICTURES["photos"][0]["image"].whole()[::2, ::2][2:32, 32:62])


def test_a_subclass_is_not_taken_for_its_parent():
    @dataclasses.dataclass(frozen=True)
    class Centred(T.Normalize):
        def map(self, sample):
            return {"image": (image := super().map(sample)["image"]) - image.mean()}

    class Unmoved(T.RandomFlip):
        def random_map(self, view, rng):
            return view

    assert (takes_batches(T.Normalize()), takes_batches(Centred()), takes_batches(Unmoved())) == (True, False, False)
    for source, before in ((ARRAYS[-1], []), (PICTURES["photos"], [CROP, Unmoved(1)])):
        assert_batches_hold_the_samples(source, [*before, T.Render(), Centred()])
        assert_batches_hold_the_samples(source, [*before, T.Render()], [Centred()])


def test_a_step_of_the_users_gets_arrays():
    def check(sample):
        assert {type(sample[name]) for name in ("image", "mask", "depth", "flow")} == {np.ndarray}
        sample["image"][0] = 0
        return sample

    ds = assert_batches_hold_the_samples(PICTURES["annotated"], [CROP, T.Render(), T.Normalize()], [check]).repeat()
    mixed = vg.mix([vg.stream(PICTURES["annotated"], [CROP, T.Render(), T.Normalize()]), ds], [1, 1]).map(check)
    assert_same(take(vg.batches(mixed, 8), 1), [stacked([mixed[row] | {"valid": True} for row in range(8)])])


def test_a_step_may_fill_the_same_array_for_each_row():
    scratch = np.empty((120, 130, 3), np.uint8)
    steps = [T.Resize((120, 130)), T.Render(["image"])]
    (plain,) = take(vg.batches(ds := vg.stream(PICTURES["photos"], steps), B), 1)
    for step in (
        lambda sample: {"image": np.invert(sample["image"], out=scratch)},
        T.Apply(lambda x: np.invert(x, out=scratch), "image"),
    ):
        (batch,) = take(vg.batches(ds.map(step).map(T.Normalize()), B, threads=0), 1)
        np.testing.assert_array_equal(batch["image"], T.normalize(~plain["image"]))


@pytest.mark.parametrize("threads", [0, 3])
def test_a_picture_that_is_dropped_after_render_is_still_judged(threads):
    data = encode(texture(60, 90), "JPEG")
    views = [vg.View(image=vg.Image(file), label=0) for file in (data, data[:-200], data)]
    for last in ([], [T.Normalize()]):
        ds = vg.stream(views, [CROP, T.Render(), *last, T.Select("label")], train=False)
        assert take(vg.batches(ds, B, on_error="replace", threads=threads))[0]["valid"].tolist() == [True, False, True]


@pytest.mark.parametrize(
    "options", [{"threads": 3}, pytest.param({"workers": 1, "threads": 3}, marks=pytest.mark.slow)]
)
def test_a_damaged_file_that_claims_another_size_spoils_no_other_share(options):
    good, other = (encode(texture(*size), "JPEG") for size in ((600, 900), (590, 880)))
    ds = vg.stream(
        [vg.View(image=vg.Image(file)) for file in (good, other[:-999], good) * 3], [T.Render()], train=False
    )
    for batch in take(vg.batches(ds, B, on_error="replace", **options)):
        assert batch["valid"].tolist() == [True, False, True]
        np.testing.assert_array_equal(batch["image"], [ds[0]["image"]] * 3)


def test_streams_nest_and_pickle():
    inner = vg.stream(PICTURES["photos"], [CROP, T.Render(), Noise()], train=False)
    for ds in (pickle.loads(pickle.dumps(inner)).repeat(), vg.stream(inner, [T.Normalize()])):
        assert_same(take(vg.batches(ds, B), 1), [stacked([ds[row] | {"valid": True} for row in range(B)])])


def test_only_so_many_files_are_held_at_once(monkeypatch):
    data, events, write = encode(texture(60, 90), "JPEG"), [], collate.Destination.write
    views = (vg.View(image=vg.Image(lambda: events.append("read") or data)) for _ in range(12))
    ds = vg.recipes.classification(list(views), 8, train=False)
    monkeypatch.setattr(stream, "_MOST_HELD_BYTES", 4 * len(data))
    monkeypatch.setattr(
        collate.Destination, "write", lambda *given: events.extend(["draw"] * len(given[3])) or write(*given)
    )
    take(vg.batches(ds, 12, threads=0))
    assert events == (["read"] * 4 + ["draw"] * 4) * 3


def test_a_batchs_memory_is_used_again_only_when_nothing_refers_to_it():
    ds = vg.stream(ARRAYS[2], [T.Render(), T.Normalize()])
    iterator, expected = iter(vg.batches(ds, B, threads=0)), take(vg.batches(ds, B), 6)
    kept, addresses = next(iterator)["image"][1, 2:], []
    for batch in expected[1:]:
        np.testing.assert_array_equal(image := next(iterator)["image"], batch["image"])
        addresses.append(image.ctypes.data)
    np.testing.assert_array_equal(kept, expected[0]["image"][1, 2:])
    assert len(set(addresses)) == 2
