"""Steps on a set of views: a dict whose values are views, or lists of them with None for padding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.batch import Batch, Place, Views
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.nesting import SCALARS
from viewgrain.core.undrawn import Irregular
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_view, require_probability, settle, typed_field
from viewgrain.transforms.render import Render
from viewgrain.transforms.set_flow import SetFlow, flows_of
from viewgrain.transforms.steps import BatchMap, Chain, Finisher, Generators, Nesting, Step


def _is_one_view(sample: Mapping[str, Any]) -> bool:
    return isinstance(sample, View) or "image" in sample


def _map_views(sample: Mapping[str, Any], function: Callable[[Any], Any], transform: object) -> Any:
    """Applies `function` to each view of a set, or to a single view."""
    if _is_one_view(sample):
        return function(as_view(sample, transform))

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(apply, value))
        return function(as_view(value, transform)) if isinstance(value, Mapping) else value

    return {name: apply(value) for name, value in sample.items()}


def _views(value: Any) -> Iterator[Any]:
    return (view for view in (value if isinstance(value, list) else [value]) if isinstance(view, Mapping))


def _views_in(batch: Batch) -> tuple[Batch, dict[str, list[Any]]]:
    """Returns the views of a batch of sets as one batch, and for each entry that has views, their places in it."""
    samples, columns = batch.parts
    held = {name: column for name, column in columns.items() if type(column) is Views}
    others = (value for sample in samples for name, value in sample.items() if name not in held)
    is_taken_apart = held and not any(map(_is_nest, (*others, *columns.values())))
    if is_taken_apart and len({id(column.batch) for column in held.values()}) == 1:
        views, entries = next(iter(held.values())).batch, {name: column.entries for name, column in held.items()}
    else:
        samples, found = batch.samples(draw=False), list[Any]()

        def place(value: Any) -> Any:
            if type(value) is View or isinstance(value, Mapping):
                found.append(value)
                return Place(len(found) - 1)
            return list(map(place, value)) if isinstance(value, list) else value

        rows = [{k: place(v) for k, v in sample.items() if _is_nest(v)} for sample in samples]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise Irregular("The sets have different entries.")
        views, entries = Batch(found), {name: [row[name] for row in rows] for name in rows[0]}
    return views, entries


def _is_nest(value: Any) -> bool:
    return type(value) in (list, View) or (type(value) not in SCALARS and isinstance(value, list | Mapping))


def _places(entry: Any) -> Iterator[Place]:
    if type(entry) is Place:
        yield entry
    for item in entry if type(entry) is list else ():
        yield from _places(item)


def _places_by_row(entries: Mapping[str, list[Any]]) -> list[list[Place]]:
    return [list(_places(list(row))) for row in zip(*entries.values(), strict=True)]


def _context_poses(sample: Mapping[str, Any], transform: object) -> list[Array]:
    """Returns the poses in the set's first entry. Those are the model's input, so using them leaks no target pose."""
    first = sample if _is_one_view(sample) else next(iter(sample.values()))
    return [typed_field(view, "camera", Camera, transform).world_from_camera for view in _views(first)]


@dataclass(frozen=True)
class EachView(Nesting):
    """Applies `steps` to every view of a set, skipping padding.

    Flow must join the views: it is refused if they are moved differently. Where the next view is not the next record,
    it is zero and marked invalid if it has a mask such as `flow_valid`, and otherwise refused.

    Attributes:
        steps: Transforms or functions, as for `vg.stream`.
        shared: Whether all views get the same random draws, so that views of one size get the same crop or colour.
    """

    steps: Sequence[Any]
    _: KW_ONLY
    shared: bool = False

    def __post_init__(self) -> None:
        settle(self, steps=tuple(self.steps))

    def _lists(self) -> Sequence[Sequence[Step]]:
        return [self.steps]

    def random_map_batch(self, batch: Batch, rngs: Generators) -> Batch:
        (chain,) = self.chains
        if _is_one_view(batch.parts[0][0]):
            return chain.within(batch, rngs)
        views, entries = _views_in(batch)
        if not views.rows:
            return batch
        sets = _places_by_row(entries)
        if any(map(flows_of, views.parts[0])):
            views = self._with_flow(views.samples(), sets, rngs)
        elif chain.is_random:
            views = self._in_turn(views.samples(draw=False), sets, rngs)
        else:
            views = chain(views, lambda _: (), [0] * views.rows)
        return batch.replace({name: Views(views, places) for name, places in entries.items()})

    def _in_turn(self, views: list[Any], sets: list[list[Place]], rngs: Generators) -> Batch:
        """Takes the first view of every set, then the second, and so on, since a set's views share one generator."""
        starts = [rng.bit_generator.state for rng in rngs]
        for turn in range(max(map(len, sets))):
            rows = [row for row, places in enumerate(sets) if turn < len(places)]
            for row in rows if self.shared else ():
                rngs[row].bit_generator.state = starts[row]
            done = self.chains[0].within(Batch(views[sets[row][turn]] for row in rows), [rngs[row] for row in rows])
            for row, view in zip(rows, done.samples(draw=False), strict=True):
                views[sets[row][turn]] = view
        return Batch(views)

    def _with_flow(self, views: list[Any], sets: list[list[Place]], rngs: Generators) -> Batch:
        """Takes each view step by step up to `Render`, to see how it moves."""
        leading = list(itertools.takewhile(lambda step: not isinstance(step, Render), self.steps))
        render: Any = next(iter(self.steps[len(leading) :]), Render())
        output = None if render.fields is None else {*render.fields, *(name for name, _ in render.resized.values())}
        for places, rng in zip(sets, rngs, strict=True):
            flow, start = SetFlow([views[place] for place in places]), rng.bit_generator.state
            steps = [functools.partial(_run, [step], rng, True) for step in leading]
            for place in places:
                if self.shared:
                    rng.bit_generator.state = start
                views[place] = _run(self.steps[len(leading) :], rng, False, flow.through(views[place], steps, output))
            flow.verify()
        return Batch(views)


