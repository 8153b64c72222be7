"""Steps on a set of views: a dict whose values are views, or lists of them with None for padding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from grain.transforms import Map, RandomMap

from viewgrain.core import lens
from viewgrain.core.arrays import Array
from viewgrain.core.drawing import drawn
from viewgrain.core.fields.camera import Camera
from viewgrain.core.fields.depth import Depth
from viewgrain.core.view import View
from viewgrain.core.warp import Warp
from viewgrain.transforms.arguments import as_view, require_probability, settle, typed_field
from viewgrain.transforms.render import Render
from viewgrain.transforms.set_flow import SetFlow, flows_of
from viewgrain.transforms.steps import Chain


def _map_views(sample: Mapping[str, Any], function: Callable[[Any], Any]) -> Any:
    """Applies `function` to each view of a set, or to a single view."""
    if isinstance(sample, View):
        return function(sample)

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(apply, value))
        return function(value) if isinstance(value, Mapping) else value

    return {name: apply(value) for name, value in sample.items()}


def _views(value: Any) -> Iterator[Any]:
    return (view for view in (value if isinstance(value, list) else [value]) if isinstance(view, Mapping))


def _run(chain: Chain, rng: np.random.Generator, sample: Any) -> Any:
    return drawn(chain(sample, 0, lambda *_: rng))


def _context_poses(sample: Mapping[str, Any], transform: object) -> list[Array]:
    """Returns the poses in the set's first entry. Those are the model's input, so using them leaks no target pose."""
    first = sample if isinstance(sample, View) else next(iter(sample.values()))
    return [typed_field(view, "camera", Camera, transform).world_from_camera for view in _views(first)]


@dataclass(frozen=True)
class EachView(RandomMap):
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

    holds_the_gil = True

    def __post_init__(self) -> None:
        settle(self, steps=tuple(self.steps))

    @functools.cached_property
    def _chain(self) -> Chain:
        return Chain(self.steps)

    @functools.cached_property
    def _before_render(self) -> tuple[list[Chain], set[str] | None]:
        """A chain for each step before `Render`, and the fields that it outputs, unless that is all of them."""
        leading = [Chain([step]) for step in itertools.takewhile(lambda step: not isinstance(step, Render), self.steps)]
        render = next(iter(self.steps[len(leading) :]), Render())
        return leading, None if render.fields is None else {*render.fields, *(f for f, _ in render.resized.values())}

    def random_map(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Any:
        return drawn(self.deferred(sample, rng))

    def deferred(self, sample: Mapping[str, Any], rng: np.random.Generator) -> Any:
        start = rng.bit_generator.state if self.shared else None
        views = [] if isinstance(sample, View) else [view for value in sample.values() for view in _views(value)]
        flow = SetFlow(views) if len(views) > 1 and any(map(flows_of, views)) else None

        def apply(view: Any) -> Any:
            if start is not None:
                rng.bit_generator.state = start
            if flow is None:
                return self._chain(drawn(view), 0, lambda *_: rng)
            leading, output = self._before_render
            steps = [functools.partial(_run, chain, rng) for chain in leading]
            return self._chain(flow.through(drawn(view), steps, output), 0, lambda *_: rng, len(leading))

        result = _map_views(sample, apply)
        if flow:
            flow.verify()
        return result


@dataclass(frozen=True)
class RelativePoses(Map):
    """Expresses all poses of a set in one camera's frame, so that its `world_from_camera` is the identity.

    Attributes:
        reference: That camera's index among the context views. For a pair, the input is the only one.
    """

    reference: int = 0

    def map(self, sample: Mapping[str, Any]) -> Any:
        reference_from_world = np.linalg.inv(_context_poses(sample, self)[self.reference])

        def move(view: View) -> View:
            camera = typed_field(view, "camera", Camera, self)
            return view.amended(
                camera=camera.replace(world_from_camera=reference_from_world @ camera.world_from_camera)
            )

        return _map_views(sample, move)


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
        if self.by not in ("baseline", "distance") or not self.length > 0:
            raise ValueError(f"by must be 'baseline' or 'distance', and length positive; got {self}.")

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

        result = _map_views(sample, lambda view: view.mapped(Camera | Depth, scaled))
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
            return view.warped(Warp.mirror(as_view(view, self).size)).mapped(Camera, _reflected)

        return _map_views(sample, mirrored) if rng.random() < self.probability else sample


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
class StackViews(Map):
    """Stacks each list of rendered views in a set into one dict of arrays with a leading view axis, and adds `valid`.

    `valid`, bool (views,), is false for padding. A padding row repeats the set's first view, so that its camera is
    safe to compute with, and its `index` is -1.
    """

    def map(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        first = next(view for value in sample.values() for view in _views(value))
        if isinstance(first, View):
            raise TypeError("StackViews needs arrays. Put Render() among the steps of EachView.")
        filler = {**first, "index": np.full_like(first["index"], -1)} if "index" in first else first
        return {name: _stacked(value, filler) if isinstance(value, list) else value for name, value in sample.items()}


def _stacked(views: list[Any], filler: Mapping[str, Any]) -> dict[str, Array]:
    rows = [filler if view is None else view for view in views]
    columns: dict[str, Array] = _columns(rows, filler)
    return columns | {"valid": np.array([view is not None for view in views], bool)}


def _columns(rows: list[Any], like: Any) -> Any:
    """Stacks values that are like `like`, key by key if it is a dict."""
    is_dict = isinstance(like, Mapping)
    if any(row.keys() != like.keys() if is_dict else np.shape(row) != np.shape(like) for row in rows):
        raise ValueError("The views of a set differ in their fields or sizes. Select and resize them alike.")
    if is_dict:
        return {key: _columns([row[key] for row in rows], like[key]) for key in like}
    return np.stack(rows or [like])[: len(rows)]


@dataclass(frozen=True)
class MergePair(Map):
    """Flattens a rendered pair into one dict. The input's keys are unchanged, and the novel view's get `prefix`."""

    prefix: str = "nv_"

    def map(self, pair: Mapping[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in pair.items() if name not in ("input", "novel")}
        return {**pair["input"], **{self.prefix + name: value for name, value in pair["novel"].items()}, **others}

    deferred = map
