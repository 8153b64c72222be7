import pickle
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from examples import write_zip
from support import assert_same, encode, real, render, samples, texture, write_files
from viewgrain.core.splits import training_records

PHOTO = encode(texture(40, 80), "JPEG")
CORNERS, BOX = (21, 6, 60, 15), [20, 5, 60, 15]


def element(tag, content):
    made = ElementTree.Element(tag)
    if isinstance(content, list):
        made.extend(element(*child) for child in content)
    else:
        made.text = str(content)
    return made


def thing(name, corners=CORNERS, *more):
    return [*more, ("name", name), ("bndbox", list(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)))]


def xml(*things, size=(80, 40), encoding="utf-8"):
    head = [("filename", "stale.jpg"), ("size", [("width", size[0]), ("height", size[1])])]
    return ElementTree.tostring(element("annotation", head + [("object", each) for each in things]), encoding)


def palette(*values):
    """The first value fills `BOX`, and the second a corner."""
    plane = np.zeros((40, 80), np.uint8)
    plane[4:16, 19:61], plane[5:15, 20:60], plane[30:, :10] = 255, *values
    picture = PIL.Image.fromarray(plane)
    picture.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return encode(picture)


def pascal(lists=None, root="", names=("dog", "bus"), values=(12, 6)):
    """Photos a to e. The last has no XML, and the first three have masks."""
    files = {f"JPEGImages/{stem}.jpg": PHOTO for stem in "abcde"}
    both = xml(thing(names[0]), thing(names[1], (1, 31, 10, 40), ("difficult", 1)))
    files |= {f"Annotations/{stem}.xml": both for stem in "abcd"}
    files |= {f"SegmentationClass/{stem}.png": palette(*values) for stem in "abc"}
    files |= {f"SegmentationObject/{stem}.png": palette(1, 2) for stem in "abc"}
    files |= {f"ImageSets/{name}.txt": "\n".join(stems) for name, stems in (lists or {}).items()}
    return {root + name: data for name, data in files.items()}


def stems(source, rows=None):
    return "".join(source.name(i)[-5] for i in (range(len(source)) if rows is None else np.flatnonzero(rows)))


def alone(tmp_path, data, photo=PHOTO, **options):
    files = {"a.jpg": photo, "a.xml": data, "b.jpg": PHOTO, "b.xml": xml(thing("cell"))}
    return vg.open(write_files(tmp_path, files), **options)


@pytest.mark.parametrize("write", [write_files, write_zip])
def test_boxes_and_both_masks_share_pascals_numbers(tmp_path, caplog, write):
    files = pascal({"Main/train": "ad", "Main/val": "bc", "Main/dog_train": ["a  1"]}, "VOCdevkit/VOC2012/")
    source = pickle.loads(pickle.dumps(vg.open(write(tmp_path / "data", files))))
    assert (source.layout, source.name(4), caplog.messages, list(source[4])) == ("voc", "e.jpg", [], ["image"])
    assert [source.class_names[i] for i in (0, 6, 12, -1)] == ["background", "bus", "dog", "tvmonitor"]
    sample = render(source[0])
    assert sample["boxes"].tolist() == [BOX, [0, 30, 10, 40]]
    assert (sample["labels"].tolist(), sample["is_crowd"].tolist()) == ([12, 6], [False, True])
    assert sample["masks"].sum(axis=(1, 2)).tolist() == [400, 100]
    np.testing.assert_array_equal(sample["masks"], sample["mask"] == sample["labels"][:, None, None])
    assert render(source[0], vg.transforms.Pad(1))["mask"][0, 0] == 255
    catalog = source.catalog
    assert catalog.about["class_masks"]
    assert [stems(source, catalog.column(name)) for name in ("has_instances", "has_mask")] == ["abcd", "abc"]


