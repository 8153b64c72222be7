"""The first stage: opens each path as a container, and joins the parts of a dataset."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace

from viewgrain.core.errors import DataError, warn
from viewgrain.core.splits import is_wanted
from viewgrain.grain_sources.corrections import Corrections
from viewgrain.grain_sources.detection import choice, split_folders
from viewgrain.grain_sources.detection.ledger import Ledger
from viewgrain.grain_sources.detection.request import Request, UnfitOptions, own_options
from viewgrain.grain_sources.detection.trees import ASKED, NothingFits, Trees
from viewgrain.grain_sources.detection.wrapping import top_folders, unwrapped
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.blame import DAMAGED, blaming
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.splits import mentioned_splits
from viewgrain.grain_sources.records import containers, spool
from viewgrain.grain_sources.records.converted import ConvertedSource, open_converted
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.stores.tar import unclosed_warning
from viewgrain.grain_sources.stores.union import UnionStore
from viewgrain.grain_sources.wrappers import as_source


class Parts:
    def __init__(self, request: Request, ledger: Ledger) -> None:
        self._request, self._ledger, self._trees = request, ledger, Trees(request, ledger)

    def open(self, paths: Sequence[File], top: str | None = None) -> Source:
        """Opens `paths` as one source. The part of each path below `top` may name its split."""
        request, skipped = self._request, []
        for layout in request.candidates if request.root is None else ():
            if layout.open_all is None:
                continue
            if (arguments := request.arguments(layout.open_all)) is None:
                skipped += [(layout.open_all, layout.name)] * bool(own_options(layout.open_all))
            elif (source := layout.open_all(paths, **arguments)) is not None:
                self._ledger.containers += len(paths)
                return self._read_by(layout, as_source(source))
        try:
            return self._open_each(paths, top)
        except UnfitOptions:
            # The user needs the options of the layout that would have read these files, not of the one after it.
            for open_all, name in skipped:
                arguments = replace(request, options={}).arguments(open_all)
                with contextlib.suppress(DataError):
                    if arguments is not None and open_all(paths[:1], **arguments) is not None:
                        raise request.unfit(open_all, name) from None
            raise

    def _read_by(self, layout: Layout, source: Source) -> Source:
        self._ledger.reasons.append(ASKED if layout is self._request.asked else layout.sign)
        return source.amended(layout=layout.name)

    def _open_each(self, paths: Sequence[File], top: str | None) -> Source:
        """Opens each path as a container of its own, and joins the results."""
        parts, wanted = spool.each(self._container, paths), self._request.wanted_splits
        self._ledger.containers += sum(isinstance(part, Source) for part in parts)
        if warning := unclosed_warning(parts):
            warn(paths[0], warning)
        if tree := self._gathered(parts, by_fallbacks=False):
            return self._trees.read(tree) if self._request.root is None else self._trees.open(tree)
        top = top or (os.path.commonpath(paths) if len(paths) > 1 else paths[0])
        splits = split_folders.of_paths([os.path.relpath(path, top) for path in paths])
        # The archives of no split may describe the others, as `annotations.zip` does `train2017.zip`.
        may_merge = any(splits) and not all(splits) and all(map(self._keeps_its_split, parts, splits))
        if may_merge and len(merged := self._as_one_tree(parts)) == 1:
            return self._contents(merged[0])
        sources, names = list[Source](), list[str | None]()
        for split, run in itertools.groupby(zip(splits, parts, strict=True), lambda pair: pair[0]):
            # An archive beside the splits may hold no records, as `meta.zip` does. The account then lists its files.
            contents = self._contents if split or not any(splits) else self._contents_if_any
            try:
                trees = self._as_one_tree([part for _, part in run])
                opened = [each for each in map(contents, trees) if each is not None]
            except DataError:
                # Other splits are opened only to number the classes, and the options may not fit them.
                if split is None or is_wanted(split, wanted):
                    raise
                continue
            sources += self._trees.checked(opened, paths[0])
            names += [split] * len(opened)
        if not sources:
            raise DataError(top, f"it has no split {wanted}", f"Choose from {sorted(set(map(str, splits)))}.")
        # A lone archive of one scene is named after that scene, even if it is called `train`.
        is_one_scene = len(parts) == 1 and isinstance(parts[0], Store) and len(sources[0].group_names) == 1
        return sources[0] if names == [None] or is_one_scene else self._trees.joined(sources, names, paths[0])

    def _keeps_its_split(self, part: Source | Store, split: str | None) -> bool:
        """Returns whether an archive's pictures would still be in the split that its name gives, once extracted."""
        if not (split and isinstance(part, Store) and choice.match(self._request.plain, part)):
            return True
        return list(map(mentioned_splits, top_folders(part))) == [split]

    def _container(self, path: File) -> Source | Store:
        if path in self._ledger.opened:
            return self._ledger.opened[path]
        request, kind = self._request, containers.kind_of(path)
        if kind in containers.STORES:
            return self._ledger.opened.setdefault(path, containers.STORES[kind](path).in_encoding(request.encoding))
        if kind == "converted":
            source = self._restored(open_converted(path))
            self._ledger.reasons.append("it has the manifest of vg.convert")
        else:
            layout = registry.built_in()[registry.OF_CONTAINER[kind]]
            source = self._read_by(layout, request.call(layout.open, path, f"{kind} datasets"))
        if request.layout not in (None, source.layout) or request.root is not None:
            raise ValueError(f"{path} is read as {source.layout}, which takes no other layout and no root.")
        return source

    def _restored(self, stored: ConvertedSource) -> Source:
        """Passes a converted dataset through its layout's `restore`, and reapplies its corrections."""
        about = stored.manifest.about
        if (layout := registry.owner(about, self._request.layouts)) is None or layout.restore is None:
            if "layout" in about:
                cause = f"it was converted from an unknown layout, {about['layout']!r}"
                raise DataError(stored.folder, cause, "Upgrade viewgrain, or register that layout.")
            return self._request.call(lambda source: source, stored, "converted datasets")
        source = self._request.call(layout.restore, stored, layout.name).amended(layout=stored.layout)
        for corrections in about.get("corrections", ()):
            with blaming(stored.folder, *DAMAGED):
                correction = Corrections(**corrections)
            source = correction.applied_to(source)
        return source

    def _gathered(self, parts: Sequence[Source | Store], by_fallbacks: bool) -> Store | None:
        """Returns the tree that a layout makes of several stores. A fallback knows no splits, so it gets one's."""
        stores = [part for part in parts if isinstance(part, Store)]
        for layout in self._request.candidates if len(stores) == len(parts) > 1 else ():
            if layout.gather and layout.is_for_any_tree == by_fallbacks and (tree := layout.gather(stores)):
                tree.encoding = self._request.encoding
                return tree
        return None

    def _as_one_tree(self, parts: list[Source | Store]) -> Sequence[Source | Store]:
        """Merges archives of class folders, so that classes are numbered and ordered as if extracted together."""
        stores = [part for part in parts if isinstance(part, Store) and part.kind in ("zip", "tar") and part.names]
        if len(parts) < 2 or len(stores) < len(parts) or self._request.matches(stores[0]):
            return parts
        if tree := self._gathered(stores, by_fallbacks=True):
            return [tree]
        if not top_folders(stores[0]):
            stems = [os.path.basename(store.path).partition(".")[0] for store in stores]
            return [UnionStore(stores, stems)] if self._request.wants_classes else parts
        if self._request.matches(unwrapped(self._request, stores[0])):
            return parts
        union = UnionStore(stores)
        return parts if union.has_clashes else [union]

    def _contents(self, part: Source | Store) -> Source:
        if not isinstance(part, Store):
            return part
        may_hold_parts = part.kind == "directory" and self._request.root is None and not self._is_read_whole(part)
        if may_hold_parts and (inner := containers.inside(part)):
            self._ledger.trees[part].claims.append(functools.partial(containers.files, part, inner))
            return self.open([part.origin.at(part.where(name)) for name in inner], part.path)
        return self._trees.open(part)

    def _contents_if_any(self, part: Source | Store) -> Source | None:
        with contextlib.suppress(NothingFits):
            return self._contents(part)
        return None

    def _is_read_whole(self, folder: Store) -> bool:
        """Returns whether any containers in a folder are a layout's own files, and not the dataset's parts."""
        request, asked = self._request, self._request.asked
        if asked and (asked.name in request.added or (asked.holds_shards and not asked.gather)):
            return True
        if request.matches(folder, above=Evidence.DECLARED):
            return True
        inner = unwrapped(request, folder)
        return any(layout.holds_shards(inner) for layout in request.candidates if layout.holds_shards)
