"""A destination in a bucket. Each shard is written to the local cache and then uploaded; the manifest goes last."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import xxhash

from viewgrain.conversion.destination import ALONE, Destination, Writer, working_in
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.overlap import overlapped
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.records import manifest
from viewgrain.grain_sources.records.manifest import Part


def destination_at(target: File, inputs: Iterable[str], writer: Writer = ALONE) -> Destination:
    """Returns the destination for `target`. Raises if it is inside one of `inputs`, the paths being read."""
    for path in inputs:
        if Path(path).resolve() in Path(target).resolve().parents:
            raise ValueError(f"The destination {target} is inside the dataset being read. Choose a folder outside it.")
    return Bucket(target, writer) if isinstance(target, Url) else Destination(target, writer)


class Bucket(Destination):
    target: Url

    def __init__(self, target: Url, writer: Writer = ALONE) -> None:
        if target.is_web:
            raise ValueError("A web server cannot be written to. Give a folder, or a gs:// or s3:// address.")
        staging = index_cache.folder() / "uploads" / (xxhash.xxh3_64_hexdigest(os.fsencode(target)) + writer.suffix)
        self.target, self.work, self.writer = target, staging / manifest.UNFINISHED, writer

    @contextlib.contextmanager
    def writing(self, overwrite: bool) -> Iterator[None]:
        """Marks the destination as unfinished, which also proves early that it can be listed and written."""
        self.is_replacing(overwrite)
        unfinished = self.target.child(manifest.UNFINISHED)
        unfinished.children()
        with working_in(self.work, False):
            unfinished.child("begun").write(io.BytesIO())
            try:
                yield
            except BaseException:
                with contextlib.suppress(OSError):
                    if unfinished.children() == ["begun"]:  # No shard was finished, so there is nothing to resume.
                        unfinished.child("begun").remove()
                raise
            finally:
                shutil.rmtree(self.work.parent, ignore_errors=True)
        if not self.writer.number:
            list(overlapped(Url.remove, map(unfinished.child, unfinished.children())))

    def temporary(self) -> contextlib.AbstractContextManager[Path]:
        self.work.mkdir(parents=True, exist_ok=True)  # A cluster's worker then needs no shared folder.
        return super().temporary()

    def _is_in_use(self, name: str) -> bool:
        """Writing an object again gives it a new version, which an open source refuses even if the bytes are equal."""
        return self.is_growing and self.target.child(name).is_file()

    def _upload(self, present: str, final: str) -> None:
        if not self._is_in_use(final):
            with (self.work / present).open("rb") as file:
                self.target.child(final).write(file)
        (self.work / present).unlink()

    def accept(self, part: Part, receipt: str, text: str) -> None:
        self._upload(part.file, part.file)
        super().accept(part, receipt, text)

    def leave(self, name: str, data: bytes) -> None:
        self.target.child(f"{manifest.UNFINISHED}/{name}").write(io.BytesIO(data))

    def discard_unfinished(self) -> None:
        unfinished = self.target.child(manifest.UNFINISHED)
        list(
            overlapped(Url.remove, [unfinished.child(name) for name in unfinished.children() if name.endswith(".json")])
        )

    def has_arrived(self, part: Part) -> bool:
        return True

    def has(self, part: Part) -> bool:
        file = self.target.child(part.file)
        return file.is_file() and file.size == part.bytes  # An object appears whole or not at all.

    def publish(self, files: Mapping[str, str], texts: Mapping[str, str]) -> None:
        def place(present: str) -> None:
            if (self.work / present).exists():
                self._upload(present, files[present])
            elif present != files[present] and not self._is_in_use(files[present]):
                self.target.child(present).copy_to(self.target.child(files[present]))

        was_tfds = self.is_tfds()
        list(overlapped(place, files))
        for name in sorted(texts, key=lambda name: name == manifest.FILE):
            self.target.child(name).write(io.BytesIO(texts[name].encode(errors="surrogateescape")))
        list(overlapped(Url.remove, map(self.target.child, self.outdated(files, texts, was_tfds))))
