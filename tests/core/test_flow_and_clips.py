import colorsys
import math
import pickle
import weakref

import cv2
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import FORMATS, assert_same, encode, render, samples, take, texture
from viewgrain import transforms as T
from viewgrain.drawing import show

HEIGHT, WIDTH, LENGTH = 30, 44, 5
GEOMETRY = {
    "nothing": [],
    "a crop": [T.Crop((20, 31), top=3, left=5)],
    "a stretch": [T.Resize((75, 33))],
    "a mirror": [T.Flip(allow_posed=True)],
    "upside down": [T.Flip(direction="vertical", allow_posed=True)],
    "all at once": [T.RandomResizedCrop((24, 40)), T.Flip(allow_posed=True), T.Resize((60, 50))],
}


def centres(height, width):
    return np.dstack(np.mgrid[:height, :width][::-1]) + 0.5


def moving():
    """Each pixel knows its number, and the points say where it is and where it goes."""
    flow = texture(HEIGHT, WIDTH, channels=2) / np.float32(16) - 8
    numbers, starts = np.arange(HEIGHT * WIDTH).reshape(HEIGHT, WIDTH), centres(HEIGHT, WIDTH)
    return vg.View(
        flow=vg.Flow(flow), numbers=vg.Mask(numbers), starts=vg.Points(starts), ends=vg.Points(starts + flow)
    )


def vectors_between_points(sample):
    return (sample["ends"] - sample["starts"]).reshape(-1, 2)[sample["numbers"]]


@pytest.mark.parametrize("steps", GEOMETRY.values(), ids=GEOMETRY)
def test_flow_joins_the_points_that_it_joined_before(steps):
    sample = render(moving(), *steps)
    assert sample["flow"].dtype == np.float32
    np.testing.assert_allclose(sample["flow"], vectors_between_points(sample), atol=1e-4)


def test_flow_through_a_lens():
    camera = vg.Camera([[40, 0, 21], [0, 42, 16], [0, 0, 1]], distortion=[0.15])
    sample, before = render(moving().replace(camera=camera), T.Undistort()), render(moving())
    seen = sample["flow"].any(axis=-1)
    np.testing.assert_allclose(sample["flow"][seen], vectors_between_points(sample)[seen], atol=1e-4)
    assert seen.mean() > 0.8
    assert abs(sample["flow"] - before["flow"].reshape(-1, 2)[sample["numbers"]])[seen].max() > 0.2


