"""Masks that arrive as class numbers: Cityscapes, ADE20K, palettes, and colours with their table."""

import io
import json
import pickle

import cv2
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from examples import STORES, write_zip
from support import encode, real, render, write_files
from viewgrain import transforms as T

SIZE = 24, 40
PHOTO = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
JPEG, PNG = encode(PHOTO, "JPEG"), encode(PHOTO)


def blocks(values, dtype=np.uint8, shift=0):
    """Returns a mask of 60 squares of 4 pixels, which take these values in turn."""
    return np.resize(np.roll(np.array(values, dtype), shift), (6, 10)).repeat(4, 0).repeat(4, 1)


def with_palette(indices, colours):
    (picture := PIL.Image.fromarray(indices)).putpalette(np.ravel(colours).tolist())
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def mask_of(source, index=0):
    return render(source[index])["mask"]


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def assert_pads_with(source, fill):
    assert set(render(T.Pad(2).map(source[0]))["mask"][:2].ravel()) == {fill}


# The `trainId` of each `id` in cityscapesScripts' labels.py.
TRAIN_IDS = [255] * 7 + [0, 1, 255, 255, 2, 3, 4, 255, 255, 255, 5, 255, *range(6, 16), 255, 255, 16, 17, 18]
FRAMES = [
    "test/berlin/berlin_000000_000019",
    "train/aachen/aachen_000001_000019",
    "val/bad-honnef/bad-honnef_000002_000294",
]
OBJECTS = np.full(SIZE, 7, np.uint16)
OBJECTS[2:6, 30:], OBJECTS[3:9, :5], OBJECTS[12:20, 8:19], OBJECTS[20:, :3], OBJECTS[0, :2] = (
    26001,
    24000,
    26,
    29000,
    33000,
)


