"""Transforms that make GDR-Net's regions of interest (RoIs) and training targets, and functions that decode poses.

The transforms take and return the views of a BOP source. Lengths are in metres, and "frame" means the whole image.
"""

from viewgrain.core.codecs.rle import decode_rle, encode_rle
from viewgrain.meshes.mesh import Mesh
from viewgrain.transforms.pose.background import ReplaceBackground
from viewgrain.transforms.pose.colour import AugmentColour
from viewgrain.transforms.pose.coordinates import NormalizeXyz, ObjectCoordinates, Regions, RoiMasks
from viewgrain.transforms.pose.roi import CoordinateMap, CropRoi, DynamicZoom, ResizeFrame
from viewgrain.transforms.pose.rotations import decode_rotation, encode_rotation
from viewgrain.transforms.pose.targets import ModelData, PoseTargets, decode_translation, encode_translation

__all__ = [
    "AugmentColour",
    "CoordinateMap",
    "CropRoi",
    "DynamicZoom",
    "Mesh",
    "ModelData",
    "NormalizeXyz",
    "ObjectCoordinates",
    "PoseTargets",
    "Regions",
    "ReplaceBackground",
    "ResizeFrame",
    "RoiMasks",
    "decode_rle",
    "decode_rotation",
    "decode_translation",
    "encode_rle",
    "encode_rotation",
    "encode_translation",
]


def __dir__() -> list[str]:
    return __all__
