"""Transforms that turn `vg.View`s into arrays. Each is a frozen dataclass that works in any Grain pipeline.

Geometric transforms act on a view, or on a dict with an `image`, and come before `Render`, which decodes it.
Transforms on arrays come after.
A size is (height, width) in pixels, or one number for a square. The canvas is the pixel grid that a view's fields
share. A set is a dict of views, or of lists of them, as `SampleViews` and `PairViews` return.
"""

import dataclasses

from viewgrain.core.fields.flow import flow_to_rgb
from viewgrain.core.options import checked
from viewgrain.transforms import pose
from viewgrain.transforms.as_view import AsView
from viewgrain.transforms.augment.colour import (
    ColorJitter,
    GaussianBlur,
    PhotometricDistortion,
    RandomGrayscale,
    Solarize,
)
from viewgrain.transforms.augment.erasing import RandomErasing
from viewgrain.transforms.augment.mixing import cutmix, mixup
from viewgrain.transforms.augment.multi_crop import MultiCrop
from viewgrain.transforms.augment.randaugment import RandAugment
from viewgrain.transforms.balanced_crop import BalancedCrop
from viewgrain.transforms.buckets import BucketCrop
from viewgrain.transforms.cameras import (
    CameraMatrices,
    PackCamera,
    depth_to_points,
    pack_camera,
    plucker,
    rays,
    unpack_camera,
)
from viewgrain.transforms.diffusion import DropLabel, SampleMoments, drop_labels, sample_moments
from viewgrain.transforms.exact_crops import AdmCrop, TorchvisionCrop
from viewgrain.transforms.foreground import BoxFromMask, Composite, ForegroundCrop, MaskFrom, RandomComposite
from viewgrain.transforms.framing import AddFootprint, DetrResize, PadTo, RandomCropAtMost, ResizeToFit, ScaleJitter
from viewgrain.transforms.geometry import (
    CenterCrop,
    Crop,
    Flip,
    InceptionCrop,
    Pad,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    ResizeShortestEdge,
    ResizeToCover,
)
from viewgrain.transforms.instances import DropCrowds, PadInstances, TightenBoxes
from viewgrain.transforms.keys import Rename, Select
from viewgrain.transforms.objects import LabelMap, NearestImage, SampleClip
from viewgrain.transforms.per_batch import PerBatch
from viewgrain.transforms.point_maps import EnsureDepth, PointMaps, PrincipalCrop
from viewgrain.transforms.ray_bundles import SampleRays
from viewgrain.transforms.render import Render
from viewgrain.transforms.sample_views import SampleViews
from viewgrain.transforms.sampling import FixedViews, PairViews
from viewgrain.transforms.savi import RenderSavi
from viewgrain.transforms.sets import EachView, MergePair, MirrorWorld, NormalizeScale, RelativePoses, StackViews
from viewgrain.transforms.steps import BatchMap, RandomBatchMap, only_moves_pictures
from viewgrain.transforms.turning import RandomAffine, Rotate
from viewgrain.transforms.undistort import Undistort
from viewgrain.transforms.values import Apply, ChannelsFirst, Grayscale, Normalize, OneHot, normalize
from viewgrain.transforms.windows import SlidingWindow

__all__ = [
    "AddFootprint",
    "AdmCrop",
    "Apply",
    "AsView",
    "BalancedCrop",
    "BatchMap",
    "BoxFromMask",
    "BucketCrop",
    "CameraMatrices",
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "Composite",
    "Crop",
    "DetrResize",
    "DropCrowds",
    "DropLabel",
    "EachView",
    "EnsureDepth",
    "FixedViews",
    "Flip",
    "ForegroundCrop",
    "GaussianBlur",
    "Grayscale",
    "InceptionCrop",
    "LabelMap",
    "MaskFrom",
    "MergePair",
    "MirrorWorld",
    "MultiCrop",
    "NearestImage",
    "Normalize",
    "NormalizeScale",
    "OneHot",
    "PackCamera",
    "Pad",
    "PadInstances",
    "PadTo",
    "PairViews",
    "PerBatch",
    "PhotometricDistortion",
    "PointMaps",
    "PrincipalCrop",
    "RandAugment",
    "RandomAffine",
    "RandomBatchMap",
    "RandomComposite",
    "RandomCrop",
    "RandomCropAtMost",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RelativePoses",
    "Rename",
    "Render",
    "RenderSavi",
    "Resize",
    "ResizeShortestEdge",
    "ResizeToCover",
    "ResizeToFit",
    "Rotate",
    "SampleClip",
    "SampleMoments",
    "SampleRays",
    "SampleViews",
    "ScaleJitter",
    "Select",
    "SlidingWindow",
    "Solarize",
    "StackViews",
    "TightenBoxes",
    "TorchvisionCrop",
    "Undistort",
    "cutmix",
    "depth_to_points",
    "drop_labels",
    "flow_to_rgb",
    "mixup",
    "normalize",
    "only_moves_pictures",
    "pack_camera",
    "plucker",
    "pose",
    "rays",
    "sample_moments",
    "unpack_camera",
]

for _public in (*map(globals().get, __all__), *map(vars(pose).get, pose.__all__)):
    if isinstance(_public, type) and dataclasses.is_dataclass(_public):
        checked(_public)


def __dir__() -> list[str]:
    return __all__
