"""Keeps held-out records out of training, and training records out of evaluation, where no split was named."""

from __future__ import annotations

from typing import Any

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.runs import Runs
from viewgrain.core.splits import for_training, inside
from viewgrain.grain_sources.catalog import spans_of


def training_order(order: Array | None, source: Any, is_training: Array) -> Array | Runs:
    """Returns the training records among those of an epoch. An `order` of None stands for all."""
    if order is None:
        return Runs.of_spans(spans_of(is_training))
    if not is_training[order].any():
        raise ValueError(
            f"Every chosen record is held out from training: the source has the splits {_counts(source)}. "
            "Pass train=False to evaluate, or name a split with vg.open(..., split=)."
        )
    return np.asarray(order[is_training[order]])


def notice(source: Any, is_training: Array) -> str:
    named = " and ".join(map(repr, for_training(source.splits))) or "what the held-out splits leave"
    return (
        f"Training draws only from {named}: {is_training.sum():,} of {len(source):,} records. The source "
        f"has the splits {_counts(source)}. Pass split= to vg.open to choose, or split='all' to train on everything."
    )


def blended_evaluation(source: Any) -> ValueError:
    return ValueError(
        f"This pass would evaluate on training records: the source has the splits {_counts(source)}. Name one with "
        "vg.open(..., split=), or pass split='all' if every record is meant."
    )


def _counts(source: Any) -> str:
    splits = source.splits
    return ", ".join(f"{name!r} ({inside(splits, [name], len(source)).sum():,})" for name in list(splits)[:12])