def cityscapes(kind="gtFine", ending="labelIds", values=range(34), frames=FRAMES):
    files = {f"leftImg8bit/{frame}_leftImg8bit.png": PNG for frame in frames}
    for shift, frame in enumerate(frames):
        own = {f"{ending}.png": encode(blocks(values, shift=shift)), "instanceIds.png": encode(OBJECTS)}
        own |= {"color.png": encode(PHOTO // 128 * 99), "polygons.json": b"{}"}
        files |= {f"{kind}/{frame}_{kind}_{name}": data for name, data in own.items()}
    return files


@pytest.mark.parametrize("store", ["folder", "wrapped zip", "tar"])
def test_cityscapes_gives_its_19_classes(tmp_path, store, caplog):
    source = vg.open(path := STORES[store](tmp_path / "data", cityscapes()))
    assert (source.layout, len(source.class_names), source.class_names[13]) == ("cityscapes", 19, "car")
    assert not caplog.messages
    assert source.catalog.about["class_masks"]
    assert "mask" not in source[0]
    assert source.catalog.column("has_mask").tolist() == [False, True, True]
    assert_equal(mask_of(vg.open(path, split="val")), blocks(TRAIN_IDS, shift=2))
    raw = vg.open(path, layout="pairs")
    assert list(map(raw.name, range(3))) == list(map(source.name, range(3)))
    assert raw.splits == source.splits
    assert_equal(mask_of(raw, 1), blocks(range(34), shift=1))
    assert_equal(mask_of(vg.open(path, masks="instanceIds")), OBJECTS)


def test_cityscapes_as_two_archives(tmp_path):
    files = cityscapes()
    for name, start in (("leftImg8bit_trainvaltest", "left"), ("gtFine_trainvaltest", "gt")):
        write_zip(tmp_path / f"{name}.zip", {"README": b"."} | {k: v for k, v in files.items() if k.startswith(start)})
    for path in (tmp_path, sorted(tmp_path.glob("*.zip"))):
        assert_equal(mask_of(vg.open(path, split="train")), blocks(TRAIN_IDS, shift=1))


def test_cityscapes_mapped_already_or_coarse(tmp_path):
    mapped = write_files(tmp_path / "mapped", cityscapes(ending="labelTrainIds", values=TRAIN_IDS))
    assert_equal(mask_of(vg.open(mapped), 1), blocks(TRAIN_IDS, shift=1))
    coarse = cityscapes("gtCoarse", values=[26], frames=[*FRAMES[1:], "train_extra/ulm/ulm_000000_000001"])
    both = write_files(tmp_path / "both", cityscapes() | coarse)
    assert_equal(mask_of(vg.open(both, split="val")), blocks(TRAIN_IDS, shift=2))
    for source in (vg.open(both, coarse=True), vg.open(write_files(tmp_path / "coarse", coarse))):
        assert_equal(mask_of(vg.open(source, split="train_extra")), blocks([13]))


def test_cityscapes_objects(tmp_path):
    path = write_files(tmp_path / "data", cityscapes())
    assert "instances" not in vg.open(path)[1]
    source = vg.open(path, instances=True)
    for each in (source, vg.convert(source, tmp_path / "out", workers=0)):
        sample = render(each[1])
        assert [each.class_names[label] for label in sample["labels"]] == ["car", "person", "car", "bicycle"]
        assert sample["boxes"].tolist() == [[8, 12, 19, 20], [0, 3, 5, 9], [30, 2, 40, 6], [0, 0, 2, 1]]
        assert sample["is_crowd"].tolist() == [True, False, False, False]
        assert_equal(sample["masks"][1], OBJECTS == 24000)


def test_cityscapes_with_faults(tmp_path, caplog):
    files = cityscapes(values=[7, 40], frames=[*FRAMES, "val/ulm/ulm_000000_000001"])
    del files["gtFine/val/ulm/ulm_000000_000001_gtFine_labelIds.png"]
    source = vg.open(write_files(tmp_path / "data", files))
    assert len(source) == 3
    assert "ulm_000000_000001" in caplog.text
    with pytest.raises(vg.DataError, match=r"labelIds.*holds 40"):
        source[1].verify()


def test_ade20k_without_its_list_of_names(tmp_path):
    files = {"images/training/ADE_train_00000001.jpg": JPEG}
    files["annotations/training/ADE_train_00000001.png"] = encode(blocks([0, 1, 150]))
    source = vg.open(write_files(tmp_path / "data", files))
    assert (source.layout, len(source.class_names)) == ("ade20k", 150)
    assert_equal(mask_of(source), blocks([255, 0, 149]))
    rows = "".join(f'{i},0.1,7,1,0,"name{i};other"\n' for i in range(1, 151))
    write_files(tmp_path / "data", {"objectInfo150.csv": f"Idx,Ratio,Train,Val,Stuff,Name\n{rows}".encode()})
    assert vg.open(tmp_path / "data").class_names[149] == "name150, other"


def test_real_ade20k_benchmark(caplog):
    source = vg.open(path := real("ade20k/ADEChallengeData2016"))
    assert (source.layout, list(source.splits), len(source.class_names)) == ("ade20k", ["validation"], 150)
    assert source.class_names[:3] == ("wall", "building, edifice", "sky")
    assert not caplog.messages
    assert np.unique(mask_of(source)).tolist() == [0, 1, 2, 4, 6, 9, 17, 255]
    stored = np.asarray(PIL.Image.open(path / "annotations/validation/ADE_val_00000001.png"))
    assert_equal(mask_of(source), stored - np.uint8(1))


def test_real_ade20k_full_release(caplog, tmp_path):
    source = vg.open(path := real("ade20k/ADE20K_2021_17_01"))
    assert (source.layout, len(source), list(source.splits)) == ("ade20k", 1, ["training"])
    assert not caplog.messages
    objects = json.loads(next(path.rglob("*.json")).read_text())["annotation"]["object"]
    names, mask = {each["name_ndx"]: each["name"] for each in objects}, source[0]["mask"].samples()
    *classes, ignored = np.unique(mask).tolist()
    assert (mask.dtype, len(classes), ignored, source[0]["mask"].fill) == (np.uint16, 14, 65535, 65535)
    assert all(source.class_names[each] == names[each] for each in classes)
    assert 312 in classes
    assert source.class_names[312] == "building, edifice"
    with pytest.raises(vg.DataError, match="root='ADEChallengeData2016' or root='ADE20K_2021_17_01'"):
        vg.open(path.parent)
    assert len(vg.open(path.parent, root="ADEChallengeData2016")) == 2


def test_real_colour_masks(caplog):
    source = vg.open(path := real("colour_masks/corridor"))
    assert (source.layout, source.class_names) == ("class_masks", ("Animal", "Building", "Tree"))
    shown = np.asarray(PIL.Image.open(path / "val_labels/frame000000.png").convert("RGB"))
    colours = np.zeros((256, 3), np.uint8)
    colours[:3] = (0, 128, 0), (128, 0, 0), (128, 128, 0)
    assert_equal(colours[mask_of(source)], shown)
    assert not caplog.messages

    path = real("colour_masks/camvid")
    colours = np.unique(mask_of(vg.open(path)).reshape(-1, 3)[::7], axis=0).tolist()
    assert len(colours) == 13
    assert (mask_of(vg.open(path, class_table=colours)) == colours.index([128, 64, 128])).sum() == 238494
    assert_equal(mask_of(vg.open(path, class_table=np.array(colours) ^ 3)), mask_of(vg.open(path, class_table=colours)))
    road = vg.open(path, class_table={"road": (128, 64, 128)}, unknown_colours="ignore")
    assert (mask_of(road) == 0).sum() == 238494


NAMES = "sky", "Void", "traffic light", "road"
COLOURS = np.array([(70, 130, 180), (0, 0, 0), (250, 170, 30), (128, 64, 128)], np.uint8)
ROWS, CLASSES = blocks([0, 1, 2, 3, 3, 0, 2]), blocks([0, 255, 2, 3, 3, 0, 2])
CSV = "name,r,g,b\nsky,70,130,180\nVoid,0,0,0\ntraffic light,250,170,30\nroad,128,64,128\n"
TABLES = [
    ("class_dict.csv", CSV),
    ("class_dict.csv", "\ufeff" + CSV.replace(",", "; ").replace("\n", "\r\n")),
    ("class_dict.csv", CSV.partition("\n")[2]),
    (
        "class_dict.csv",
        "B,G,R,Class,x\n180,130,70,sky,1\n0,0,0,ignore,0\n30,170,250,traffic light,1\n128,64,128,road,1",
    ),
    ("class_dict.csv", "label,color\nsky,#4682B4\nunlabeled,#000000\ntraffic light,#faaa1e\nroad,#804080"),
    ("label_colors.txt", "70 130 180\tsky\n0 0 0\t\tVoid\n250 170 30\ttraffic light\n128 64 128\troad\n"),
    (
        "labelmap.txt",
        "# label:color_rgb:parts:actions\n"
        "sky:70,130,180::\nvoid:0,0,0::\ntraffic light:250,170,30::\nroad:128,64,128::\n",
    ),
]


def opened(folder, mask, table=CSV, name="class_dict.csv", **options):
    files = {f"images/{i}.jpg": JPEG for i in range(2)} | {f"masks/{i}.png": mask for i in range(2)}
    return vg.open(write_files(folder, files | ({name: table.encode()} if table else {})), **options)


@pytest.mark.parametrize(("name", "table"), TABLES)
def test_tables_of_colours(tmp_path, caplog, name, table):
    source = opened(tmp_path, encode(COLOURS[ROWS]), table, name)
    assert (source.layout, caplog.messages) == ("class_masks", [])
    assert (source.class_names[0], source.class_names[2:]) == ("sky", NAMES[2:])
    assert_equal(mask_of(source), CLASSES)


MASKS = {
    "palette in another order": with_palette(3 - ROWS, COLOURS[::-1]),
    "clear where void": encode(
        np.dstack([np.where(ROWS[..., None] == 1, 99, COLOURS[ROWS]), (ROWS != 1) * np.uint8(255)])
    ),
    "slightly off": encode((COLOURS[ROWS] + PHOTO.astype(int) % 17 - 8).clip(0, 255).astype(np.uint8)),
    "rows": encode(ROWS),
    "rows as RGB": encode(np.dstack([ROWS] * 3)),
}


@pytest.mark.parametrize("form", MASKS)
def test_forms_of_mask_with_one_table(tmp_path, form):
    source = opened(tmp_path, MASKS[form])
    assert_equal(mask_of(pickle.loads(pickle.dumps(source))), CLASSES)
    assert_pads_with(source, 255)


@pytest.mark.parametrize("store", ["folder", "wrapped zip"])
@pytest.mark.parametrize(
    ("picture", "mask", "others"),
    [
        ("{0}/{0}7.png", "{0}_labels/{0}7_L.png", dict(TABLES[-2:-1])),
        ("{0}/images/7.jpg", "{0}/masks/7.png", dict(TABLES[:1])),
        (
            "JPEGImages/{0}.jpg",
            "SegmentationClass/{0}.png",
            dict(TABLES[-1:]) | {"ImageSets/Segmentation/default.txt": "train\nval"},
        ),
    ],
)
def test_trees_keep_the_records_of_pairs(tmp_path, store, picture, mask, others):
    files = {name: text.encode() for name, text in others.items()}
    for split in ("train", "val"):
        files |= {picture.format(split): JPEG, mask.format(split): encode(COLOURS[ROWS])}
    source, raw = (vg.open(STORES[store](tmp_path / str(each), files), layout=each) for each in (None, "pairs"))
    assert (source.layout, len(source), source.splits) == ("class_masks", 2, raw.splits)
    assert [source.name(0), source.name(1)] == [raw.name(0), raw.name(1)]
    assert_equal(mask_of(source, 1), CLASSES)
    assert_equal(mask_of(raw, 1), COLOURS[ROWS])


def test_cvats_lists_give_splits_inside_a_wrapper(tmp_path, caplog):
    files = {"labelmap.txt": TABLES[-1][1].encode()}
    for split, stem in (("Train", "a"), ("Train", "b"), ("Validation", "c")):
        files[name] = files.get(name := f"ImageSets/Segmentation/{split}.txt", b"") + f"{stem}\n".encode()
        files[f"JPEGImages/{stem}.jpg"] = JPEG
        files |= {f"Segmentation{kind}/{stem}.png": encode(COLOURS[ROWS]) for kind in ("Class", "Object")}
    source = vg.open(STORES["wrapped zip"](tmp_path / "data", files))
    assert (source.splits, caplog.messages) == ({"train": [range(2)], "validation": [range(2, 3)]}, [])


def test_roboflows_index_masks(tmp_path, caplog):
    files = {"README.roboflow.txt": b"Exported."}
    for split in ("train", "valid"):
        files[f"{split}/_classes.csv"] = b"Pixel Value, Class\n0, background\n1, crack\n4, rust"
        for stem in (f"{split}/a_jpg.rf.{split[0] * 3}1f", f"{split}/b_jpg.rf.{split[0] * 3}2e"):
            files |= {f"{stem}.jpg": JPEG, f"{stem}_mask.png": encode(blocks([0, 4, 1, 255]))}
    source = vg.open(write_files(tmp_path / "data", files), split="valid")
    assert (len(source), source.class_names, caplog.messages) == (2, ("background", "crack", "rust"), [])
    assert_equal(mask_of(source), blocks([0, 2, 1, 255]))


def test_tables_given_as_an_option(tmp_path, caplog):
    mask = encode(COLOURS[ROWS])
    assert mask_of(opened(tmp_path / "data", mask, CSV, "my_classes.csv")).shape == (*SIZE, 3)
    assert "class_table='my_classes.csv'" in caplog.text
    (tmp_path / "outside.csv").write_text(CSV)
    for table in (
        "my_classes.csv",
        tmp_path / "outside.csv",
        dict(zip(NAMES, COLOURS, strict=True)),
    ):
        assert_equal(mask_of(vg.open(tmp_path / "data", class_table=table)), CLASSES)
    assert_equal(mask_of(vg.open(tmp_path / "data", class_table=COLOURS)), ROWS)
    assert_equal(mask_of(opened(tmp_path / "rows", encode(ROWS), None, class_table=list(NAMES))), CLASSES)
    binary = opened(tmp_path / "binary", encode(blocks([0, 255])), None, class_table={"land": 0, "sea": 255})
    assert_equal(mask_of(binary), blocks([0, 1]))
    with pytest.raises(vg.DataError, match="only 0 and 255"):
        vg.open(tmp_path / "binary", class_table=["land", "sea"])
    for table in ([], [(1, 2)], {"a": (0, 0, 256)}, {"a": 1, "b": (1, 2, 3)}, 7):
        with pytest.raises(ValueError, match="class_table must be"):
            vg.open(tmp_path / "data", class_table=table)


def test_a_file_of_names_is_a_table_if_it_is_given(tmp_path):
    source = opened(tmp_path, encode(ROWS), "sky\nVoid\ntraffic light\nroad\n", "codes.txt", class_table="codes.txt")
    assert source.class_names == NAMES
    assert_equal(mask_of(source), CLASSES)


def test_a_folder_named_for_the_task_holds_photos_too(tmp_path):
    files = {"class_dict_seg.csv": CSV.encode()}
    for stem in ("000", "001"):
        files[f"dataset/semantic_drone_dataset/original_images/{stem}.jpg"] = JPEG
        files[f"dataset/semantic_drone_dataset/label_images_semantic/{stem}.png"] = encode(ROWS)
        files[f"RGB_color_image_masks/RGB_color_image_masks/{stem}.png"] = encode(COLOURS[ROWS])
    source = vg.open(write_files(tmp_path, files))
    assert len(source) == 2
    assert_equal(mask_of(source), CLASSES)


@pytest.mark.parametrize(("orientation", "turns"), [(6, 0), (6, -1), (3, 0)])
def test_a_photo_is_upright_only_if_its_mask_needs_that(tmp_path, orientation, turns):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    files = {"images/a.png": encode(PHOTO, "PNG", exif=exif), "masks/a.png": encode(np.rot90(ROWS, turns))}
    source = vg.open(write_files(tmp_path / "data", files))
    for each in (source, vg.convert(source, tmp_path / "out", workers=0)):
        assert_equal(render(pickle.loads(pickle.dumps(each[0])))["image"], np.rot90(PHOTO, turns))
        assert each.sizes.tolist() == [list(mask_of(each).shape)]


def test_a_stray_colour_costs_no_thin_line_beside_it(tmp_path):
    rows = np.random.default_rng(0).choice([0, 2, 3], SIZE)
    pixels, expected = COLOURS[rows], np.uint8(rows)
    pixels[5, 5], expected[5, 5] = (255, 0, 255), 255
    assert_equal(mask_of(opened(tmp_path, encode(pixels), unknown_colours="ignore")), expected)


def test_more_classes_than_a_byte_holds(tmp_path):
    colours = np.array([(20 * (i % 12), 20 * (i // 12 % 12), 20 * (i // 144)) for i in range(300)], np.uint8)
    source = opened(tmp_path, encode(colours[classes := blocks([0, 255, 299], np.uint16)]), None, class_table=colours)
    assert_equal(mask_of(source), classes)
    assert_pads_with(source, 65535)


def test_a_far_colour_is_an_error_or_ignored(tmp_path):
    pixels, expected = COLOURS[ROWS], CLASSES.copy()
    pixels[:4, :4], expected[:4, :4] = (70, 139, 180), 255
    with pytest.raises(vg.DataError, match=r"0.png.*16 pixel.*\[70, 139, 180\].*unknown_colours='ignore'"):
        mask_of(opened(tmp_path, encode(pixels)))
    assert_equal(mask_of(vg.open(tmp_path, unknown_colours="ignore")), expected)


@pytest.mark.parametrize("damage", ["smoothed", "JPEG", "one column"])
def test_a_blend_of_two_classes_is_no_third(tmp_path, damage):
    table = {"dark": (0, 0, 0), "red": (128, 0, 0), "halfway": (64, 0, 0)}  # As in Pascal VOC's palette.
    truth = cv2.circle(np.zeros(SIZE, np.uint8), (20, 12), 9, 1, -1)
    pixels = np.array(list(table.values()), np.uint8)[truth]
    if damage == "one column":
        pixels[10:15, 11] = 66, 0, 0
    mask = encode(
        cv2.GaussianBlur(pixels, (3, 3), 0) if damage == "smoothed" else pixels, *["JPEG"] * (damage == "JPEG")
    )
    with pytest.raises(vg.DataError, match="no class in the table"):
        mask_of(opened(tmp_path, mask, None, class_table=table))
    found = mask_of(vg.open(tmp_path, class_table=table, unknown_colours="ignore"))
    assert ((found == truth) | (found == 255)).all()
    assert (found == truth).mean() > 0.5


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (CSV + "car,0,0,300", "line 6.*300"),
        (CSV + "car,0,0", "line 6"),
        (CSV + "car,70,130,180", "'sky' and 'car' both have"),
        (CSV.partition("\n")[2] + "car", "line 5"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, table, cause):
    with pytest.raises(vg.DataError, match=cause):
        opened(tmp_path, encode(COLOURS[ROWS]), table)


@pytest.mark.parametrize(
    ("mask", "fill"),
    [
        (with_palette(blocks([0, 1, 255]), np.resize(COLOURS, (256, 3))), 255),
        (encode(blocks([0, 1, 2])), 255),
        (encode(blocks([0, 255])), 0),
        (encode(blocks([0, 1])), 0),
        (encode(blocks([0, 255]), "JPEG"), 0),
        (encode(cv2.blur(blocks([0, 255]), (3, 3))), 0),
        (with_palette(blocks([0, 255]), np.arange(256).repeat(3)), 0),
        (encode(COLOURS[ROWS]), 0),
    ],
    ids=range(8),
)
def test_pairs_pads_only_class_numbers_with_255(tmp_path, mask, fill):
    assert_pads_with(opened(tmp_path, mask, None), fill)


@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"max_side": 20}, {"format": "tfds"}], ids=str)
@pytest.mark.parametrize("layout", ["cityscapes", "class_masks"])
def test_classes_survive_conversion(tmp_path, layout, options):
    if layout == "cityscapes":
        source, expected = vg.open(write_files(tmp_path / "data", cityscapes(frames=FRAMES[1:]))), blocks(TRAIN_IDS)
    else:
        source, expected = opened(tmp_path / "data", encode(COLOURS[ROWS])), CLASSES
    vg.convert(source, tmp_path / "out", workers=0, **options)
    stored = vg.open(tmp_path / "out")
    assert stored.class_names == source.class_names
    assert stored.catalog.about["class_masks"]
    assert stored.catalog.column("has_mask").all()
    assert_equal(mask_of(stored), expected[::2, ::2] if "max_side" in options else expected)
    assert_pads_with(stored, 255)
