"""A destination in a bucket. Each shard is uploaded once it is whole, and the manifest last."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import xxhash

from viewgrain.conversion import tfds
from viewgrain.grain_sources.files import index_cache, urls
from viewgrain.grain_sources.files.clients import Client
from viewgrain.grain_sources.files.urls import Url
from viewgrain.grain_sources.records import manifest


def staging(destination: Url) -> Path:
    """The local folder in which shards are made."""
    return index_cache.folder() / "uploads" / xxhash.xxh3_64_hexdigest(os.fsencode(destination))


@contextlib.contextmanager
def begun(destination: Url, folder: Path) -> Iterator[None]:
    """Marks the destination as unfinished, which also proves early that it can be written."""
    write(note(destination, "begun"), b"")
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            if destination.child(manifest.UNFINISHED).children() == ["begun"]:  # There is nothing to go on from.
                _remove(note(destination, "begun"))
        raise
    finally:
        shutil.rmtree(folder.parent, ignore_errors=True)
    _remove(*(note(destination, name) for name in destination.child(manifest.UNFINISHED).children()))


def note(destination: Url, name: str) -> Url:
    return destination.child(f"{manifest.UNFINISHED}/{name}")


def write(url: Url, data: bytes) -> None:
    url.attempt(lambda client: client.fs.pipe_file(str(url), data))


def move_up(file: Path, destination: Url, name: str | None = None) -> None:
    url = destination.child(name or file.name)
    url.attempt(lambda client: client.fs.put_file(str(file), str(url)))
    file.unlink()


def _remove(*files: Url) -> None:
    def remove(url: Url) -> None:
        def request(client: Client) -> None:
            with contextlib.suppress(FileNotFoundError):  # An earlier try may have got through.
                client.fs.rm_file(str(url))

        url.attempt(request)

    list(urls.overlapped(remove, files))


def publish(destination: Url, folder: Path, files: Mapping[str, str], texts: Mapping[str, str]) -> None:
    """As `destination.publish`. Those of `files` that are not in `folder` were uploaded under their present names."""

    def place(present: str) -> None:
        old, new = destination.child(present), destination.child(files[present])
        if (folder / present).exists():
            move_up(folder / present, destination, files[present])
        elif old != new:
            new.attempt(lambda client: client.fs.cp_file(str(old), str(new)))

    was_tfds = any(name.startswith("viewgrain-") for name in destination.children())
    list(urls.overlapped(place, files))
    for name in sorted(texts, key=lambda name: name == manifest.FILE):
        write(destination.child(name), texts[name].encode(errors="surrogateescape"))
    others = set(destination.children()) - {*files.values(), *texts}
    outdated = [name for name in others if manifest.is_own_file(name) or (was_tfds and name in tfds.METADATA_FILES)]
    _remove(*map(destination.child, outdated))
