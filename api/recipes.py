"""Ready-made datasets, one for each task. Each returns a `grain.MapDataset` for `vg.batches`.

A recipe only chains public transforms, so you can copy one and change it.
"""

from viewgrain.pipeline.named_recipes import named
from viewgrain.pipeline.recipes import classification as _classification
from viewgrain.pipeline.recipes import detection as _detection
from viewgrain.pipeline.recipes import diffusion as _diffusion
from viewgrain.pipeline.recipes import latents as _latents
from viewgrain.pipeline.recipes import multi_crop as _multi_crop
from viewgrain.pipeline.recipes import multiview as _multiview
from viewgrain.pipeline.recipes import objects as _objects
from viewgrain.pipeline.recipes import point_maps as _point_maps
from viewgrain.pipeline.recipes import pose as _pose
from viewgrain.pipeline.recipes import rays as _rays
from viewgrain.pipeline.recipes import segmentation as _segmentation
from viewgrain.pipeline.recipes import view_sets as _view_sets

camera_vectors = _multiview.camera_vectors
classification = named(_classification.classification)
detection = named(_detection.detection)
diffusion = named(_diffusion.diffusion)
latents = named(_latents.latents)
multi_crop = named(_multi_crop.multi_crop)
multiview = named(_multiview.multiview)
objects = named(_objects.objects)
point_maps = named(_point_maps.point_maps)
pose = named(_pose.pose)
rays = named(_rays.rays)
segmentation = named(_segmentation.segmentation)
view_sets = named(_view_sets.view_sets)

__all__ = [
    "camera_vectors",
    "classification",
    "detection",
    "diffusion",
    "latents",
    "multi_crop",
    "multiview",
    "objects",
    "point_maps",
    "pose",
    "rays",
    "segmentation",
    "view_sets",
]


def __dir__() -> list[str]:
    return __all__