@pytest.mark.parametrize(
    ("names", "values", "expected", "are_classes"),
    [
        (("rust", "dent"), (2, 1), ("background", "dent", "rust"), True),
        (("dog", "cat"), (2, 1), ("background", "cat", "dog"), True),
        (("rust", "dent"), (1, 2), ("dent", "rust"), False),
    ],
)
def test_other_masks_are_classes_only_if_the_boxes_agree(tmp_path, caplog, names, values, expected, are_classes):
    source = vg.open(write_files(tmp_path, pascal(names=names, values=values)))
    assert (source.class_names, "class_masks" in source.catalog.about) == (expected, are_classes)
    assert tuple(source.class_names[label] for label in source[0]["instances"].labels) == names
    assert source[0]["mask"].fill == 255
    assert (render(source[0])["mask"][10, 30], bool(caplog.messages)) == (values[0], not are_classes)


@pytest.mark.parametrize(
    ("lists", "trained"),
    [
        ({"Main/train": "abd", "Main/val": "c", "Segmentation/train": "a", "Segmentation/val": "b"}, "ad"),
        ({"Main/trainval": "abde", "Main/test": "c", "Segmentation/train": "ac", "Segmentation/val": "b"}, "ade"),
        ({"Segmentation/train": "a", "Segmentation/val": "b"}, "a"),
        ({"train": ["a.jpg", "JPEGImages/b.jpg SegmentationClass/b.png"], "val": "c"}, "ab"),
    ],
)
def test_no_held_out_list_leaks_into_training(tmp_path, lists, trained):
    source = vg.open(write_files(tmp_path, pascal(lists)))
    assert stems(source, training_records(source)) == trained


def test_masks_opens_those_with_masks_by_their_own_lists(tmp_path):
    lists = {"Main/train": "abd", "Main/val": "c", "Segmentation/train": "ac", "Segmentation/val": "b"}
    root = write_files(tmp_path, pascal(lists))
    assert [stems(vg.open(root, masks=True, split=split)) for split in (None, "train", "val")] == ["abc", "ac", "b"]
    assert stems(vg.open(root, image_set="train")) == "abd"
    as_pairs = vg.open(root, masks="SegmentationObject")
    assert (as_pairs.layout, render(as_pairs[0])["mask"][10, 30]) == ("pairs", 1)


def test_the_years_of_a_devkit_join(tmp_path):
    files = pascal({"Main/trainval": "ab", "Main/test": "c"}, "VOC2007/") | pascal({"Main/trainval": "cd"}, "VOC2012/")
    source = vg.open(write_files(tmp_path, files))
    assert source.splits == {"test": [range(2, 3)], "trainval": [range(2), range(7, 9)]}
    assert (len(source.class_names), stems(source, source.catalog.column("has_mask"))) == (21, "abcabc")


@pytest.mark.parametrize(
    ("picture", "annotation"),
    [
        ("{split}/{stem}.jpg", "{split}/{stem}.xml"),
        ("{split}/images/{stem}.png", "{split}/annotations/xmls/{stem}.XML"),
        ("images/{split}/{stem}.jpg", "Annotations/{split}/{stem}.xml"),
        ("{split}/{split}{stem}.jpg", "boxes/{split}{stem}.xml"),
        ("{split}/day{stem}/0.jpg", "{split}/day{stem}/0.xml"),
    ],
)
def test_xml_is_found_wherever_it_lies(tmp_path, picture, annotation):
    places = [{"split": split, "stem": stem} for split in ("train", "valid") for stem in "01"]
    files = {picture.format(**place): PHOTO for place in places}
    files |= {annotation.format(**place): xml(thing(name)) for place, name in zip(places, "dcba", strict=True)}
    files["train_labels.csv"] = "filename,class,xmin,ymin\n" + "train0.jpg,a,1,2\ntrain0.jpg,b,3,4\n"
    source = vg.open(write_files(tmp_path, files))
    assert (source.layout, source.class_names, source.labels) == ("voc", tuple("abcd"), None)
    assert source.splits == {"train": [range(2)], "valid": [range(2, 4)]}
    assert [view["instances"].labels.item() for view in source] == [3, 2, 1, 0]


