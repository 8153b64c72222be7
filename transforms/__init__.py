"""Views to arrays. Each transform is a frozen dataclass that works in any Grain pipeline."""

from viewgrain.transforms.diffusion import AdmCrop, DropLabel, SampleMoments, drop_labels, sample_moments
from viewgrain.transforms.geometry import (
    CenterCrop,
    Flip,
    Pad,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    ResizeShortestEdge,
)
from viewgrain.transforms.keys import Rename, Select
from viewgrain.transforms.render import Render
from viewgrain.transforms.values import ChannelsFirst, Normalize, OneHot, normalize

__all__ = [
    "AdmCrop",
    "CenterCrop",
    "ChannelsFirst",
    "DropLabel",
    "Flip",
    "Normalize",
    "OneHot",
    "Pad",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Rename",
    "Render",
    "Resize",
    "ResizeShortestEdge",
    "SampleMoments",
    "Select",
    "drop_labels",
    "normalize",
    "sample_moments",
]
