"""`vg.open`, which detects the layout and then applies the options that every dataset takes."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from viewgrain.core.arrays import Array
from viewgrain.core.errors import DataError, warn
from viewgrain.core.groups import Groups
from viewgrain.core.options import checked
from viewgrain.core.splits import roles_in
from viewgrain.grain_sources import split_slices
from viewgrain.grain_sources.cached_sizes import with_cached_sizes
from viewgrain.grain_sources.catalog import spans_of
from viewgrain.grain_sources.corrections import Corrections
from viewgrain.grain_sources.detection.account import concerns, opened
from viewgrain.grain_sources.detection.request import Request, UnfitOptions
from viewgrain.grain_sources.files import paths
from viewgrain.grain_sources.files.file import File
from viewgrain.grain_sources.files.paths import Paths
from viewgrain.grain_sources.files.session import Session, repeatably
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.layouts.columns import arrays
from viewgrain.grain_sources.layouts.splits import HOLDOUT
from viewgrain.grain_sources.selection import doubled, subset
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.wrappers import InMemory, as_source, with_joined_flow


@checked
def open(
    path: Paths | Mapping[str, Any] | Source,
    layout: str | None = None,
    split: str | Sequence[str] | None = None,
    *,
    root: str | None = None,
    ttv: Sequence[int] | None = None,
    poses: Literal["world_from_camera", "camera_from_world"] | None = None,
    axes: str | None = None,
    depth_kind: Literal["z", "ray"] = "z",
    depth_scale: float = 1.0,
    min_depth: float = 0.0,
    max_depth: float = math.inf,
    scenes: int | Sequence[str] | None = None,
    view_step: int | None = None,
    spaced_views: int | None = None,
    first: int | None = None,
    max_size: int | None = None,
    max_size_seed: int = 0,
    xflip: bool = False,
    cache: Literal["encoded", "decoded"] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    holdout: int | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Source:
    """Opens a dataset in place, as a Grain source of `View`s. Nothing is written beside it.

    The options apply in the order given here, with `holdout` and `split` just before `scenes`.

    >>> photos = vg.open(vg.sample_data("photos"), first=100)
    >>> photos.layout, len(photos), sorted(photos[0])
    ('class_folders', 100, ['image', 'label'])
    >>> renders = vg.open(vg.sample_data("renders"), scenes=2, spaced_views=4)
    >>> renders.groups.tolist(), sorted(renders[0])
    ([0, 0, 0, 0, 1, 1, 1, 1], ['camera', 'depth', 'image'])

    Args:
        path: A folder, archive, LMDB, HDF5, ArrayRecord, TFRecord, Parquet, Arrow or NumPy file. Several parts
            open as one source, given as their folder, a list, a glob, or a pattern such as `shard-{000..127}.tar`.
            Any of these may be a `gs://`, `s3://`, `az://` or `https://` address. A dict opens as its columns,
            and a `Source` as itself, so that the options below apply to it.
        layout: Overrides detection, and silences the warning about files that are not read.
        split: A split's name, a slice of one such as "train[:99%]" or "train[1000:]", or a list of those. None
            opens every record, but keeps held-out ones out of training, and training ones out of evaluation. "all" says
            that every record is meant.
        root: The folder within `path` at which the dataset starts, if detection picks another.
        ttv: How many records are train, test and val, in that order, if the layout cuts its splits by counts.
        poses: The direction of the stored poses, if it differs from the layout's convention.
        axes: The stored camera axes, if not the layout's: "opencv", "opengl", or where x, y and z point, such as
            "FRD" for forward, right and down.
        depth_kind: "ray" if the stored depth is the distance from the camera, not along its axis.
        depth_scale: Multiplies depth, to bring it to the unit of the poses.
        min_depth: Depth below this, after scaling, becomes 0, which means no depth.
        max_depth: Depth above this, after scaling, becomes 0 too.
        scenes: Keep the first n objects or scenes, or those with these names.
        view_step: Keep every n-th view of each scene.
        spaced_views: Keep this many evenly spaced views of each scene.
        first: Keep the first n records.
        max_size: Keep a random subset of this size, in the original order, drawn as StyleGAN and MaskDiT draw it.
        max_size_seed: The seed of that subset.
        xflip: Append the mirror image of every record.
        cache: Keep records in memory once read, with their images "encoded" or "decoded".
        storage_options: For an address: the endpoint and keys as s3fs, gcsfs or adlfs name them, or `headers`; and
            `timeout`, in seconds. Where the addresses are of several kinds, a dict of these for each scheme.
        holdout: Put every n-th view of each scene, from the first on, in the split "test", and the rest in "train".
        encoding: The code page of the dataset's text files, such as "cp1251", if they are not Unicode.
        **options: The layout's own options, such as `label_file` or `columns`.
    """
    for name, count in {
        "first": first,
        "max_size": max_size,
        "view_step": view_step,
        "spaced_views": spaced_views,
        "holdout": holdout,
    }.items():
        if count is not None and not (isinstance(count, int | np.integer) and count > 0):
            raise ValueError(f"{name} must be a positive integer; got {count!r}.")
    try:
        b"0".decode("ascii" if encoding is None else encoding, "ignore")
    except (LookupError, TypeError):
        raise ValueError(f"encoding must name a text encoding, such as 'cp1252'; got {encoding!r}.") from None
    split = split if split is None or isinstance(split, str) else list(split)
    added = registry.added()
    files: list[File] = []
    account: dict[str, Any] = {}
    if isinstance(path, Source):
        if layout or root or options:
            raise ValueError("A source that is already open takes no layout, no root, and no options of a layout.")
        source, where = as_source(path), "the source"
    elif isinstance(path, Mapping):
        if layout or root:
            raise ValueError("A dict of arrays takes no layout and no root.")
        source, where = arrays.from_memory(path, encoding=encoding, **options), arrays.IN_MEMORY
    else:
        request = Request(added, layout, options, root, None if holdout else split_slices.names(split), encoding)
        with Session(storage_options):
            files = paths.expand(path)
        try:
            (source, account), found = repeatably(functools.partial(opened, request, files), storage_options)
        except UnfitOptions as error:
            raise ValueError(f"{error}{_suggestion(options)}") from None
        if not added.keys() & {*account["layouts"], source.catalog.about.get("layout")}:
            source = with_cached_sizes(source, request, files, found)
        where = files[0]
    if not len(source):
        raise DataError(where, "it has no records", "Check the path.")
    source = Corrections(poses, axes, depth_kind, depth_scale, min_depth, max_depth).applied_to(source)
    source = split_slices.divided(source, split, ttv, registry.layouts(added), where)
    if holdout or (HOLDOUT in source.catalog.about and not source.splits):
        source = source.amended(splits=_held_out(source, holdout or source.catalog.about[HOLDOUT]))
    if split is not None:
        source = split_slices.chosen(source, split, where)
    if (scenes, view_step, spaced_views) != (None, None, None):
        source = subset(source, _chosen_views(source, scenes, view_step, spaced_views, where))
    if first is not None:
        source = subset(source, [range(min(first, len(source)))])
    if max_size is not None and max_size < len(source):
        # Published results depend on the subset that NumPy's legacy generator draws.
        kept = np.sort(np.random.RandomState(max_size_seed % 2**31).permutation(len(source))[:max_size])
        source = subset(source, kept)
    source = with_joined_flow(source)
    if xflip:
        source = doubled(source)
    if cache:
        source = InMemory(source, decoded=cache == "decoded")
    if split is not None and split_slices.names_a_split(split):
        source = source.amended(split_was_named=True)
    if not files:
        return source
    account |= ({"doubts": []} if layout else {}) | ({"depth": None} if depth_scale != 1 else {})
    sentences = [] if layout else concerns(account)
    if sentences and account["layouts"] == [source.layout]:
        sentences.append(f"To accept this, pass layout={source.layout!r}.")
    if sentences := [*filter(None, [account["depth"]]), *sentences]:
        warn(where, f"it is read as {source.layout}. {' '.join(sentences)}")
    return source.amended(inputs=tuple(map(paths.given, files)), account=account)


def _groups(source: Source) -> Groups:
    try:
        return Groups(source)
    except ValueError as error:
        raise ValueError(f"holdout, scenes, view_step and spaced_views need objects or scenes. {error}") from None


def _suggestion(options: Mapping[str, Any]) -> str:
    """Names the argument of `open` that one of these options may be a typo for."""
    known = inspect.signature(open).parameters
    close = [match for name in options for match in difflib.get_close_matches(name, known, 1, 0.8)]
    return f" Did you mean {close[0]}=?" if close else ""


def _held_out(source: Source, step: int) -> dict[str, list[range]]:
    groups = _groups(source)
    is_test = groups.places() % step == 0
    is_train = ~is_test
    # A scene that the dataset itself divides keeps its held-out views out of training.
    if HOLDOUT not in source.catalog.about and (official := roles_in(source.splits, len(source))) is not None:
        is_train &= official | ~np.isin(groups.of, groups.of[official])
    return {name: spans for name, spans in (("train", spans_of(is_train)), ("test", spans_of(is_test))) if spans}


def _chosen_views(
    source: Source, scenes: int | Sequence[str] | None, step: int | None, spaced: int | None, where: str
) -> Array:
    groups = _groups(source)
    if isinstance(scenes, int | np.integer):
        if scenes < 1:
            raise ValueError(f"scenes must be a positive integer or a list of names; got {scenes!r}.")
        numbers = groups.numbers[:scenes].tolist()
    else:
        names = [scenes] if isinstance(scenes, str) else scenes
        numbers = groups.numbers.tolist() if names is None else [groups.named(name) for name in names]
        if names is not None and (not names or None in numbers):
            missing = next((name for name in names if groups.named(name) is None), "")
            raise DataError(where, f"it has no scene {missing!r}", f"Its first are {list(source.group_names[:3])}.")
    kept = []
    for number in dict.fromkeys(numbers):
        views = groups.members(number)[::step]
        count = min(spaced or len(views), len(views))
        kept.append(views[np.arange(count) * len(views) // count])
    return np.concatenate(kept)
