"""Keeps held-out records out of training, and training records out of evaluation, where no split was named."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.limits import ENDLESS
from viewgrain.core.runs import Runs
from viewgrain.core.splits import for_training, inside, roles
from viewgrain.grain_sources import tracing
from viewgrain.grain_sources.catalog import spans_of


class HeldOut:
    """Knows which of a stream's records are for training, if that matters."""

    def __init__(self, records: Any) -> None:
        self._source = tracing.traced(records)
        self._is_training = roles(self._source)

    def training_order(self, order: Array | None) -> Array | Runs | None:
        """Returns the training records among those of an epoch, or `order` itself if all are. None stands for all."""
        if self._is_training is None:
            return order
        kept = self._is_training if order is None else self._is_training[order]
        if not kept.any():
            raise ValueError(
                f"Every chosen record is held out from training. They are among {_counts(self._source)}. "
                "Pass train=False to evaluate, or name a split with vg.open(..., split=)."
            )
        return order if kept.all() else Runs.of_spans(spans_of(kept)) if order is None else order[kept]

    def notice(self) -> str:
        named = " and ".join(map(repr, for_training(self._source.splits))) or "what the held-out splits leave"
        count = np.count_nonzero(cast(Array, self._is_training))
        return (
            f"Training draws only from {named}: {count:,} of {len(self._source):,} records. The "
            f"source has {_counts(self._source)}. Pass split= to vg.open to choose, or split='all' for everything."
        )

    def refusal_to_evaluate(self, order: Any) -> str | None:
        """Says why a pass over the records in `order`, by default all, is no evaluation, if it is none."""
        if self._is_training is None or not self._is_training[slice(None) if order is None else order].any():
            return None
        return f"This pass would evaluate on training records. {_remedy(self._source)}"


def require_named_splits(dataset: Any) -> None:
    """Raises if one of Grain's own datasets, which draws from every record, may train on held-out ones."""
    for source in tracing.sources(dataset, behind_streams=False):
        if (is_training := roles(source)) is None or is_training.all():
            continue
        if is_training.any():
            raise ValueError(f"These batches would mix training and held-out records. {_remedy(source)}")
        if len(dataset) >= ENDLESS:
            raise ValueError(f"These endless batches would train on held-out records. {_remedy(source)}")


def _remedy(source: Any) -> str:
    return (
        f"The source has {_counts(source)}. Name one with vg.open(..., split=), or pass split='all' if every record is "
        "meant."
    )


def _counts(source: Any) -> str:
    splits = source.splits
    counts = (f"{name!r} ({inside(splits, [name], len(source)).sum():,})" for name in list(splits)[:12])
    return f"the splits {', '.join(counts)}" if splits else "records that are in no split"
