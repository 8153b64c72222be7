import contextlib

import numpy as np
import pytest

import viewgrain as vg
from examples import LABELS, PNGS
from support import write_files

NAMES = [f"ILSVRC2012_val_{i + 1:08d}.JPEG" for i in range(12)]


def lines(pattern, end="\n"):
    return "".join(
        pattern.format(label=label, name=NAMES[i], stem=NAMES[i][:-5], i=i) + end for i, label in enumerate(LABELS)
    )


def opened(tmp_path, table, **options):
    return vg.open(write_files(tmp_path, dict(zip(NAMES, PNGS, strict=True)) | {"labels.csv": table}), **options)


@pytest.mark.parametrize(
    "table",
    [
        lines("{label}").rstrip(),
        "\ufeff" + lines("{label}", "\r\n"),
        lines("{label}", "\r"),
        lines("{label}\t").encode("utf-16"),
        "\n" + lines("  {label} ", "\n\n"),
        lines("{label} |tench, Tinca|"),
        lines("{label} tench, Tinca tinca"),
        lines("{label},x") + ",\n,\n",
        lines('"{label}";"é"'),
        lines("{label}.0"),
        lines("{label:.18e}"),
        lines("{name},{label:.3E}"),
        "label\n" + lines("{label}"),
        "# made in 2012\nValidation labels\n\nid;Label\n" + lines("{i};{label}"),
        "".join(reversed(lines("{name} {label}").splitlines(keepends=True))),
        "target\tfile\n" + lines("{label}\tval\\{name}"),
        "ImageId,class_id\n" + lines("{stem},{label}"),
    ],
)
def test_label_files_as_people_save_them(tmp_path, table):
    source = opened(tmp_path, table)
    assert (source.labels.tolist(), [source.name(i) for i in range(12)]) == (LABELS, NAMES)


def test_class_names_are_numbered_in_sorted_order(tmp_path):
    files = {f"{i}.png": PNGS[i] for i in (1, 2, 10)} | {"train.csv": "id,label\n10,frog\n1,truck\n2,frog\n"}
    source = vg.open(write_files(tmp_path, files))
    assert (source.class_names, source.labels.tolist()) == (("frog", "truck"), [1, 0, 0])


@pytest.mark.parametrize("name", ["{:04d}.png", "img_{}.png", "images/{}.png"])
@pytest.mark.parametrize("titles", ["id,label", "img_id,digit", ",image,digit"])
def test_a_column_of_picture_numbers_is_joined_and_is_never_the_label(tmp_path, name, titles):
    rows = [f"{f'{line},' * titles.startswith(',')}{i},{i % 2 + 7}" for line, i in enumerate([2, 1, 6, 4, 5, 3])]
    files = {name.format(i): PNGS[i] for i in range(1, 7)} | {"labels.csv": "\n".join([titles, *rows])}
    assert vg.open(write_files(tmp_path, files), label_file="labels.csv").labels.tolist() == [8, 7] * 3


@pytest.mark.parametrize(
    "table",
    [
        "id,breed\nab12f,pug\n9c0,collie",
        "1,ab12f.png\n0,9c0.png",
        ",file,kind\n0,images/ab12f.png,1\n1,images/9c0.png,0",
    ],
)
@pytest.mark.parametrize("folder", ["", "images/"])
def test_pictures_with_any_names_are_found_by_their_table(tmp_path, table, folder):
    source = vg.open(
        write_files(tmp_path, {f"{folder}ab12f.png": PNGS[0], f"{folder}9c0.png": PNGS[1], "x.csv": table})
    )
    assert source.labels.tolist() == [0, 1]


def test_a_short_file_sets_the_length(tmp_path, caplog):
    assert opened(tmp_path, "5\n6\n").labels.tolist() == [5, 6]
    assert "10 picture(s) have no line" in caplog.text


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (lines("{label}") + "4\n", "13 labels need pictures numbered 1 to 13"),
        ("1\n2\ncat\n", "line 3: 'cat' is not a label"),
        ("1\n-2\n", "line 2: '-2' is not a label"),
        ("1.5\n", "line 1"),
        (lines("{label}").replace("999", "NaN"), "line 1: it holds no label"),
        (lines("{label}").replace("256", ""), "line 3: it holds no label"),
        (lines("{label}").replace("256", "#N/A"), "line 3"),
        (lines("{i},{label}"), "unclear which column.*label_column"),
        (f"{NAMES[0]} 1\n{NAMES[0]} 2\n", "two labels"),
        ("file,cat,dog\n" + lines("{name},0,2"), "unclear which column"),
        ("", "no line holds a label"),
    ],
)
def test_an_unclear_file_is_explained(tmp_path, table, cause):
    with pytest.raises(vg.DataError, match=rf"labels\.csv.*{cause}"):
        opened(tmp_path, table)


def test_a_missing_picture_never_shifts_the_labels(tmp_path):
    opened(tmp_path, lines("{label}"))
    (tmp_path / NAMES[4]).unlink()
    with pytest.raises(vg.DataError, match="Restore the missing"):
        vg.open(tmp_path)


def test_options_settle_the_file_and_the_column(tmp_path):
    write_files(tmp_path, {"other.txt": "1", "README.txt": "words"})
    with pytest.raises(vg.DataError, match="label_file="):
        opened(tmp_path, lines("{i},{label}"))
    assert vg.open(tmp_path, label_file="labels.csv", label_column=1).labels.tolist() == LABELS
    assert vg.open(tmp_path, layout="pictures").labels is None


@pytest.mark.slow
def test_damage_gives_labels_or_a_data_error(tmp_path):
    rng, tables, read = np.random.default_rng(0), [lines("{label}"), "file,label\n" + lines('"{name}",{label}')], 0
    for _ in range(300):
        data = bytearray(tables[rng.integers(2)].encode())
        for _ in range(3):
            data[rng.integers(len(data))] = rng.choice(list(b'\0\n\r",;| \t-#7a\xff'))
        with contextlib.suppress(vg.DataError):
            read += (opened(tmp_path, bytes(data)).labels >= 0).all()
    assert 0 < read < 300
