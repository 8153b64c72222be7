"""Generated datasets, so that the demo, the notebooks and a first try need no download."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from viewgrain.conversion.samples.photos import write_latents, write_photos
from viewgrain.conversion.samples.poses import write_poses
from viewgrain.conversion.samples.scenes import write_scenes
from viewgrain.conversion.samples.shapes import write_class_masks, write_shapes
from viewgrain.conversion.samples.sprites import write_sprites
from viewgrain.core.errors import DataError
from viewgrain.core.options import checked

_WRITERS: dict[str, Callable[[Path], None]] = {
    "photos": write_photos,
    "latents": write_latents,
    "renders": write_scenes,
    "poses": lambda folder: write_poses(folder, frames=8, seed=5),  # With this seed no object is wholly hidden.
    "sprites": lambda folder: write_sprites(folder / "sprites.hdf5", 512),
    "shapes": write_shapes,
    "class_masks": write_class_masks,
}


@checked
def sample_data(
    kind: Literal["photos", "latents", "renders", "poses", "sprites", "shapes", "class_masks"],
    destination: str | os.PathLike[str] | None = None,
) -> Path:
    """Generates a small dataset for `vg.open`, and returns its folder. Its content may change between releases.

    >>> folder = vg.sample_data("renders")
    >>> folder.name
    'sample_renders'
    >>> sorted(vg.open(folder)[0].fields)
    ['camera', 'depth', 'image']

    Args:
        kind: "photos" are class folders of JPEGs, "latents" MaskDiT's LMDB for those photos, "renders" posed views
            with depth, "poses" a BOP dataset, and "sprites" scenes with a mask for each object. "shapes" is a COCO
            dataset with polygons, and "class_masks" has its pictures with a mask of classes. Both have the splits
            `train` and `val`.
        destination: A new or empty folder, by default `sample_<kind>` in the working directory. If an earlier call
            has filled it with this kind, it is returned as it is.
    """
    folder = Path(f"sample_{kind}" if destination is None else destination).expanduser()
    marker, target = f".viewgrain-sample-{kind}", folder.resolve()
    if _is_free(target):
        if target == Path.cwd():  # The rename would leave this process in a deleted folder.
            raise ValueError(f"The destination cannot be the working directory. Name a folder in it, such as {kind!r}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        # One rename publishes it, so neither a kill nor another host doing the same leaves half a dataset.
        with tempfile.TemporaryDirectory(prefix=".viewgrain-", dir=target.parent) as scratch:
            (unfinished := Path(scratch, kind)).mkdir()
            _WRITERS[kind](unfinished)
            (unfinished / marker).touch()
            try:
                unfinished.rename(target)
            except OSError:
                if _is_free(target):
                    raise
    if not (target / marker).exists():
        raise DataError(folder, f"it exists and does not hold the sample {kind}", "Choose a new or empty folder.")
    return folder


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))
