"""The account of a dataset's files: whether `vg.open` read each, skipped it for a reason, or cannot explain it."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError
from viewgrain.core.fields.depth import Depth
from viewgrain.core.splits import WORDS, as_ranges, is_wanted
from viewgrain.grain_sources.detection import split_folders
from viewgrain.grain_sources.detection.ledger import Ledger
from viewgrain.grain_sources.detection.parts import Parts
from viewgrain.grain_sources.detection.remedies import AT_ANY_SIZE, Remedies
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.detection.trees import NothingFits
from viewgrain.grain_sources.detection.unread import UNKNOWN, Unread
from viewgrain.grain_sources.diagnostics import Diagnostics, combined
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.index_cache import Index, pack_text, unpack_text
from viewgrain.grain_sources.files.session import current_session
from viewgrain.grain_sources.layouts.splits import mentioned_splits
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

_USUAL_DEPTH_UNITS = (1, 0.001)
_EIGHT_BITS = ("L", "LA", "P", "RGB", "RGBA")


def opened(request: Request, paths: Sequence[File]) -> tuple[Source, dict[str, Any]]:
    """Returns `paths` as one source, with the account of their files."""
    ledger = Ledger()
    try:
        source = Parts(request, ledger).open(paths)
    except NothingFits as error:
        remedy = Remedies(request, paths, ledger).to_open()
        raise DataError(error.where, error.cause, " ".join(filter(None, [remedy, error.remedy]))) from None
    account = _cached(request, paths, ledger, source) if ledger.stores() else _built(request, paths, ledger, source)
    if splits := as_ranges(account.pop("splits")):
        source = source.amended(splits=splits)
    used = account["used"] + ledger.containers * (not any(tree.claims for tree in ledger.trees.values()))
    return source, account | {
        "layouts": sorted({reading.layout.name for reading in ledger.readings}) or [source.layout],
        "reason": "; ".join(dict.fromkeys(ledger.reasons)),
        "used": used if ledger.lists_files else None,
    }


def _cached(request: Request, paths: Sequence[File], ledger: Ledger, source: Source) -> Any:
    """Returns the account, which is kept until the request or any index behind the source changes."""
    options = {name: value for name, value in request.options.items() if isinstance(value, str | int | float)}
    asked = request.layout, list(request.added), request.root, request.wanted_splits, request.encoding, options
    session = current_session()
    indexes = [each.digest for each in (session.found.values() if session else ()) if isinstance(each, Index)]
    stamp = xxhash.xxh3_64_hexdigest(" ".join([*sorted(indexes), str(len(source))]).encode())
    key = f"files of {paths[0]} {len(paths)} {asked} {AT_ANY_SIZE.get()}"
    index = index_cache.cached(key, stamp, lambda: {"text": pack_text(_built(request, paths, ledger, source))})
    return unpack_text(index["text"])


def _built(request: Request, paths: Sequence[File], ledger: Ledger, source: Source) -> dict[str, Any]:
    used, irrelevant, unexplained = 0, dict[str, dict[Store, Array]](), dict[str, dict[Store, Array]]()
    for store in ledger.stores():
        (_, read), *skipped = ledger.explained(store)
        left = np.delete(np.arange(len(store.names)), np.concatenate([read, *(each for _, each in skipped)]))
        kinds = [(*each, True) for each in skipped]
        kinds += Unread(store, read, left, len(source)).kinds() if len(left) else ()
        used += len(read)
        for kind, positions, is_irrelevant in (each for each in kinds if len(each[1])):
            files = (irrelevant if is_irrelevant else unexplained).setdefault(kind, {})
            files[store] = np.append(files.get(store, positions[:0]), positions)
    remedies = Remedies(request, paths, ledger)
    found = remedies.to_read(source, unread := {kind: unexplained[kind] for kind in unexplained if kind != UNKNOWN})
    said = combined([Diagnostics(tuple(ledger.doubts)), *(each.source.catalog.diagnostics for each in ledger.readings)])
    # A layout that does not list its files may run the user's code, so its records are not sampled here.
    may_sample = bool(ledger.readings) and ledger.lists_files
    # A folder that is itself a split may have been made anew from files that are named for older ones.
    is_a_split = mentioned_splits(f"{posixpath.basename(paths[0])}/{request.root or ''}") in WORDS
    is_undivided = may_sample and not (is_a_split or source.splits or source.group_names)
    return {
        "splits": split_folders.of_records(source) if is_undivided else {},
        "used": used,
        "irrelevant": [_entry(*each) for each in irrelevant.items()],
        "unexplained": [_entry(*each) | found.get(each[0], {"remedy": None}) for each in unexplained.items()],
        "untried": remedies.are_rationed and len(found) < len(unread),
        "doubts": [*said.doubts, *(_unlabelled(source, request.wanted_splits) if may_sample else ())],
        "depth": _eight_bit_depth(ledger.readings[0].source) if may_sample else None,
    }


def _entry(kind: str, files: Mapping[Store, Array]) -> dict[str, Any]:
    store, positions = next(iter(files.items()))
    # The example is the first file with the middle one's ending, and so seldom a lone configuration file.
    alike = store.names.ending_with([store.names[positions.item(len(positions) // 2)][-4:]], positions)
    return {
        "kind": kind,
        "count": sum(map(len, files.values())),
        "example": store.names[positions.item(alike.argmax())],
    }


def _unlabelled(source: Source, wanted: Sequence[str] | None) -> Iterator[str]:
    """Yields a warning if a wanted split has no labels while another has them."""
    labelled = {}
    for name, spans in source.splits.items():
        with contextlib.suppress(DataError, IndexError):
            labelled[name] = any("label" in source.read(i) for i in (spans[0].start, spans[-1].stop - 1))
    bare = [name for name, has_labels in labelled.items() if not has_labels and is_wanted(name, wanted)]
    if bare and any(labelled.values()):
        others = [name for name, has_labels in labelled.items() if has_labels]
        yield f"The split(s) {bare} have no labels, though {others} have. split= chooses."


def _eight_bit_depth(source: Source) -> str | None:
    """Returns a warning if the first record's depth has 8 bits and no scale of its own."""
    with contextlib.suppress(DataError):
        for depth in source.read(0).fields.values():
            if isinstance(depth, Depth) and depth.scale in _USUAL_DEPTH_UNITS and depth.picture().mode in _EIGHT_BITS:
                return (
                    f"Depth such as {depth.origin.rpartition('/')[2]!r} is an 8-bit picture with no unit, so it is not "
                    f"millimetres. A level is read as {depth.scale:g}, and depth_scale= multiplies that."
                )
    return None


def concerns(account: Mapping[str, Any]) -> list[str]:
    """Returns the sentences that warn the user of doubts and of unread files."""
    unread = [
        f"{each['count']:,} {each['kind']} are not read, such as {each['example']!r}"
        + (f": {each['remedy']}" if each["remedy"] else ".")
        for each in account["unexplained"]
        if each["kind"] != UNKNOWN
    ]
    untried = "In a dataset this large, only `viewgrain info` tries the layouts and options that may read them."
    return [*account["doubts"], *unread, *[untried] * account["untried"]]
