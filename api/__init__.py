"""Vision and 3D datasets, as downloaded, to sharded JAX batches.

A pipeline is three calls: `open` reads a dataset, a recipe transforms it, and `batches` loads it.

>>> import viewgrain as vg
>>> source = vg.open(vg.sample_data("photos"))
>>> ds = vg.recipes.classification(source, size=64)
>>> batch = next(iter(vg.batches(ds, 8)))
>>> batch["image"].shape
(8, 64, 64, 3)
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from viewgrain import grain_sources, recipes, transforms
    from viewgrain.checks.records import check
    from viewgrain.conversion.bop_results import write_bop_results
    from viewgrain.conversion.coco_results import write_coco_results
    from viewgrain.conversion.convert import convert
    from viewgrain.conversion.samples.generate import sample_data
    from viewgrain.core.batch import Batch
    from viewgrain.core.errors import DataError
    from viewgrain.core.fields.boxes import Boxes
    from viewgrain.core.fields.camera import Camera
    from viewgrain.core.fields.clip import Clip
    from viewgrain.core.fields.depth import Depth
    from viewgrain.core.fields.field import Field
    from viewgrain.core.fields.flow import Flow
    from viewgrain.core.fields.image import Image
    from viewgrain.core.fields.instances import Instances
    from viewgrain.core.fields.mask import Mask
    from viewgrain.core.fields.points import Points
    from viewgrain.core.view import View
    from viewgrain.drawing.show import show
    from viewgrain.grain_sources.layouts.registry import register_layout
    from viewgrain.grain_sources.listed_scenes import scenes
    from viewgrain.grain_sources.opening import open
    from viewgrain.pipeline.batches import batches
    from viewgrain.pipeline.order.by_scene import by_scene
    from viewgrain.pipeline.order.copies import repeated_augmentation
    from viewgrain.pipeline.order.mixture import mix
    from viewgrain.pipeline.order.repeats import repeat_factors
    from viewgrain.pipeline.order.shard_local import shard_local
    from viewgrain.pipeline.order.stream import stream
    from viewgrain.pipeline.precompute import precompute
    from viewgrain.pipeline.stitching import stitch

__all__ = [
    "Batch",
    "Boxes",
    "Camera",
    "Clip",
    "DataError",
    "Depth",
    "Field",
    "Flow",
    "Image",
    "Instances",
    "Mask",
    "Points",
    "View",
    "batches",
    "by_scene",
    "check",
    "convert",
    "grain_sources",
    "mix",
    "open",
    "precompute",
    "recipes",
    "register_layout",
    "repeat_factors",
    "repeated_augmentation",
    "sample_data",
    "scenes",
    "shard_local",
    "show",
    "stitch",
    "stream",
    "transforms",
    "write_bop_results",
    "write_coco_results",
]

# Names load on first use: Grain imports JAX, which the command line and conversion workers do without.
_HOMES = {
    "Batch": "core.batch",
    "Boxes": "core.fields.boxes",
    "Camera": "core.fields.camera",
    "Clip": "core.fields.clip",
    "DataError": "core.errors",
    "Depth": "core.fields.depth",
    "Field": "core.fields.field",
    "Flow": "core.fields.flow",
    "Image": "core.fields.image",
    "Instances": "core.fields.instances",
    "Mask": "core.fields.mask",
    "Points": "core.fields.points",
    "View": "core.view",
    "batches": "pipeline.batches",
    "by_scene": "pipeline.order.by_scene",
    "check": "checks.records",
    "convert": "conversion.convert",
    "mix": "pipeline.order.mixture",
    "open": "grain_sources.opening",
    "precompute": "pipeline.precompute",
    "register_layout": "grain_sources.layouts.registry",
    "repeat_factors": "pipeline.order.repeats",
    "repeated_augmentation": "pipeline.order.copies",
    "sample_data": "conversion.samples.generate",
    "scenes": "grain_sources.listed_scenes",
    "shard_local": "pipeline.order.shard_local",
    "show": "drawing.show",
    "stitch": "pipeline.stitching",
    "stream": "pipeline.order.stream",
    "write_bop_results": "conversion.bop_results",
    "write_coco_results": "conversion.coco_results",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
            return globals()[name]
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
