"""A damaged receipt costs its shard. A damaged manifest, column or table is a `DataError`."""

import gzip
import io
import json

import grain
import numpy as np
import pytest
import xxhash

import viewgrain as vg
from support import read_files

RECORDS = [{"value": np.int32(number), "label": number % 3} for number in range(12)]


def nested(depth):
    return "[" * depth + "]" * depth


def as_0_2_wrote(text):
    listed = json.loads(text)[1]
    return json.dumps(["0123456789abcdef", listed["part"], listed["fields"], listed["labels"], {}])


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace('"labels": [1, 2, 0, 1]', '"labels": [1, 2, 0, 0]'),
        lambda text: text[:-9],
        lambda text: "",
        lambda text: nested(200_000),
        as_0_2_wrote,
    ],
)
def test_a_damaged_receipt_is_redone(tmp_path, change):
    with pytest.raises(TypeError):
        vg.convert([*RECORDS[:11], {"value": object()}], tmp_path / "out", shard_size=4, workers=0)
    receipt = tmp_path / "out/.unfinished/shard-00001.json"
    before = receipt.read_text()
    receipt.write_text(change(before))
    assert receipt.read_text() != before
    for name in ("out", "fresh"):
        vg.convert(RECORDS, tmp_path / name, shard_size=4, workers=0)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "fresh")


def test_results_whose_function_cannot_be_told_are_redone(tmp_path):
    def precompute(function):
        return vg.precompute(grain.MapDataset.range(12), function, tmp_path, 2, shard_size=4, progress=False, workers=0)

    with pytest.raises(ZeroDivisionError):
        precompute(lambda batch: -batch["data"] * (1 // int(batch["data"][0] != 8)))
    assert len(list(tmp_path.glob(".unfinished/shard-*.json"))) == 2
    next(tmp_path.glob(".unfinished/probe-*")).write_bytes(b"lost")
    assert [each["latent"] for each in precompute(lambda batch: batch["data"])] == list(range(12))


def inflated(listed):
    listed["shards"][0]["records"] = listed["records"] = 10**15
    return json.dumps(listed | {"columns": {}}).encode()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda listed: nested(200_000).encode(), "not valid JSON"),
        (lambda listed: json.dumps(listed | {"about": {"a": json.loads(nested(500))}}).encode(), "100 levels"),
        (lambda listed: json.dumps(listed | {"about": {"layout": []}}).encode(), "'layout' has the wrong type"),
        (lambda listed: json.dumps(listed | {"class_names": "abc"}).encode(), "not lists"),
        (lambda listed: json.dumps(listed | {"fields": []}).encode(), ""),
        (lambda listed: gzip.compress(json.dumps(listed).encode()), "compressed"),
        (inflated, "more records than bytes"),
    ],
)
def test_a_damaged_manifest(tmp_path, change, cause):
    vg.convert(RECORDS, tmp_path, workers=0)
    (tmp_path / "manifest.json").write_bytes(change(json.loads((tmp_path / "manifest.json").read_text())))
    with pytest.raises(vg.DataError, match=rf"manifest\.json: the manifest is damaged .*{cause}"):
        vg.open(tmp_path)


def header(descr, shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(96)


@pytest.mark.parametrize("data", [b"", b"text", header("<i4", (10**15,)), header("<i4", (11,)), header("|O", (12,))])
def test_a_column_that_its_checksum_vouches_for_but_is_not_one(tmp_path, data):
    vg.convert(RECORDS, tmp_path, workers=0)
    listed = json.loads((tmp_path / "manifest.json").read_text())
    listed["columns"]["labels"] |= {"bytes": len(data), "checksum": xxhash.xxh3_64_hexdigest(data)}
    (tmp_path / listed["columns"]["labels"]["file"]).write_bytes(data)
    (tmp_path / "manifest.json").write_text(json.dumps(listed))
    with pytest.raises(vg.DataError, match=r"labels-.*damaged"):
        vg.open(tmp_path).labels.tolist()
