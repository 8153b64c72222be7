"""`vg.check` and `viewgrain check`: it verifies files and records, and then runs the other checks."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from viewgrain import inputs
from viewgrain.checks import cameras, labels, strays
from viewgrain.checks.annotations import Annotations
from viewgrain.core.errors import DataError, UnsafeToRead, plain_text
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.raster import Raster
from viewgrain.core.view import View
from viewgrain.grain_sources.detection.account import concerns
from viewgrain.grain_sources.layouts.pictures.pictures import LeftOut
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import Rewritten
from viewgrain.meshes.mesh import Mesh
from viewgrain.pipeline.order.usual import Oddity, Usual
from viewgrain.processes.machine import usable_cores

_RECORDS_PER_TASK, _TASKS_PER_ROUND = 16, 256
_PEERS = 256


class Strict(Rewritten):
    """Raises for a record that lacks a field which most of its split have, or holds it in another type."""

    def __init__(self, inner: Source, usual: Usual) -> None:
        super().__init__(inner)
        self._usual = usual

    def read(self, index: int) -> View:
        view = self.inner.read(index)
        if faults := [fault for fault in self._usual.faults(index, view) if not self._is_declared(index, fault)]:
            view.verify()  # A damaged file says more than the type that it seems to have.
            raise self._usual.error(index, view, faults)
        return view

    def _is_declared(self, index: int, fault: Oddity) -> bool:
        """A catalog's `has_mask` says that only some records are meant to have a `mask`."""
        has = self.catalog.column(f"has_{fault.path[0]}", np.array([index])) if fault.path else None
        return has is not None and not has[0] and not fault.is_of_type


def check(source: Any, **options: Any) -> bool:
    """Prints what `viewgrain check` prints, and returns whether everything passed.

    It decodes every record, verifies checksums, lists the bad records, and tests the labels, boxes, masks and cameras.

    >>> import numpy as np
    >>> vg.check([{"image": np.zeros((48, 64, 3), np.uint8)}] * 10)
    All 10 records are good.
    True

    Args:
        source: A path, a source, or any sequence of views or dicts, such as a `datasets.Dataset` or a Grain dataset.
            Dicts are typed as a transform would type them.
        **options: Options of `vg.open`, such as `split` or `axes`.
    """
    return report(inputs.examined(source, options))


def report(source: Source) -> bool:
    """Prints each bad file and record, a summary, and verdicts on labels and cameras. Returns whether all passed."""
    files = left_out = records = 0
    is_safe = True
    for error in (error for check in source.catalog.diagnostics.checks for error in check()):
        files, left_out = (files, left_out + 1) if isinstance(error, LeftOut) else (files + 1, left_out)
        is_safe = is_safe and not isinstance(error, UnsafeToRead)
        print(error)
    if not is_safe:
        print("The records were not read, since that could crash.")
        return False
    usual = Usual(source, peers=_PEERS)
    strict, annotated = Strict(source, usual), Annotations(source)
    with tqdm(total=len(source), unit=" records", desc="Checking", leave=False, disable=None) as bar:
        for count, errors in _checked(strict, annotated):
            records += len(errors)
            for index, error in errors:
                is_numbered = re.match(rf"record {index}\b", error.where)
                bar.write(str(error) if is_numbered else f"record {index}: {error}", file=sys.stdout)
            bar.update(count)
    try:
        first = dict(usual.example().fields)
    except DataError:
        first = {}
    has_mesh = isinstance(first.get("mesh"), Mesh)
    for oddity in () if has_mesh else labels.oddities(source):
        print(plain_text(f"Labels: {oddity}"))
    objects_fit = annotated.report()
    account = source.catalog.account
    wrong_unit = account and account["depth"]  # Unlike the doubts, this is certain.
    doubts = [*concerns(account), *filter(None, [wrong_unit])] if account else []
    if account and sum(isinstance(field, Raster | Camera) for field in first.values()) == 1:
        doubts += strays.oddities(source)
    doubts += strays.undecoded(first)
    for doubt in doubts:
        print(plain_text(f"Files: {doubt}"))
    verdict = "decode, but they may not be the whole dataset, or may be misread" if doubts else "are good"
    verdict = verdict if objects_fit else "decode"
    summary = f"{records:,} of {len(source):,} records are bad" if records else f"All {len(source):,} records {verdict}"
    summary += f", and {left_out:,} picture(s) are left out" if left_out else ""
    print(summary + (f", and {files:,} file(s) fail their checksum." if files else "."))
    for message in (damaged := dict.fromkeys(map(str, _damaged_arrays(source)))):
        print(message)
    is_posed = isinstance(first.get("camera"), Camera) and isinstance(first.get("image"), Raster)
    if is_posed and has_mesh:
        from viewgrain.checks import poses  # It imports JAX, which takes longer than many a whole check.

        geometry_fits = poses.report(strict)
    else:
        geometry_fits = not is_posed or cameras.report(strict)
    return geometry_fits and objects_fit and not (files or left_out or records or damaged or wrong_unit)


def _damaged_arrays(source: Source) -> Iterator[DataError]:
    if not (kinds := source.catalog.group_arrays) or (groups := source.groups) is None:
        return
    for group in np.unique(groups).tolist():
        for kind in kinds:
            try:
                source.catalog.group_array(kind, group)
            except DataError as error:
                yield error


def _checked(source: Source, annotated: Annotations) -> Iterator[tuple[int, list[tuple[int, DataError]]]]:
    def check(start: int) -> tuple[int, list[tuple[int, DataError]]]:
        indices, errors = range(start, min(start + _RECORDS_PER_TASK, len(source))), []
        for index in indices:
            try:
                (view := source[index]).verify()
                annotated.examine(index, view)
            except DataError as error:
                errors.append((index, error.with_traceback(None)))
        return len(indices), errors

    starts = range(0, len(source), _RECORDS_PER_TASK)
    with ThreadPoolExecutor(usable_cores()) as pool:
        for first in range(0, len(starts), _TASKS_PER_ROUND):  # `map` would queue every task at once.
            yield from pool.map(check, starts[first : first + _TASKS_PER_ROUND])