def test_coarse_flow_is_in_its_own_pixels_and_padding_is_still():
    view = vg.View(image=vg.Image(texture(HEIGHT, WIDTH)), flow=vg.Flow(np.tile([1, -3], (HEIGHT // 2, WIDTH // 2, 1))))
    flow = render(view, T.Pad((0, 2, 0, 0), mask_fill=255))["flow"]
    assert (flow[:HEIGHT] == (2, -6)).all()
    assert not flow[HEIGHT:].any()
    both = T.Render(resized={"small": ("flow", (15, 11))}).map(view)
    assert (both["flow"][0, 0].tolist(), both["small"][0, 0].tolist()) == ([2, -6], [0.5, -3])


def test_a_flo_file_as_opencv_writes_it(tmp_path):
    flow = moving()["flow"].data.copy()
    flow[3, 4] = 1e10
    cv2.writeOpticalFlow(str(tmp_path / "a.flo"), flow)
    data, flow[3, 4] = (tmp_path / "a.flo").read_bytes(), np.nan
    np.testing.assert_array_equal(render(vg.View(flow=vg.Flow(data)))["flow"], flow)
    for cut in (data[:-1], data[:6]):
        with pytest.raises(vg.DataError, match=r"a\.flo \(flow\).*truncated"):
            render(vg.View(flow=vg.Flow(cut, origin="a.flo")))


@pytest.mark.parametrize(
    "data", [encode(texture(8, 9)), np.zeros((2, 8, 9)), np.zeros((8, 9, 2), np.uint16), np.zeros((8, 9))]
)
def test_what_is_not_flow_in_pixels_is_refused(data):
    with pytest.raises(vg.DataError, match=r"shape \(H, W, 2\).*decodes it"):
        render(vg.View(flow=vg.Flow(data)))


def test_savis_colours():
    flow = moving()["flow"].data / 6
    # SAVi is given (row, column) that point forward in time, which is the opposite of our backward flow.
    hues = (np.arctan2(-flow[..., 0], -flow[..., 1]) / np.pi + 1) / 2
    saturations = np.minimum(1, 50 * np.linalg.norm(flow, axis=-1) / math.hypot(HEIGHT, WIDTH))
    expected = np.dstack(np.vectorize(colorsys.hsv_to_rgb, [float] * 3)(hues, saturations, 1)) * 255.5 // 1
    assert 0.05 < (saturations == 1).mean() < 0.5
    assert abs(T.flow_to_rgb(flow) - expected).max() <= 1
    assert (T.flow_to_rgb(flow) == expected).mean() > 0.98
    assert (T.flow_to_rgb(np.zeros((2, 3, 4, 2))) == 255).all()


def still(time):
    pixels = texture(HEIGHT, WIDTH, time)
    return {
        "image": vg.Image(encode(pixels, "JPEG" if time % 2 else "PNG")),
        "mask": vg.Mask(pixels[..., 0] // 64),
        "depth": vg.Depth(pixels[..., 1].astype(np.uint16), scale=0.01),
        "flow": vg.Flow(pixels[..., 1:] / np.float32(16) - 8),
        "boxes": vg.Boxes([[time, 2, 20 + time, 25]]),
        "points": vg.Points([[3.5, time]]),
        "camera": vg.Camera([[1, 0, 0.5], [0, 1.5 + time, 0.5], [0, 0, 1]], size=(1, 1)),
        "action": np.float32([time, -time]),
    }


def video():
    frames = list(map(still, range(LENGTH)))
    return vg.View({name: vg.Clip([frame[name] for frame in frames], np.asarray) for name in frames[0]})


def stacked(samples):
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


@pytest.mark.parametrize(
    "steps", [*GEOMETRY.values(), [T.Pad(3, fill=9), T.NearestImage(), T.Resize(17)]], ids=[*GEOMETRY, "nearest"]
)
def test_every_frame_of_a_clip_gets_what_one_still_would(steps):
    expected = stacked([render(vg.View(still(time)), *steps) for time in range(LENGTH)])
    assert_same([render(video(), *steps), render(pickle.loads(pickle.dumps(video())), *steps)], [expected] * 2)


class Reader:
    """As a video library's."""

    def __init__(self):
        self.decoded = []

    def __len__(self):
        return 40

    def __getitem__(self, time):
        self.decoded.append(time)
        return texture(HEIGHT, WIDTH, time)


def test_only_the_sampled_frames_are_decoded_and_each_once():
    pictures, masks = Reader(), Reader()
    view = vg.View(image=vg.Clip(pictures), mask=vg.Clip(masks, vg.Mask), times=np.arange(40))
    steps = [T.SampleClip(3, step=4, fields="times"), T.RandomCrop((20, 30)), T.RandomFlip()]
    sample = render(view, *steps, seed=1)
    assert pictures.decoded == masks.decoded == sample["frame"].tolist() == sample["times"].tolist()
    assert (sample["frame"][0] > 0, np.diff(sample["frame"]).tolist()) == (True, [4, 4])
    np.testing.assert_array_equal(sample["image"], sample["mask"])


@pytest.mark.parametrize("steps", [[T.SampleClip(3), T.Resize(9)], [T.Resize(9)]])
def test_a_clip_keeps_nothing_that_it_has_read(steps):
    read = []

    class Watched(Reader):
        def __getitem__(self, time):
            read.append(weakref.ref(frame := super().__getitem__(time)))
            return frame

    view = vg.View(image=vg.Clip(Watched())[5:])
    render(view, *steps)
    assert read
    assert not any(frame() is not None for frame in read)


def test_frames_may_be_paths(tmp_path):
    pictures = np.stack([texture(HEIGHT, WIDTH, time) for time in range(2)])
    paths = [tmp_path / f"{time}.png" for time in range(2)]
    view = vg.View(image=vg.Clip(paths), mask=vg.Clip(list(map(str, paths)), vg.Mask))
    for path, picture in zip(paths, pictures, strict=True):
        path.write_bytes(encode(picture))
    assert_same([render(view)], [{"image": pictures, "mask": pictures}])
    paths[1].write_bytes(encode(pictures[1])[:200])
    for name in view:
        with pytest.raises(vg.DataError, match=rf"1\.png \({name}\)"):
            T.Render(name).map(view)


def test_a_clip_through_one_lens():
    lens = vg.Camera([[40, 0, 21], [0, 42, 16], [0, 0, 1]], distortion=[0.15])
    expected = [render(vg.View(still(time), camera=lens), T.Undistort()) for time in range(LENGTH)]
    assert_same([render(video().replace(camera=vg.Clip([lens] * LENGTH)), T.Undistort())], [stacked(expected)])
    with pytest.raises(ValueError, match="one K and one distortion"):
        T.Undistort().map(video().replace(camera=vg.Clip([lens.replace(distortion=None), lens])))


def test_boxes_that_vary_in_number_are_drawn_and_named_when_rendered(tmp_path):
    boxes = vg.Clip([[[2, 2, 20, 20]] * (1 + time) for time in range(LENGTH)], vg.Boxes)
    source = vg.convert([vg.View(image=video()["image"], boxes=boxes)], tmp_path / "walks", workers=0)
    assert show.sheet(source).height > show.sheet(vg.grain_sources.as_source([{"image": video()["image"]}])).height
    with pytest.raises(vg.DataError, match=r"walks.*\(clip\): one frame gives"):
        render(source[0])


def test_a_damaged_frame_is_named_when_it_is_sampled_or_checked():
    files = [encode(texture(HEIGHT, WIDTH, time)) for time in range(4)]
    view = vg.View(image=vg.Clip([*files[:3], files[3][:200]], origin="walk"))
    assert render(view, T.SampleClip(3, start=0))["image"].shape == (3, HEIGHT, WIDTH, 3)
    for action in (lambda: render(view, T.SampleClip(3, start=1)), view.verify):
        with pytest.raises(vg.DataError, match=r"walk, frame 3 \(image\)"):
            action()


@pytest.mark.parametrize(("step", "starts"), [(1, {0, 6, 12, 18}), (2, {0, 12})])
def test_aligned_clips_lie_end_to_end(step, starts):
    view, sampling = vg.View(time=vg.Clip(range(24), np.asarray)), T.SampleClip(6, step=step, aligned=True)
    assert {int(render(view, sampling, seed=seed)["time"][0]) for seed in range(40)} == starts


def test_frames_are_upright_alone_and_as_stored_beside_masks():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    clip = vg.Clip([encode(texture(HEIGHT, WIDTH), "JPEG", exif=exif)] * 2)
    assert render(vg.View(image=clip))["image"].shape == (2, WIDTH, HEIGHT, 3)
    masks = vg.Clip(np.zeros((2, HEIGHT, WIDTH), np.uint8), vg.Mask)
    assert render(vg.View(image=clip, mask=masks))["image"].shape == (2, HEIGHT, WIDTH, 3)


def test_mistakes_with_clips():
    picture = texture(HEIGHT, WIDTH)
    for frames, error in ([], ValueError), (picture, ValueError), (encode(picture), TypeError), (iter([]), TypeError):
        with pytest.raises(error, match="frame"):
            vg.Clip(frames)
    for mask in (vg.Clip([picture[..., 0]]), vg.Clip([picture[..., 0]], np.asarray)):
        with pytest.raises(ValueError, match=r"vg\.Clip\(frames, vg\.Mask\)"):
            vg.recipes.objects([vg.View(image=vg.Clip([picture]), mask=mask)], 8)
    with pytest.raises(ValueError, match="needs MOVi"):
        vg.recipes.objects([video()], preset="savi")
    for fields, steps, error, message in [
        ({"a": vg.Clip([picture] * 2), "b": vg.Clip([picture] * 3)}, [T.SampleClip(2)], ValueError, "'a': 2, 'b': 3"),
        ({"a": vg.Clip([picture, picture[:10]])}, [], vg.DataError, "frame 1.*44x10"),
        ({"a": vg.Clip([vg.Image(picture), vg.Mask(picture)])}, [], vg.DataError, "several kinds: image, mask"),
        ({"a": vg.Clip([np.ones((1, 4)), np.ones((2, 4))], vg.Boxes)}, [], vg.DataError, r"\(1, 4\).*\(2, 4\)"),
        (video(), [T.RandomFlip(0)], ValueError, "allow_posed"),
        ({"image": vg.Clip([picture], vg.Mask)}, [T.ColorJitter(0.1)], TypeError, "Put Render"),
    ]:
        with pytest.raises(error, match=message):
            render(vg.View(fields), *steps)


@pytest.mark.parametrize(
    ("format", "options"), [*((format, {}) for format in [*FORMATS, "tfds"]), ("lmdb", {"codec": "zstd"})]
)
def test_clips_and_flow_convert_without_loss(tmp_path, format, options):
    views = [video(), T.Flip(allow_posed=True).map(video()), T.Resize((40, 20)).map(video())]
    views = [view.replace(one=view["flow"][2]) for view in views[: 2 if format == "tfds" else 3]]
    vg.convert(views, tmp_path, format, workers=0, **options)
    for cache in (None, "decoded"):
        assert_same(samples(vg.open(tmp_path, cache=cache)), samples(views))


def test_shrinking_in_conversion_shortens_flow(tmp_path):
    lossless = video().mapped(vg.Clip, lambda clip: clip[::2])  # The other frames are JPEGs.
    small = samples(vg.convert([lossless], tmp_path, max_side=WIDTH // 2))
    assert_same(small, [render(lossless, T.Resize((15, 22)))])


def test_the_objects_recipe_and_show_take_a_users_own_clips():
    views = [T.Select(["image", "mask", "flow"]).map(video())] * 2
    (batch,) = take(vg.batches(vg.recipes.objects(views, 16, frames=2, train=False, channels_first=True), 2))
    expected = render(views[0], T.SampleClip(2, start=0), T.Resize(16))
    np.testing.assert_array_equal(batch["mask"][1], expected["mask"])
    for key in ("image", "flow"):
        np.testing.assert_array_equal(batch[key][1], expected[key].transpose(0, 3, 1, 2))

    def red_pixels(vector):
        flow = vg.Clip(np.tile(np.float32(vector), (LENGTH, HEIGHT, WIDTH, 1)), vg.Flow)
        sheet = show.sheet(vg.grain_sources.as_source([vg.View(image=views[0]["image"], flow=flow)]))
        return (np.asarray(sheet) == (255, 0, 0)).all(axis=-1).sum()

    assert red_pixels((0, 2)) > 80_000 > 1000 > red_pixels((0, -2))
