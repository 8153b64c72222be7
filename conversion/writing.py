"""The resumable writer behind `vg.convert` and `vg.precompute`.

Each finished shard gets a receipt, which is all that later runs and other hosts know of it. The old dataset, if any,
stays valid until the new manifest replaces it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Container, Iterator, Mapping

from viewgrain.conversion import tfds
from viewgrain.conversion.destination import Destination, unchanged, unfinished
from viewgrain.conversion.lease import Lease
from viewgrain.conversion.shards import Receipt, read_receipt
from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.records.manifest import Part

_RECEIPT = re.compile(r"shard-(\d+)(?:\.(\d+))?\.json", re.ASCII)


class Writing:
    """One host's hold on a destination. `writing_to` makes it."""

    def __init__(self, destination: Destination, lease: Lease) -> None:
        self.destination, self.lease = destination, lease
        self._old_manifest = unchanged(destination.target.child(manifest.FILE))

    def _names(self) -> list[str]:
        return self.destination.target.child(manifest.UNFINISHED).children()

    def receipts(self, numbers: Container[int]) -> dict[int, Receipt]:
        """Returns the receipts that these shards have. If several hosts left one, the lowest host's counts."""
        matches = filter(None, map(_RECEIPT.fullmatch, self._names()))
        found = sorted((int(each[2] or 0), int(each[1]), each[0]) for each in matches if int(each[1]) in numbers)[::-1]
        target = self.destination.target
        receipts = target.overlapped(read_receipt, (target.child(unfinished(name)) for *_, name in found))
        return {number: receipt for (_, number, _), receipt in zip(found, receipts, strict=True) if receipt}

    def keep(self, number: int, receipt: Receipt) -> None:
        """Records that a shard is finished."""
        self.lease.check(roughly=True)
        name = self.destination.host.own(f"shard-{number:05d}") + ".json"
        self.destination.write(unfinished(name), receipt.to_json())

    def discard(self) -> None:
        """Removes what earlier runs left, so that none of it is used, even if this run is killed too."""
        self.destination.remove(unfinished(name) for name in self._names() if "-" in name)

    def publish(self, parts: Mapping[Part, str], texts: Mapping[str, str]) -> None:
        """Gives staged files their final names, then writes `texts`, the manifest last.

        Only then does it remove the files of a dataset that it replaces.
        """
        destination, target = self.destination, self.destination.target
        was_tfds = any(name.startswith("viewgrain-") for name in target.children())
        self.lease.check()
        list(target.overlapped(lambda part: destination.place(part, parts[part]), parts))
        for name in sorted(texts, key=lambda name: name == manifest.FILE):
            self.lease.check()
            # Should this process stall just here, the condition keeps it from replacing its successor's manifest.
            condition = self._old_manifest if name == manifest.FILE else {}
            try:
                destination.write(name, texts[name].encode(errors="surrogateescape"), **condition)
            except FileExistsError:
                raise DataError(target, "another conversion finished first", "Choose another folder.") from None
        others = set(target.children()) - {*parts.values(), *texts}
        if destination.is_growing:
            others &= {part.file for part in parts}  # A bucket renames by copying, which leaves the first name behind.
        outdated = [name for name in others if manifest.is_own_file(name) or (was_tfds and name in tfds.METADATA_FILES)]
        if self.lease.own_file():
            destination.remove(outdated)


@contextlib.contextmanager
def writing_to(destination: Destination, overwrite: bool) -> Iterator[Writing]:
    """Checks the destination, and holds it during the block. A failure leaves only what another run can use."""
    target, lease = destination.target, Lease(destination)
    _is_replacing(target, overwrite)
    with lease.held():
        destination.remove_temporaries()
        writing = Writing(destination, lease)
        is_replacing = _is_replacing(target, overwrite)  # Whoever had the lease may just have published.
        try:
            yield writing
        except BaseException as error:
            is_spoilt = is_replacing and isinstance(error, DataError)
            is_useless = target.is_local and (is_spoilt or not any(destination.work.glob("shard-*.json")))
            if is_useless and destination.host.total == 1 and lease.own_file():
                destination.clear()
            raise
        finally:
            destination.remove_temporaries()
        if not destination.host.number and lease.own_file():
            destination.clear()


def _is_replacing(target: File, overwrite: bool) -> bool:
    """Returns whether there is a dataset to replace. Raises if the folder holds files that we did not write."""
    if not (target.is_folder() or target.is_file() or os.path.exists(target)):
        return False
    if target.is_folder():
        if manifest.is_converted(target):
            if not overwrite:
                raise DataError(target, "a dataset is already here", "Pass overwrite=True (--overwrite) to replace it.")
            return True
        names = set(target.children()) - {manifest.UNFINISHED, "lost+found", ".DS_Store"}
        if target.child(manifest.UNFINISHED).is_folder():
            names -= set(tfds.METADATA_FILES)
        if all(map(manifest.is_own_file, names)):
            return False
    raise DataError(target, "it exists and is not a converted dataset", "Choose a new or empty folder.")
