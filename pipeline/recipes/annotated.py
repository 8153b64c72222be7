"""Chooses the records for a task, in a dataset that annotates only some of them for it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

import viewgrain as vg


def _column(source: Any, field: str) -> Any:
    return source.catalog.column(f"has_{field}") if isinstance(source, vg.grain_sources.Source) else None


def is_unannotated(source: Any, field: str) -> bool:
    """Returns whether the catalog says that no record has this field, as in a benchmark's test split."""
    return (has := _column(source, field)) is not None and not has.any()


def records_with(source: Any, fields: Sequence[str]) -> Any:
    """Returns the numbers of the records that have these fields, by the catalog, or None if that is all of them."""
    partial = {name: has for name in fields if (has := _column(source, name)) is not None and not has.all()}
    if not partial:
        return None
    records, what = np.flatnonzero(np.all(list(partial.values()), axis=0)), " and ".join(partial)
    if not len(records):
        raise ValueError(f"None of the source's {len(source):,} records has its {what}. Open another split.")
    notice = f"The recipe uses the {len(records):,} of {len(source):,} records that have their {what}."
    logging.getLogger("viewgrain").warning("%s", " ".join([notice, *source.catalog.diagnostics.notes]))
    return records
