"""Warns at the start if an order will read a dataset's row groups many times per epoch."""

from __future__ import annotations

from typing import Any

from viewgrain.core.arrays import Array
from viewgrain.grain_sources.records import row_groups
from viewgrain.pipeline.loading.progress import warn_once
from viewgrain.pipeline.order.orders import Order
from viewgrain.pipeline.order.stream import Stream

_MANY_TIMES = 3


def check(dataset: Any, rows: Array) -> None:
    """Checks every stream behind `dataset`. `rows` are this host's rows of a batch."""
    for parent in dataset.parents:
        check(parent, rows)
    if not (isinstance(dataset, Stream) and dataset.train and (cost := row_groups.cost(dataset.records))):
        return
    at_a_time = dataset.order.open_shards(rows) if isinstance(dataset.order, Order) else None
    wanted = cost.total_bytes if at_a_time is None else min(cost.total_bytes, at_a_time * cost.group_bytes)
    if (times := cost.group_rows * (1 - row_groups.capacity(cost.group_bytes) / wanted)) < _MANY_TIMES:
        return
    order, remedy = "A global shuffle", "Wrap the dataset in vg.shard_local, which reads a few row groups at a time"
    if at_a_time is not None:
        order, remedy = "This shard-local order", "Give vg.shard_local fewer lanes or a smaller window"
    warn_once(
        f"{order} will read the data about {times:,.0f} times an epoch, since each record costs a row group of "
        f"{cost.group_rows:,}, and {wanted / 1e9:,.1f} GB of them do not fit {row_groups.VARIABLE}. {remedy}; or "
        "run vg.convert once, and then any order is cheap."
    )