def _run(steps: Sequence[Step], rng: np.random.Generator, draw: bool, view: Any) -> Any:
    return Chain(steps).within(Batch([view]), [rng]).samples(draw=draw)[0]


@dataclass(frozen=True)
class RelativePoses(Map):
    """Expresses all poses of a set in one camera's frame, so that its `world_from_camera` is the identity.

    Attributes:
        reference: That camera's index among the context views. For a pair, the input is the only one.
    """

    reference: int = 0

    def map(self, sample: Mapping[str, Any]) -> Any:
        reference_from_world = np.linalg.inv(_context_poses(sample, self)[self.reference])

        def moved(camera: Camera) -> Camera:
            return camera.replace(world_from_camera=reference_from_world @ camera.world_from_camera)

        def move(view: View) -> View:
            typed_field(view, "camera", Camera, self)
            return view.mapped(Camera, moved)

        return _map_views(sample, move, self)


@dataclass(frozen=True)
class NormalizeScale(Map):
    """Scales the camera positions and depth of a set or a view by one factor, and adds that factor as `scale`.

    Attributes:
        by: The distance to normalise. "baseline" is from the first context view to the farthest other context view.
            "distance" is from the first view to the origin. If it is 0, nothing is scaled.
        length: What that distance becomes.
    """

    by: Literal["baseline", "distance"] = "baseline"
    length: float = 1.0

    def __post_init__(self) -> None:
        if not self.length > 0:
            raise ValueError(f"length must be positive; got {self.length!r}.")

    def map(self, sample: Mapping[str, Any]) -> Any:
        positions = np.array(_context_poses(sample, self))[:, :3, 3]
        extent = np.linalg.norm(positions - positions[0] if self.by == "baseline" else positions[:1], axis=1).max()
        factor = self.length / extent if extent > 1e-8 else 1.0

        def scaled(field: Any) -> Any:
            if isinstance(field, Camera):
                pose = field.world_from_camera.copy()
                pose[:3, 3] *= factor
                return field.replace(world_from_camera=pose)
            return field.replace(scale=field.scale * factor)

        result = _map_views(sample, lambda view: view.mapped(Camera | Depth, scaled), self)
        scale = {"scale": np.float32(factor)}
        return result.replace(scale) if isinstance(result, View) else result | scale


