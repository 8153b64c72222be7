"""Labels that make no sense as classes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.core.splits import with_training
from viewgrain.grain_sources.source import Source


def oddities(source: Source) -> Iterator[str]:
    """Yields a sentence for each sign that the labels are not classes, or are incomplete."""
    try:
        labels = source.labels
    except DataError:  # The bad record has been listed.
        return
    if labels is None or len(known := labels[labels >= 0]) < 2:
        return
    classes = np.unique(known)
    if len(known) < len(labels):
        yield f"{len(labels) - len(known):,} of {len(labels):,} records have no label."
    if len(classes) == 1:
        yield "every record has the same class."
    elif len(classes) > 0.9 * len(known):
        yield f"{len(classes):,} classes for {len(known):,} records is one class a record. They may be ids or text."
    elif classes[-1] > 1000 * len(classes):
        yield f"only {len(classes):,} of the numbers up to {classes[-1]:,} occur. They may be ids."
    elif len(classes) < len(source.class_names):
        unused = np.setdiff1d(np.arange(len(source.class_names)), classes)
        yield f"{len(unused):,} class(es) have no record, such as {source.class_names[unused[0]]!r}."
    in_split = {
        name: set(np.concatenate([labels[span.start : span.stop] for span in spans]).tolist()) - {-1}
        for name, spans in source.splits.items()
        if spans
    }
    trained = set().union(*(in_split[name] for name in with_training(in_split)))
    for name, found in in_split.items() if trained else ():
        if unseen := found - trained:
            yield f"{len(unseen):,} class(es) of the split {name!r} never occur in training."
