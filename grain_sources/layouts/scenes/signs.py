"""What the posed layouts share for detection."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from viewgrain.core.errors import DataError
from viewgrain.core.text import parse_json
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.layouts.markers import Marker
from viewgrain.grain_sources.stores.store import Store

RECONSTRUCTED = (
    *("co3d", "wai", "scannet", "mvsnet", "llff", "idr", "tum_rgbd", "seven_scenes", "replica", "tartanair"),
    *("realestate10k", "zero123"),
)
"""The layouts beside whose files people run COLMAP or nerfstudio, or which are made from their output."""

_OTHER_CAMERAS = (
    r"(?i)(.*/)?([^/]*(?<![a-z])(transforms|cam(era)?s?|poses?|(in|ex)trinsics?|calib\w*|traj\w*)(?![a-z])[^/]*"
    r"(/[^/]*)?\.(json|txt|np[yz]|bin|ya?ml|xml)|(images|points3D|rigs|frames|bbox)\.(bin|txt)|.*\.(ply|db|cfg|vis))"
)


class CameraFiles(Marker):
    def some(self, store: Store) -> list[re.Match[str]]:
        """Matches the first few files and a spread of the others, since a download may lack its beginning."""
        names = dict.fromkeys([*self.first(store), *store.names.spaced(64)])
        return list(filter(None, map(self._pattern.fullmatch, names)))

    def mention(self, store: Store, key: bytes) -> bool:
        """Returns whether one of the first JSON files has `key`, or is damaged: that is to fail when it is opened."""
        for name in self.first(store)[:3]:
            if key in sniffed(data := store.read(name)):
                return True
            try:
                parse_json(data, name, store.encoding)
            except DataError:
                return True
        return False


def sniffed(data: bytes) -> bytes:
    """Returns bytes in which ASCII words can be looked for, even if the text is UTF-16."""
    return data.replace(b"\0", b"")


def posed(
    name: str,
    detect: Callable[[Store], bool],
    open: Callable[..., Any],
    sign: str,
    *,
    refines: tuple[str, ...] = (),
    passes_over: Mapping[str, str] | None = None,
    **hooks: Any,
) -> Layout:
    """Returns a layout whose camera files declare the dataset. Some of those also read as tables of the pictures."""
    passes_over = {**(passes_over or {}), "the same cameras in another form, and their points": _OTHER_CAMERAS}
    hooks |= {"evidence": Evidence.DECLARED, "refines": (*refines, "label_file"), "passes_over": passes_over}
    return Layout(name, detect, open, sign=sign, **hooks)