@dataclass(frozen=True)
class MirrorWorld(RandomMap):
    """With `probability`, reflects the world's x axis in a view or a set, and flips the images left to right.

    Unlike with `Flip`, focal lengths stay positive, and poses keep proper rotations. It cannot tell which values
    of your own fields are directions or positions in the world, so reflect those yourself.
    """

    probability: float = 0.5

    def __post_init__(self) -> None:
        require_probability(self.probability)

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Any:
        def mirrored(view: View) -> View:
            return view.warped(Warp.mirror(view.size)).mapped(Camera, _reflected)

        return _map_views(sample, mirrored, self) if rng.random() < self.probability else sample


def _reflected(camera: Camera) -> Camera:
    """Returns the mirrored world's camera, given one whose image is already flipped, so that its fx is negative."""
    signs = np.array([-1.0, 1, 1, 1])
    return camera.replace(
        K=camera.K * signs[:3] + 0.0,
        world_from_camera=camera.world_from_camera * signs * signs[:, None] + 0.0,
        distortion=None
        if camera.distortion is None
        else np.where(np.equal(lens.NAMES, "p2"), -1, 1) * camera.distortion,
    )


@dataclass(frozen=True)
class StackViews(Finisher, BatchMap):
    """Stacks each list of rendered views in a set into one dict of arrays with a leading view axis, and adds `valid`.

    `valid`, bool (views,), is false for padding. A padding row repeats the set's first view, so that its camera is
    safe to compute with, and its `index` is -1.
    """

    def map_batch(self, batch: Batch) -> Batch:
        views, entries = _views_in(batch)
        firsts, stacks = [places[0] for places in _places_by_row(entries)], {}
        if isinstance(views.parts[0][0], View):
            raise TypeError("StackViews needs arrays. Put Render() among the steps of EachView.")
        for name, rows in entries.items():
            if type(rows[0]) is not list:
                continue
            if any(type(row) is not list or len(row) != len(rows[0]) for row in rows):
                raise Irregular(f"The sets have different numbers of views in {name!r}.")
            places = [
                [first if place is None else place for place in row] for first, row in zip(firsts, rows, strict=True)
            ]
            valid = np.array([[place is not None for place in row] for row in rows], bool)
            stacks[name] = stack = _stacked(views, np.array(places, int))
            if "index" in stack and not valid.all():
                stack["index"] = np.array(stack["index"])
                stack["index"][~valid] = np.array(-1).astype(stack["index"].dtype)
            stack["valid"] = valid
        return batch.replace(stacks)

    def incomplete(self, batch: Mapping[str, Any]) -> Array | bool:
        lists = [column["valid"] for column in batch.values() if type(column) is dict and "valid" in column]
        return np.asarray(np.any([~valid.all(axis=1) for valid in lists if valid.ndim == 2], axis=0))

    def remedy(self, odd_keys: Collection[str]) -> str | None:
        is_about_rasters = set(odd_keys) <= {"depth", "mask"}
        return (
            "Give view_sets depth='always' and mask=False, or use EnsureDepth and Select." if is_about_rasters else None
        )


def _stacked(views: Batch, places: Array) -> dict[str, Any]:
    try:
        return views.taken(places).parts[1]
    except Irregular:
        raise Irregular("The views of a set differ in their fields or sizes. Select and resize them alike.") from None


@dataclass(frozen=True)
class MergePair(Finisher, BatchMap):
    """Flattens a rendered pair into one dict. The input's keys are unchanged, and the novel view's get `prefix`."""

    prefix: str = "nv_"

    def map_batch(self, batch: Batch) -> Batch:
        own, novel, others = batch.held("input"), batch.held("novel"), batch.without("input", "novel")
        merged = {name: own.held(name) for name in own} | {self.prefix + name: novel.held(name) for name in novel}
        return Batch.of(merged | {name: others.held(name) for name in others}, batch.rows)

    def record_keys(self) -> Collection[str]:
        return [f"{self.prefix}index"]
