"""Chooses the records for a task, in a dataset that annotates only some of them for it."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

import viewgrain as vg


def records_with(source: Any, column: str) -> Any:
    """Returns the numbers of the records for which the catalog's `column` is true, or None if that is all of them."""
    has = source.catalog.column(column) if isinstance(source, vg.grain_sources.Source) else None
    if has is None or has.all():
        return None
    what = column.removeprefix("has_")
    if not has.any():
        raise ValueError(f"None of the source's {len(has):,} records has its {what}. Open another split.")
    message = "The recipe uses the %s of %s records that have their %s."
    logging.getLogger("viewgrain").warning(message, f"{has.sum():,}", f"{len(has):,}", what)
    return np.flatnonzero(has)
