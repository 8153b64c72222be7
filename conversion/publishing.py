"""Turns finished shards into a dataset: writes the catalog's columns and tables, and then the manifest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from viewgrain.conversion import tfds
from viewgrain.conversion.destination import Destination
from viewgrain.conversion.shards import Receipt
from viewgrain.conversion.writing import Writing
from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.grain_sources.catalog import OF_STORAGE, SIZES, Catalog
from viewgrain.grain_sources.records import group_arrays, manifest
from viewgrain.grain_sources.records.manifest import Manifest, Part
from viewgrain.grain_sources.records.tfds_encoding import Schema


def columns_of(catalog: Catalog) -> dict[str, Array | None]:
    """Returns the catalog's columns to store, except the labels and sizes, which are taken from the records."""
    names = sorted(
        (name for name in catalog.columns if name not in ("labels", SIZES, *OF_STORAGE)), key=lambda n: n != "groups"
    )
    columns = {name: catalog.column(name) for name in names}
    for name, values in columns.items():
        if values is not None and values.dtype.hasobject:
            raise ValueError(f"The catalog's column {name!r} holds objects. Only numbers and text can be stored.")
    return columns


def publish(
    writing: Writing,
    format: str,
    shards: Sequence[Receipt],
    catalog: Catalog,
    catalog_columns: Mapping[str, Array | None],
    fingerprint: str,
) -> None:
    """Makes the shards a dataset. `catalog_columns` is `columns_of(catalog)`."""
    destination, written = writing.destination, [shard.part for shard in shards]
    parts, texts = _as_tfds(shards, catalog) if format == "tfds" else (written, {})
    columns = _write_columns(destination, np.concatenate([shard.labels for shard in shards]), catalog_columns)
    tables = _write_tables(destination, catalog)
    texts[manifest.FILE] = Manifest(
        container=format,
        records=catalog.length,
        fingerprint=fingerprint,
        fields={name: kind for shard in shards for name, kind in shard.fields.items()},
        class_names=list(catalog.class_names),
        group_names=list(catalog.group_names),
        splits={name: [[span.start, span.stop] for span in spans] for name, spans in catalog.splits.items()},
        columns=columns,
        shards=parts,
        tables=tables,
        about=dict(catalog.about),
    ).to_json()
    names = {old: new.file for old, new in zip(written, parts, strict=True)}
    writing.publish(names | {part: part.file for part in (*columns.values(), *tables.values())}, texts)


def _as_tfds(shards: Sequence[Receipt], catalog: Catalog) -> tuple[list[Part], dict[str, str]]:
    schema: Schema = {}
    start, names = 0, []
    rest = "other" if catalog.splits else "train"  # Beside named splits, a record in none is not for training.
    for shard in shards:
        tfds.merge(schema, shard.tfds_schema, shard.part.file)
        names.append(next((n for n, spans in catalog.splits.items() if any(start in s for s in spans)), rest))
        start += shard.part.records
    return tfds.describe([shard.part for shard in shards], names, schema, catalog.class_names)


def _write_tables(destination: Destination, catalog: Catalog) -> dict[str, Part]:
    tables = {}
    for name, data in catalog.tables().items():
        with destination.temporary() as temporary:
            temporary.write_bytes(data)
            tables[name] = destination.stage(temporary, f"table_{name}", "bin", 1)
    if catalog.group_arrays and (groups := catalog.column("groups")) is not None:
        for kind in catalog.group_arrays:
            name = group_arrays.PREFIX + kind
            with destination.temporary() as temporary:
                with temporary.open("wb") as file:
                    group_arrays.write(file, _arrays(catalog, kind, groups))
                tables[name] = destination.stage(temporary, f"table_{name}", "bin", 1)
    return tables


def _arrays(catalog: Catalog, kind: str, groups: Array) -> Iterator[Array | None]:
    """Yields each group's array, from group 0. The records are usable without them, so damage only causes a warning."""
    for group, count in enumerate(np.bincount(groups).tolist()):
        try:
            yield catalog.group_array(kind, group) if count else None
        except DataError as error:
            warn(error.where, f"{error.cause}, so its {kind} are not converted.")
            yield None


def _write_columns(
    destination: Destination, labels: Array, catalog_columns: Mapping[str, Array | None]
) -> dict[str, Part]:
    columns = {}
    for name, values in {"labels": labels if (labels >= 0).any() else None, **catalog_columns}.items():
        if values is not None:
            with destination.temporary() as temporary:
                with temporary.open("wb") as file:
                    np.save(file, values, allow_pickle=False)
                columns[name] = destination.stage(temporary, manifest.column_stem(name), "npy", len(values))
    return columns
