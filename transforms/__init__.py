"""Views to arrays. Each transform is a frozen dataclass that works in any Grain pipeline."""

from viewgrain.transforms import pose
from viewgrain.transforms.cameras import (
    CameraMatrices,
    PackCamera,
    depth_to_points,
    pack_camera,
    plucker,
    rays,
    unpack_camera,
)
from viewgrain.transforms.diffusion import AdmCrop, DropLabel, SampleMoments, drop_labels, sample_moments
from viewgrain.transforms.foreground import BoxFromMask, Composite, ForegroundCrop, MaskFrom, RandomComposite
from viewgrain.transforms.geometry import (
    CenterCrop,
    Crop,
    Flip,
    Pad,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    ResizeShortestEdge,
    ResizeToCover,
)
from viewgrain.transforms.keys import Rename, Select
from viewgrain.transforms.objects import LabelMap, NearestImage, SampleClip
from viewgrain.transforms.render import Render
from viewgrain.transforms.sampling import FixedViews, PairViews, SampleViews
from viewgrain.transforms.sets import EachView, MergePair, NormalizeScale, RelativePoses, StackViews
from viewgrain.transforms.steps import only_moves_pictures
from viewgrain.transforms.undistort import Undistort
from viewgrain.transforms.values import Apply, ChannelsFirst, Normalize, OneHot, normalize

__all__ = [
    "AdmCrop",
    "Apply",
    "BoxFromMask",
    "CameraMatrices",
    "CenterCrop",
    "ChannelsFirst",
    "Composite",
    "Crop",
    "DropLabel",
    "EachView",
    "FixedViews",
    "Flip",
    "ForegroundCrop",
    "LabelMap",
    "MaskFrom",
    "MergePair",
    "NearestImage",
    "Normalize",
    "NormalizeScale",
    "OneHot",
    "PackCamera",
    "Pad",
    "PairViews",
    "RandomComposite",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RelativePoses",
    "Rename",
    "Render",
    "Resize",
    "ResizeShortestEdge",
    "ResizeToCover",
    "SampleClip",
    "SampleMoments",
    "SampleViews",
    "Select",
    "StackViews",
    "Undistort",
    "depth_to_points",
    "drop_labels",
    "normalize",
    "only_moves_pictures",
    "pack_camera",
    "plucker",
    "pose",
    "rays",
    "sample_moments",
    "unpack_camera",
]