@pytest.mark.parametrize(("annotated", "name", "layout"), [(3, "{}", "voc"), (1, "{}", None), (3, "thing", None)])
def test_imagenet_keeps_its_labels(tmp_path, annotated, name, layout):
    files = {f"Data/CLS-LOC/train/{c}/{c}_{i}.JPEG": PHOTO for c in ("n01", "n02") for i in range(3)}
    files["Data/CLS-LOC/val/val_0.JPEG"] = PHOTO
    for c, i in ((c, i) for c in ("n01", "n02") for i in range(annotated)):
        files[f"Annotations/CLS-LOC/train/{c}/{c}_{i}.xml"] = xml(thing(name.format(c)))
    source = vg.open(write_files(tmp_path, files), split="train")
    assert (source.layout, source.class_names) == (layout or "class_folders", ("n01", "n02"))
    assert [view["label"] for view in source] == source.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert vg.open(tmp_path, layout="voc")[0]["instances"].boxes.tolist() == [BOX]


def test_a_table_of_labels_and_other_masks_keep_their_layouts(tmp_path):
    files = {
        f"{at}/{s}.{end}": data for s in "abc" for at, end, data in [("images", "jpg", PHOTO), ("xml", "xml", xml())]
    }
    table = {"labels.csv": "file,label\na.jpg,x\nb.jpg,y\nc.jpg,x"}
    assert vg.open(write_files(tmp_path / "a", files | table)).labels.tolist() == [0, 1, 0]
    masks = {f"trimaps/{stem}.png": palette(1, 2) for stem in "abc"}
    assert "mask" in vg.open(write_files(tmp_path / "b", files | masks))[0]


@pytest.mark.parametrize("layout", ["voc", "class_masks"])
def test_cvats_colours_are_its_tables_classes_with_or_without_xml(tmp_path, layout):
    files = pascal({"Segmentation/default": "abc"}, names=("sky", "tag"))
    files = {name: data for name, data in files.items() if layout == "voc" or "xml" not in name}
    colours = np.zeros((40, 80, 3), np.uint8)
    colours[5:15, 20:60] = 9, 0, 99
    files |= {name: encode(colours) for name in files if name.endswith(".png")}
    table = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ntag:200,0,0::\nsky:9,0,99::\n"
    source = pickle.loads(pickle.dumps(vg.open(write_files(tmp_path, files | {"labelmap.txt": table}))))
    assert (source.layout, source.class_names) == (layout, ("background", "tag", "sky"))
    sample = render(source[0])
    np.testing.assert_array_equal(sample["mask"], 2 * colours.any(axis=2))
    assert layout != "voc" or sample["labels"].tolist() == [2, 1]


def test_the_recipes_take_only_annotated_training_pictures(tmp_path):
    source = vg.open(write_files(tmp_path, pascal({"Main/train": "ade", "Main/val": "bc"})))
    streams = vg.recipes.detection(source, 32), vg.recipes.detection(source, 32, masks=True)
    assert [{int(stream[i]["index"]) for i in range(6)} for stream in streams] == [{0, 3}, {0}]
    assert set(np.unique(vg.recipes.segmentation(source, 64)[0]["mask"])) <= {0, 6, 12, 255}


