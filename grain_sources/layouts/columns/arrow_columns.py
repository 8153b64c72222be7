"""Maps the columns of a Parquet or Arrow file to fields, by Hugging Face's features or else by name and content."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from viewgrain.core.codecs import is_encoded_picture
from viewgrain.core.errors import DataError
from viewgrain.core.inference import may_be_typed
from viewgrain.core.names import Role, role
from viewgrain.core.text import parse_json
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.index_cache import pack_text, unpack_text
from viewgrain.grain_sources.layouts import masks, values
from viewgrain.grain_sources.layouts.annotations.listing import SPLIT_TITLES
from viewgrain.grain_sources.records.arrow_files import GroupedFile, pyarrow
from viewgrain.grain_sources.source import spread

_EXAMINED_ROWS, _EXAMINED_MASKS = 16, 128
_FLOATS = {"halffloat": "float16", "float": "float32"}
_PANDAS_INDEX = ("__index_level_0__",)


class Meaning:
    """What the columns hold, in every file that has the schema of `first`.

    Attributes:
        first: The file on which the columns were examined, and on which their size in memory is measured.
        pictures: The columns of encoded pictures.
        fields: The column of each field.
        has_annotations: Whether any field is an array whose name says depth, masks, flow or boxes.
        forms: The form of each field of encoded masks.
        split: A column of text whose name says that it holds each row's split.
        labels: Whether the field `label` holds class "numbers" or class "names". None if it holds neither.
    """

    def __init__(self, first: GroupedFile, columns: Mapping[str, str] | None) -> None:
        schema, path = first.schema(), first.file
        if len(set(schema.names)) < len(schema.names):
            raise DataError(path, "two of its columns have one name", "Write it again with a name for each.")
        if missing := set((columns or {}).values()) - set(schema.names):
            raise DataError(path, f"it has no column {min(missing)!r}", f"Check columns=. It has {schema.names[:12]}.")
        features, kinds = _features(schema, path), {each.name: _plain_type(each.type) for each in schema}
        classes = [name for name, kind in kinds.items() if pyarrow().types.is_integer(kind) or _is_text(kind)]
        self.first, self.pictures = first, _pictures(first, kinds, features)
        self.fields = _named(path, list(kinds), self.pictures, classes, features) if columns is None else dict(columns)
        self.has_annotations = any(_may_annotate(name, schema.field(col).type) for name, col in self.fields.items())
        encoded = {name: column for name, column in self.fields.items() if column in self.pictures}
        self.forms = {n: _form(first, column) for n, column in encoded.items() if values.raster_type(n).KIND == "mask"}
        self.split = next((name for name in kinds if name.lower() in SPLIT_TITLES and _is_text(kinds[name])), None)
        label = self.fields.get("label", "")
        self.labels = None if label not in classes else "names" if _is_text(kinds[label]) else "numbers"
        names = features.get(label, {}).get("names")
        self.class_names = tuple(map(str, names)) if self.labels and isinstance(names, list) else ()


def _examined(file: GroupedFile, question: str, columns: list[str], answer: Callable[[Any], Any]) -> Any:
    """Returns what `answer` makes of these columns in the first row group. It is cached, as JSON."""

    def build() -> dict[str, Any]:
        return {"": pack_text(answer(file.read(np.flatnonzero(np.diff(file.starts)).item(0), columns)))}

    return unpack_text(index_cache.cached(f"{question} of {columns} {file.file}", file.file.stamp, build)[""])


def _form(file: GroupedFile, column: str) -> masks.Form:
    def some(table: Any) -> Iterator[bytes]:
        for row in spread(len(table), _EXAMINED_MASKS):
            with contextlib.suppress(DataError):  # It is reported where a batch needs it.
                yield picture_bytes(table[column][row], column)

    return masks.Form(*_examined(file, "form", [column], lambda table: masks.form_of(some(table))))


def _may_annotate(name: str, kind: Any) -> bool:
    plain = _plain_type(kind)
    if members := _member_names(plain):
        return any(_may_annotate(f"{name}/{member}", plain.field(member).type) for member in members)
    if role(name) is Role.BOXES:
        return "xyxy" in values.words(name)
    has_planes = hasattr(kind, "shape") or hasattr(getattr(plain, "value_type", None), "value_type")
    return role(name) is Role.COORDINATE or (may_be_typed(name) and has_planes)


def _features(schema: Any, where: str) -> dict[str, Any]:
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        features = parse_json(schema.metadata[b"huggingface"], f"{where}: its features")["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    return {}


def _plain_type(kind: Any) -> Any:
    return kind.value_type if pyarrow().types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def _pictures(file: GroupedFile, kinds: Mapping[str, Any], features: Mapping[str, Any]) -> frozenset[str]:
    declared = {name for name in kinds if features.get(name, {}).get("_type") == "Image"}
    others = [
        name
        for name, kind in kinds.items()
        if name not in declared
        and (("binary" in str(kind) and not kind.num_fields) or _member_names(kind) == {"bytes", "path"})
    ]

    def found(table: Any) -> list[str]:
        rows = table.slice(0, _EXAMINED_ROWS).to_pylist()
        cells = ((n, cell["bytes"] if isinstance(cell, dict) else cell) for row in rows for n, cell in row.items())
        return sorted({name for name, data in cells if isinstance(data, bytes) and is_encoded_picture(data)})

    return frozenset(declared).union(_examined(file, "pictures", others, found) if others else ())


def _member_names(kind: Any) -> set[str]:
    return {member.name for member in kind} if pyarrow().types.is_struct(kind) else set()


def _named(
    path: str, columns: list[str], pictures: frozenset[str], classes: list[str], features: Mapping[str, Any]
) -> dict[str, str]:
    """Maps fields to columns, naming the picture `image` and the class `label` where each has one candidate."""
    photos = [name for name in columns if name in pictures and values.raster_type(name).KIND == "image"]
    declared = [name for name in classes if features.get(name, {}).get("_type") == "ClassLabel"]
    usual = [name for name in classes if name.lower() in values.LABEL_WORDS - {"y"}]
    renamed = {}
    for field, candidates in (
        ("image", values.closest(photos, values.IMAGE_WORDS) or photos),
        ("label", values.closest(declared, values.LABEL_WORDS) or declared or usual),
    ):
        if field not in columns and (column := values.sole(field, candidates, path)):
            renamed[column] = field
    return {renamed.get(name, name): name for name in columns if name not in _PANDAS_INDEX}


def picture_bytes(cell: Any, where: str) -> bytes:
    """Returns the encoded picture in a cell, and raises if it has none."""
    content = cell.as_py()
    data = content.get("bytes") if isinstance(content, dict) else content
    if not isinstance(data, bytes):
        remedy = "Open the pictures' own folder, or write the dataset with save_to_disk, which embeds them."
        raise DataError(where, f"it holds no picture, only {str(content)[:120]}", remedy)
    return data


def value_of(cell: Any) -> Any:
    """Converts a cell: numbers to NumPy scalars, rectangular lists of them to arrays, and the rest to plain Python."""
    arrow = pyarrow()
    if cell.is_valid and isinstance(cell.type, arrow.FixedShapeTensorType):
        return np.array(cell.to_numpy())
    while isinstance(cell, arrow.ExtensionScalar | arrow.DictionaryScalar) and cell.is_valid:
        cell = cell.value
    if not cell.is_valid:
        return None
    if isinstance(cell, arrow.StructScalar):
        return {name: value_of(member) for name, member in cell.items()}
    if isinstance(cell, arrow.ListScalar):
        array = _rectangular(cell.values)
        return [value_of(item) for item in cell.values] if array is None else array
    if _is_number(cell.type):
        return np.dtype(_FLOATS.get(str(cell.type), str(cell.type))).type(cell.as_py())
    content = cell.as_py()
    return content if isinstance(content, str | bytes) else str(content)  # Such as a date.


def _is_number(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _rectangular(items: Any) -> Any:
    """Returns nested lists as one array, or None unless they hold numbers and each level has one length."""
    shape = [len(items)]
    while hasattr(items, "value_lengths") and not items.null_count:
        if len(lengths := np.unique(items.value_lengths())) > 1:
            return None
        shape.append(lengths.item() if len(lengths) else getattr(items.type, "list_size", 0))
        items = items.flatten()
    return np.array(items).reshape(shape) if _is_number(items.type) and not items.null_count else None
