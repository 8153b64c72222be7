"""Lists the images of an imagewise split, whether its files are loose or in shards."""

from __future__ import annotations

import collections
import functools
import operator
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from viewgrain.core.errors import DataError
from viewgrain.core.text import parse_json
from viewgrain.grain_sources.layouts.blame import blaming
from viewgrain.grain_sources.layouts.bop import keys, scenewise, shards
from viewgrain.grain_sources.layouts.bop.indexer import Entry, Indexer, ListedImage
from viewgrain.grain_sources.layouts.bop.keys import KeyedImage
from viewgrain.grain_sources.layouts.bop.tables import ABSENT
from viewgrain.grain_sources.layouts.bop.tree import Split
from viewgrain.grain_sources.layouts.text import is_paperwork
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.tar import unclosed_warning

_SHARD_LIST = "key_to_shard.json"
_IMAGES_AT_ONCE = 128


class _Batch(NamedTuple):
    """Images whose annotations have been fetched."""

    store: Store
    images: Sequence[KeyedImage]
    texts: dict[int, bytes]
    shard: int | None = None
    """The shard's position in the dataset's store, if `store` is a shard."""
    unread: Sequence[str] = ()


def _fetched(store: Store, images: Sequence[KeyedImage]) -> _Batch:
    wanted = (image.files[kind] for image in images for kind in keys.ANNOTATIONS if kind in image.files)
    return _Batch(
        store, images, {position: store.read_at(position) for position in sorted(wanted, key=store.storage_order)}
    )


class Lister:
    def __init__(self, indexer: Indexer, name: str, split: Split) -> None:
        self._indexer, self._members, self._store = indexer, indexer.members, indexer.members.store
        self._name, self._split = name, split
        self._xyz = functools.cache(lambda scene: scenewise.xyz_files(self._store, split.folder, f"{scene:06d}/"))

    def images(self) -> Iterator[ListedImage]:
        """Yields the split's images in storage order."""
        self._warn_of_absent_shards()
        found_in: dict[tuple[int, int], str] = {}
        unannotated, unclosed = list[str](), list[Store]()
        for batch in self._in_shards() if self._split.shards else self._loose():
            for name in batch.unread:
                self._indexer.count("file(s) in shards are of no BOP image, such as {}.", name)
            unclosed += [top] if isinstance(top := batch.store.top, shards.Shard) and top.is_unclosed else []
            if not batch.images:
                self._indexer.count("shard(s) have no image, such as {}. Download them again.", batch.store.path)
            for image in batch.images:
                if earlier := found_in.get((image.scene, image.number)):
                    cause = f"{self._name} already has this image, in {earlier}"
                    raise DataError(batch.store.where(image.key), cause, "Remove one, or give each split a folder.")
                found_in[image.scene, image.number] = batch.store.path
                if "gt" not in image.files:
                    unannotated.append(image.key)
                yield self._listed(batch, image)
        if warning := unclosed_warning(unclosed):
            self._indexer.add_warning(warning)
        if not self._split.shards and self._name in shards.by_split(self._store):
            self._indexer.add_warning(
                f"{self._name} has shards too, but only its {len(found_in):,} loose image(s) are read."
            )
        if 0 < len(unannotated) < len(found_in):
            self._indexer.add_warning(
                f"{len(unannotated):,} image(s) of {self._name} have no gt.json, such as {min(unannotated)}."
            )

    def _loose(self) -> Iterator[_Batch]:
        store, folder = self._store, self._split.folder
        images = keys.grouped(store, store.names.starting_with(folder), folder)[0]
        images.sort(key=lambda image: store.storage_order(min(image.files.values())))
        runs = (images[first : first + _IMAGES_AT_ONCE] for first in range(0, len(images), _IMAGES_AT_ONCE))
        each = map if store.kind == "directory" else store.origin.overlapped  # A remote folder reads ahead by itself.
        for batch in each(functools.partial(_fetched, store), runs):
            self._indexer.reader.used.extend(batch.texts)
            yield batch

    def _in_shards(self) -> Iterator[_Batch]:
        def fetched(position: int) -> _Batch:
            inside = shards.contents(shards.Shard(self._members.shards[position]))
            images, others = keys.grouped(inside, range(len(inside.names)))
            unread = [inside.where(name) for name in map(inside.names.__getitem__, others) if not is_paperwork(name)]
            return _fetched(inside, images)._replace(shard=position, unread=unread)

        return self._store.origin.overlapped(fetched, self._split.shards)

    def _listed(self, batch: _Batch, image: KeyedImage) -> ListedImage:
        def entry(kind: str) -> Entry | None:
            if kind not in image.files:
                return None
            where = batch.store.where(f"{stem}.{kind}.json")
            return Entry(parse_json(batch.texts[image.files[kind]], where, self._store.encoding), where)

        def member(kind: str) -> int:
            if (position := image.files.get(kind, ABSENT)) == ABSENT or batch.shard is None:
                return position
            return self._members.add(batch.shard, batch.store, position)

        stem = self._split.folder + image.key if batch.shard is None else image.key
        camera, poses = entry("camera"), entry("gt")
        if camera is None:
            raise DataError(batch.store.where(f"{stem}.camera.json"), "it is absent", "Restore it.")
        masks, xyz = (member("mask"), member("mask_visib")), self._xyz(image.scene)
        return ListedImage(
            image.scene,
            image.number,
            camera,
            poses or Entry([], camera.where),
            entry("gt_info") if poses else None,
            member("rgb" if "rgb" in image.files else "gray"),
            member("depth"),
            lambda place: (*masks, xyz.get((image.number, place), ABSENT)),
            f"{self._split.folder}{image.key}.rgb",
        )

    def _warn_of_absent_shards(self) -> None:
        """Compares the shards with `key_to_shard.json`, which is read only to detect a partial download."""
        reader, name = self._indexer.reader, self._split.folder + _SHARD_LIST
        if name not in self._store.names:
            return
        with blaming(self._store.where(name), "it is not a map from keys to shard numbers"):
            sizes = collections.Counter(map(operator.index, reader.json(name).values()))
        names = (posixpath.basename(self._store.names[position]) for position in self._split.shards)
        absent = sizes.keys() - {int(number) for each in names for number in re.findall(r"\d+", each)[-1:]}
        if self._split.shards and absent:
            self._indexer.add_warning(
                f"{len(absent):,} of the {len(sizes):,} shard(s) that {name} lists are absent, with "
                f"{sum(map(sizes.__getitem__, absent)):,} image(s), such as number {min(absent)}."
            )