def test_other_peoples_exports(tmp_path):
    part = "part", thing("head", (1, 1, 2, 2))
    things = thing("猫", (0, 0.5, 30.5, 20), part, ("difficult", "Unspecified")), thing(" 猫\n", (7, 7, 7, 7))
    source = alone(tmp_path, xml(*things, size=(0, 0), encoding="gbk"))
    sample = render(source[0])
    assert (source.class_names, sample["labels"].tolist(), sample["is_crowd"].any()) == (("cell", "猫"), [1, 1], False)
    assert sample["boxes"].tolist() == [[0, 0, 30.5, 20], [6, 6, 7, 7]]
    undeclared = xml(thing("кот")).decode().encode("cp1251")
    assert alone(tmp_path, undeclared, encoding="cp1251").class_names == ("cell", "кот")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (xml(thing("cell"))[:-9], r"a\.xml.*not valid XML"),
        (b"", "not valid XML"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]><annotation/>', "entities"),
        (b'<?xml version="1.0" encoding="hex"?><annotation/>', "not a text encoding"),
        (xml([("name", "cell")]), "lacks <bndbox/xmin>"),
        (xml(thing("")), "object 1 has no <name>"),
        (xml(thing("cell", (1, 1, "nan", 4))), "'nan'"),
        (xml(thing("cell", (9, 1, 4, 4))), "ends before it starts"),
        (xml(thing("cell"), size=(160, 80)), "80x40, but its annotations are for 160x80"),
    ],
    ids=range(9),
)
def test_a_bad_xml_is_a_bad_record_but_a_good_background(tmp_path, data, cause):
    source = alone(tmp_path, data)
    assert render(source[1])["boxes"].tolist() == [BOX]
    with pytest.raises(vg.DataError, match=cause):
        render(source[0])
    view = vg.View(image=vg.Image(texture(40, 80, 1)), mask_visib=vg.Mask(np.zeros((40, 80), np.uint8)))
    behind = render(view, vg.transforms.pose.ReplaceBackground(source[:1], 1))["image"]
    np.testing.assert_array_equal(behind, render(source[1])["image"])


@pytest.mark.parametrize("size", [(80, 40), (40, 80)])
def test_the_stated_size_settles_the_orientation(tmp_path, size):
    (exif := PIL.Image.Exif())[0x0112] = 6
    source = alone(tmp_path, xml(thing("cell", (1, 1, 9, 9)), size=size), encode(texture(80, 40), "JPEG", exif=exif))
    assert render(source[0])["image"].shape[1::-1] == size


def test_an_edited_xml_is_read_again(tmp_path):
    before = alone(tmp_path, xml(thing("cell"))).fingerprint
    source = alone(tmp_path, xml(thing("cell", (11, 6, 60, 15.5))))
    assert (source[0]["instances"].boxes.tolist(), source.fingerprint != before) == ([[10, 5, 60, 15.5]], True)


def test_conversion_keeps_the_annotations(tmp_path):
    source = vg.open(write_files(tmp_path / "data", pascal({"Main/train": "ad", "Main/val": "bc"})))
    vg.convert(source, tmp_path / "out", workers=0)
    stored = vg.open(tmp_path / "out")
    assert_same(samples(stored), samples(source))
    assert (stored.class_names, stored.splits, stored[0]["mask"].fill) == (source.class_names, source.splits, 255)
    assert [stems(stored, stored.catalog.column(name)) for name in ("has_instances", "has_mask")] == ["abcd", "abc"]


def test_real_voc():
    source = vg.open(real("voc"))
    first, wide = render(source[0]), source[3]["instances"].boxes
    assert (first["boxes"][0].tolist(), wide[:, 0].min(), wide[:, 2].max()) == ([103, 77, 375, 183], 0, 500)
    assert [(first["mask"] == value).sum() for value in (1, 15, 255)] == [4734, 866, 5355]
    assert (set(first["labels"]), source.class_names[15], source.catalog.about) == (
        {1, 15},
        "person",
        {"class_masks": True},
    )
    assert len(vg.open(real("voc"), masks=True)) == 2


def test_real_blood_cells():
    source = vg.open(real("voc_bccd"))
    boxes = np.concatenate([sample["boxes"] for sample in samples(source)])
    assert (source.class_names, len(boxes)) == (("Platelets", "RBC", "WBC"), 100)
    assert (boxes[:, 2:] - boxes[:, :2] == 1).all(axis=1).sum() == 2
    assert vg.open(real("voc_bccd"), split="test").name(0) == "BloodImage_00007.jpg"


def without_xml(files):
    return {name: data for name, data in files.items() if not name.endswith(".xml")}


