"""`viewgrain info`: describes a dataset, as text or JSON."""

from __future__ import annotations

from typing import Any

import numpy as np

from viewgrain.checks.annotations import class_mask
from viewgrain.core.errors import DataError, plain_text
from viewgrain.core.fields.clip import Clip
from viewgrain.core.fields.instances import Instances
from viewgrain.core.fields.raster import Raster
from viewgrain.core.serialising import type_name
from viewgrain.core.view import View
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.source import Source, spread

_SAMPLES = 32


def describe(source: Source) -> dict[str, Any]:
    """Returns facts about a source. Shapes come from a few records' headers, with None for an axis that varies."""
    seen: dict[str, dict[str, list[list[int]]]] = {}
    failures, views = [], []
    for index in spread(len(source), _SAMPLES):
        try:
            view = source[index]
            shapes = {k: getattr(v, "shape", v.size if isinstance(v, Raster) else ()) for k, v in view.items()}
        except DataError as error:  # One bad record should not prevent the description.
            failures.append(error)
            continue
        views.append(view)
        for name, value in view.items():
            seen.setdefault(name, {}).setdefault(_type(value), []).append(list(shapes[name]))
    fields = {name: _usual(shapes_by_type) for name, shapes_by_type in seen.items()}
    if failures and not fields:
        raise failures[0]
    groups, about = source.groups, source.catalog.about
    # A layout for several published datasets says under its own name which one this is.
    dataset = next((about[name] for name in registry.built_in() if isinstance(about.get(name), str)), None)
    return {
        "layout": source.layout,
        "records": len(source),
        "fields": fields,
        "class_names": list(source.class_names),
        "splits": {name: sum(map(len, spans)) for name, spans in source.splits.items()},
        "groups": None if groups is None else len(np.unique(groups)),
        "fingerprint": source.fingerprint,
        "account": source.catalog.account,
        "notes": [
            *source.catalog.diagnostics.notes,
            *(f"{error} `viewgrain check` lists all bad records." for error in failures[:1]),
        ],
        **_annotations(source, views),
    } | ({"dataset": dataset, "background_slots": source.background_slots} if dataset else {})


def _annotations(source: Source, views: list[View]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if found := [objects for view in views if isinstance(objects := view.fields.get("instances"), Instances)]:
        parts = {
            "boxes": True,
            "masks": any(objects.has_masks for objects in found),
            "keypoints": any(objects.keypoints is not None for objects in found),
            "crowds": any(objects.is_crowd.any() for objects in found),
        }
        facts["objects"] = {"sampled_records": len(found), "total": sum(map(len, found)), "most": max(map(len, found))}
        facts["objects"]["with"] = [name for name, is_present in parts.items() if is_present]
    if mask := next(filter(None, (class_mask(view, source) for view in views)), None):
        has_mask = source.catalog.column("has_mask")
        facts["class_masks"] = {
            "records": len(source) if has_mask is None else int(has_mask.sum()),
            "ignored": mask.fill,
        }
    return facts


def _usual(shapes_by_type: dict[str, list[list[int]]]) -> dict[str, Any]:
    kind, shapes = max(shapes_by_type.items(), key=lambda each: len(each[1]))
    return {"type": kind, "shape": [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=False)]}


def _type(value: Any) -> str:
    return f"clip of {type_name(value[0])}" if isinstance(value, Clip) else type_name(value)


def to_text(facts: dict[str, Any]) -> str:
    account = facts["account"]
    rows = [
        ("layout", facts["layout"]),
        *([("because", account["reason"])] if account else []),
        ("records", f"{facts['records']:,}"),
    ]
    if "dataset" in facts:
        rows.append(("dataset", f"{facts['dataset']}, with {facts['background_slots']} background slot(s)"))
    for name, field in facts["fields"].items():
        shape = " x ".join("varying" if side is None else str(side) for side in field["shape"])
        rows.append(("field", f"{name}: {field['type']}{shape and ', '}{shape}"))
    if names := facts["class_names"]:
        rows.append(("classes", f"{len(names):,} ({', '.join(names[:4])}{', ...' if names[4:] else ''})"))
    if objects := facts.get("objects"):
        counts = "{total:,} in {sampled_records} sampled records, at most {most:,} in one".format_map(objects)
        rows.append(("objects", f"{counts}, with {', '.join(objects['with'])}"))
    if masks := facts.get("class_masks"):
        rows.append(("masks", "class numbers for {records:,} records; {ignored} is ignored".format_map(masks)))
    rows += [("split", f"{name}: {count:,}") for name, count in facts["splits"].items()]
    if facts["groups"]:
        rows.append(("groups", f"{facts['groups']:,}"))
    rows += _account_rows(account) if account else []
    rows += [("note", note) for note in facts["notes"]]
    return "\n".join(plain_text(f"{title:8} {text}") for title, text in rows)


def _account_rows(account: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [
        ("files", "the layout does not say which it reads" if account["used"] is None else f"{account['used']:,} used")
    ]
    for each in account["irrelevant"]:
        rows.append(("files", f"{each['count']:,} passed over, such as {each['example']!r}: {each['kind']}"))
    for each in account["unexplained"]:
        remedy = f": {each['remedy']}" if each["remedy"] else ""
        rows.append(("files", f"{each['count']:,} unexplained {each['kind']}, such as {each['example']!r}{remedy}"))
    return rows + [("doubt", text) for text in filter(None, [*account["doubts"], account["depth"]])]
