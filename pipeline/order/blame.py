"""Tells a bad record from a mistake in the program, when the steps fail on a record or give it other fields.

It is an experiment. The steps run on a usual record, and then on that record with the odd one's field. Only if that
changes the outcome is the odd record to blame. So no step has to say what it needs.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from viewgrain.core.errors import DataError
from viewgrain.core.numbering import SeenEnough, Watcher, watched
from viewgrain.grain_sources.files.retries import retrying
from viewgrain.pipeline.order.usual import Oddity, Usual, with_oddity

_FAILED = object()


class _Suspect(NamedTuple):
    usual: Usual
    record: int
    sample: Any
    contrasts: list[tuple[int, list[Oddity]]]


def may_be_a_records_fault(error: Exception) -> bool:
    """Returns whether `error` is worth an experiment, as is a step's `DataError` about a numbered record's field."""
    if isinstance(error, DataError):
        return bool(re.fullmatch(r"record \d+ \(.*\)", error.where))
    return not isinstance(error, OSError | MemoryError)


def odd_record(
    run: Callable[[], object], usuals: Sequence[Usual], *, has_failed: bool, has_partners: bool
) -> DataError | None:
    """Returns an error for the record that makes `run` fail, or return something unusual, if one does.

    Args:
        run: Loads one element, and returns what there is to compare.
        usuals: What is known of the sources that it may read.
        has_failed: Whether it has raised an error.
        has_partners: Whether it may read more than one record.
    """
    known = {id(usual.source): usual for usual in usuals}
    suspects: dict[tuple[int, int], _Suspect] = {}

    def look(source: Any, record: int, sample: Any) -> Any:
        usual = known.get(id(source)) or known.setdefault(id(source), Usual(source))
        if contrasts := usual.contrasts(record, sample, has_failed):
            suspects[id(source), record] = _Suspect(usual, record, sample, contrasts)
        if not has_partners:
            raise SeenEnough
        return sample

    def outcome(attempt: int, odd: _Suspect | None = None, oddities: Sequence[Oddity] = ()) -> object:
        def swap(source: Any, record: int, sample: Any) -> Any:
            if has_partners and (id(source), record) not in suspects:  # The failure may have come before this read.
                look(source, record, sample)
            if (suspect := suspects.get((id(source), record))) is None:
                return sample
            other = source[_contrast(suspect, attempt)[0]]
            for oddity in oddities if suspect is odd else ():
                other = with_oddity(other, sample, oddity.path)
            return other

        return _outcome(run, swap)

    _outcome(run, look, only_reads=True)
    for attempt in range(max((len(suspect.contrasts) for suspect in suspects.values()), default=0)):
        if (expected := outcome(attempt)) is _FAILED:  # The program is at fault, or this other record is bad too.
            continue
        for suspect in list(suspects.values()):
            oddities = _contrast(suspect, attempt)[1]
            for some in [*([each] for each in oddities), *([oddities] if oddities[1:] else [])]:
                # After a failure a suspect may merely lack a rare field, which changes the result of any record.
                must_fit = not has_failed or all(each.is_of_type for each in some)
                if (found := outcome(attempt, suspect, some)) is _FAILED or (must_fit and found != expected):
                    return suspect.usual.error(suspect.record, suspect.sample, some)
        break
    return None


def _contrast(suspect: _Suspect, attempt: int) -> tuple[int, list[Oddity]]:
    return suspect.contrasts[attempt % len(suspect.contrasts)]


def _outcome(run: Callable[[], object], watcher: Watcher, only_reads: bool = False) -> object:
    try:
        with watched(watcher, only_reads), contextlib.suppress(SeenEnough):
            return retrying(run)
    except (OSError, MemoryError):  # These say nothing of the record, and must not decide the verdict.
        raise
    except Exception:  # noqa: BLE001 (A user's step may raise anything.)
        return _FAILED
    return None
