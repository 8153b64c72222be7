"""What `keep=` stores shows what the function saw, and stays with its results."""

import numpy as np
import pytest

import viewgrain as vg
from support import encode, texture, write_files
from viewgrain import transforms as T

HEIGHT, WIDTH = 60, 90
KEPT = ["image", "mask", "depth", "boxes", "camera"]


def scene(number, posed=True):
    """Red and green say where each pixel was, and so do the mask and the depth. The box is around the blue."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    left, top = 36 + number, 22
    blue = (x >= left) & (x < left + 12) & (y >= top) & (y < top + 14)
    fields = {"mask": vg.Mask(np.uint8(2 * x)), "depth": vg.Depth(np.float32(1 + 2 * y))}
    fields["boxes"] = vg.Boxes([[left, top, left + 12, top + 14]] * (1 + number % 3))
    if posed:
        fields["camera"] = vg.Camera([[1, 0, 0], [0, 1, 0], [0, 0, 1]], size=(HEIGHT, WIDTH))
    return vg.View(image=vg.Image(np.uint8(np.dstack([2 * x, 2 * y, 255 * blue]))), **fields)


SCENES = [scene(number) for number in range(6)]
ONLY_IMAGE = T.Select(["image", "index"])
RANDOM = [T.RandomResizedCrop((32, 40), scale=(0.6, 1)), T.RandomFlip(allow_posed=True)]


def precompute(ds, folder, keep, function=lambda batch: {"features": np.ones((4, 2, 2, 5), np.float32)}, **options):
    return vg.precompute(ds, function, folder, 4, keep=keep, progress=False, workers=0, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: vg.recipes.classification(SCENES, 32, train=False, reference="torchvision"),
        lambda: vg.recipes.classification(SCENES, 32, "imagenet", dtype="bfloat16", train=False, keep="mask"),
        lambda: vg.recipes.diffusion(SCENES, 32, train=False, channels_first=True),
        lambda: vg.stream(SCENES, [ONLY_IMAGE, *RANDOM, T.Render()], seed=3)[7:40][1::3].map(dict),
        lambda: vg.stream(SCENES, [*RANDOM, T.Render("image")], train=False),
    ],
)
def test_kept_geometry_fits_the_kept_crop(tmp_path, make):
    for _ in ("writing", "opening"):
        stored = precompute(make(), tmp_path, KEPT)
    for sample in vg.recipes.latents(stored, keep=KEPT, train=False):
        image = sample["image"].astype(float)
        assert image.shape[0] == 32
        np.testing.assert_allclose(sample["mask"], image[..., 0], atol=3)
        np.testing.assert_allclose(sample["depth"] - 1, image[..., 1], atol=3)
        rows, columns = np.nonzero(image[..., 2] > 127)
        outline = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(sample["boxes"][0], outline, atol=1)
        x, y, _ = np.linalg.solve(sample["K"], [20.5, 10.5, 1])  # This camera's rays are the original's pixels.
        np.testing.assert_allclose([2 * x - 1, 2 * y - 1], image[10, 20, :2], atol=2)


def test_a_mirrored_half_keeps_mirrored_masks_and_a_damaged_mask_is_a_bad_record(tmp_path):
    pictures = [texture(16, 24, n) for n in range(5)]
    files = {f"images/{n}.png": encode(each) for n, each in enumerate(pictures)}
    files |= {f"masks/{n}.png": encode(each[..., 0])[: 60 if n == 3 else None] for n, each in enumerate(pictures)}
    ds = vg.recipes.diffusion(vg.open(write_files(tmp_path / "in", files), xflip=True), 16, train=False)
    precompute(ds, tmp_path / "out", ["image", "mask"], on_error="skip")
    samples = list(vg.recipes.latents(vg.open(tmp_path / "out", xflip=True), keep=["image", "mask"], train=False))
    crops = np.delete(pictures, 3, axis=0)[:, :, 4:20, 0]
    np.testing.assert_array_equal([sample["mask"] for sample in samples], [*crops, *crops[:, :, ::-1]])
    np.testing.assert_array_equal([sample["image"][..., 0] for sample in samples], [*crops, *crops[:, :, ::-1]])


@pytest.mark.parametrize(
    ("make", "keep"),
    [
        (lambda: vg.recipes.diffusion(SCENES, 32, train=False).map(T.Apply(np.fliplr, "image")), "mask"),
        (lambda: vg.recipes.classification(SCENES, 32, train=False, steps=[T.Apply(np.flipud, "image")]), "boxes"),
        (lambda: vg.recipes.multiview(SCENES, 16, 16, train=False), "image"),
        (lambda: vg.recipes.multi_crop(SCENES, 16, local_crops=0, train=False), "mask"),
        (lambda: vg.recipes.multi_crop(SCENES, 16, local_crops=0, train=False), "image"),
        (lambda: vg.recipes.rays(SCENES, near=1, far=2, size=8, train=False), "depth"),
    ],
)
def test_what_cannot_follow_is_refused(tmp_path, make, keep):
    with pytest.raises(ValueError, match=f"'{keep}'.*(keep=|Select)"):
        precompute(make(), tmp_path / "out", keep)
    assert not (tmp_path / "out").exists()


def test_a_plain_array_is_kept_unless_a_crop_would_leave_it_behind(tmp_path):
    records = [each.replace(heat=np.ones((HEIGHT, WIDTH)), tokens=np.ones((7, 9))) for each in SCENES]
    ds = vg.recipes.diffusion(records, 32, train=False)
    assert precompute(ds, tmp_path / "out", "tokens")[0]["tokens"].shape == (7, 9)
    with pytest.raises(ValueError, match="'heat'"):
        precompute(ds, tmp_path / "other", "heat")
    whole = vg.stream(records, [T.Render("image")], train=False)
    assert precompute(whole, tmp_path / "whole", "heat")[0]["heat"].shape == (HEIGHT, WIDTH)


def test_no_later_crop_or_flip_parts_an_image_from_its_results(tmp_path):
    stored = precompute(vg.recipes.diffusion(SCENES, 32, train=False), tmp_path / "out", "image")
    for source in (stored, stored[1:], vg.convert(stored, tmp_path / "again", workers=0)):
        for step in (T.Flip(), T.RandomFlip(0), T.CenterCrop(16), T.AdmCrop(16)):
            with pytest.raises((ValueError, TypeError), match=r"Render|View"):
                vg.recipes.latents(source, keep="image", steps=[step])[0]
        for step in (T.Flip(), T.RandomResizedCrop(16), T.CenterCrop(16), T.Pad(2)):
            with pytest.raises(ValueError, match="'features'"):
                vg.stream(source, [step, T.Render()])[0]
        with pytest.raises(ValueError, match="'features'"):
            vg.recipes.classification(source, 16, keep="features")[0]
        assert vg.recipes.classification(source, 16)[0]["image"].shape == (16, 16, 3)
        (batch,) = vg.batches(vg.stream(source, [T.Resize(16), T.Render()], train=False), 6, workers=0)
        assert (type(batch["features"]), batch["image"].shape) == (np.ndarray, (6, 16, 16, 3))


def test_intrinsics_that_were_kept_from_the_batch_follow_a_later_resize(tmp_path):
    ds = vg.stream(SCENES, [T.Select(["image", "camera"]), T.CenterCrop((40, 60)), T.Render()], train=False)
    sample = vg.stream(precompute(ds, tmp_path, ["image", "K"]), [T.Resize((20, 20)), T.Render()])[0]
    x, y, _ = np.linalg.solve(sample["K"], [12.5, 5.5, 1])
    np.testing.assert_allclose([2 * x - 1, 2 * y - 1], sample["image"][5, 12, :2], atol=2)
