"""Ready-made datasets, one for each task. Each returns a `grain.MapDataset` for `vg.batches`.

A recipe only chains public transforms, so you can copy one and change it.
"""

from viewgrain.pipeline.recipes.classification import classification
from viewgrain.pipeline.recipes.diffusion import diffusion
from viewgrain.pipeline.recipes.latents import latents
from viewgrain.pipeline.recipes.multi_crop import multi_crop
from viewgrain.pipeline.recipes.multiview import camera_vectors, multiview
from viewgrain.pipeline.recipes.objects import objects
from viewgrain.pipeline.recipes.point_maps import point_maps
from viewgrain.pipeline.recipes.pose import pose
from viewgrain.pipeline.recipes.rays import rays
from viewgrain.pipeline.recipes.view_sets import view_sets

__all__ = [
    "camera_vectors",
    "classification",
    "diffusion",
    "latents",
    "multi_crop",
    "multiview",
    "objects",
    "point_maps",
    "pose",
    "rays",
    "view_sets",
]