def test_masks_without_xml_are_classes_all_the_same(tmp_path):
    files = without_xml(pascal({"Segmentation/train": "abc"}))
    own = vg.open(write_files(tmp_path / "own", files))
    assert (own.class_names, render(own[0], vg.transforms.Pad(1))["mask"][0, 0]) == ((), 255)
    files = {f"JPEGImages/2007_00003{i}.jpg": PHOTO for i in "23"} | {"ImageSets/Main/val.txt": "2007_000032"}
    source = vg.open(write_files(tmp_path / "voc", files | {"SegmentationClass/2007_000032.png": palette(12, 6)}))
    assert source.class_names[render(source[0])["mask"][10, 30]] == "dog"


def test_the_test_set_says_that_it_has_no_annotations(tmp_path):
    catalog = vg.open(write_files(tmp_path, {"JPEGImages/a.jpg": PHOTO, "ImageSets/Main/test.txt": "a"})).catalog
    assert [catalog.column(name).tolist() for name in ("has_instances", "has_mask")] == [[False], [False]]


def test_a_list_gets_the_augmented_masks_where_there_are_no_others(tmp_path):
    files = pascal({"Segmentation/val": "bc", "Segmentation/train_aug": "ad"})
    root = write_files(tmp_path, files | {f"SegmentationClassAug/{stem}.png": palette(12, 0) for stem in "abcd"})
    source = vg.open(root, image_set="train_aug", masks=True)
    assert [sample["mask"][35, 5] for sample in samples(source)] == [6, 0]
    assert stems(vg.open(root, masks=True)) == "abc"


def test_cvats_table_orders_the_classes_of_boxes_alone(tmp_path, caplog):
    files = {name: data for name, data in pascal({"Main/default": "ab"}, names="ab").items() if "png" not in name}
    table = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nb:::\nunused:::\na:::\n"
    source = vg.open(write_files(tmp_path, files | {"labelmap.txt": table}))
    assert (source.class_names, caplog.messages) == (("background", "b", "unused", "a"), [])


def test_lists_of_pictures_with_their_xml_give_splits_and_no_labels(tmp_path):
    files = {f"images/{s}.jpg": PHOTO for s in "abc"} | {f"annotations/{s}.xml": xml(thing("cell")) for s in "abc"}
    for split, own in (("train", "ab"), ("valid", "c")):
        files[f"{split}.txt"] = "".join(f"./images/{s}.jpg ./annotations/{s}.xml\n" for s in own)
    source = vg.open(write_files(tmp_path, files), split="valid")
    assert (source.layout, source.class_names, stems(source)) == ("voc", ("cell",), "c")


@pytest.mark.parametrize("place", ["annotations/xmls/{}.xml", "Annotation/{}"])
def test_the_boxes_of_oxford_pets_and_stanford_dogs(tmp_path, place):
    files = {f"images/{s}.jpg": PHOTO for s in "ab"} | {f"annotations/trimaps/{s}.png": palette(1, 2) for s in "ab"}
    with pytest.raises(vg.DataError, match="no picture has an XML"):
        vg.open(write_files(tmp_path, files), layout="voc")
    source = vg.open(write_files(tmp_path, {place.format(s): xml(thing("pug")) for s in "ab"}), layout="voc")
    assert [sample["boxes"].tolist() for sample in samples(source)] == [[BOX]] * 2


def test_davis_in_its_wrapper_keeps_its_splits(tmp_path):
    files = {"DAVIS/ImageSets/2017/train.txt": "bear", "DAVIS/ImageSets/2017/val.txt": "bus"}
    for frame in ("bear/00000", "bear/00001", "bus/00000"):
        files |= {f"DAVIS/JPEGImages/480p/{frame}.jpg": PHOTO, f"DAVIS/Annotations/480p/{frame}.png": palette(1, 2)}
    assert vg.open(write_zip(tmp_path / "davis.zip", files)).splits == {"train": [range(2)], "val": [range(2, 3)]}
