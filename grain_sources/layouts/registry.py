"""The one place where layouts are listed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from viewgrain.grain_sources.layouts import bop
from viewgrain.grain_sources.layouts.images import (
    class_folders,
    label_file,
    latents,
    numbered_keys,
    pictures,
    stylegan,
    voc,
    webdataset,
)
from viewgrain.grain_sources.layouts.scenes import (
    colmap,
    gobjaverse,
    ln3diff,
    realestate10k,
    shapenet,
    srn,
    transforms_json,
)
from viewgrain.grain_sources.stores.store import Store


class Layout(NamedTuple):
    detect: Callable[[Store], bool]
    open: Callable[..., Any]
    gather: Callable[[Sequence[Store]], Store | None] | None = None
    """The one tree that several archives make, if they are the parts of a download in this layout."""
    restore: Callable[..., Any] | None = None
    """Opens what `Source._for_storage` gave, once converted. It takes the options of `open`."""


# Tried in this order, so the more specific come first.
LAYOUTS = {
    module.__name__.rpartition(".")[2]: Layout(*(getattr(module, name, None) for name in Layout._fields))  # type: ignore[arg-type]
    for module in (
        latents,
        bop,
        voc,
        ln3diff,
        stylegan,
        numbered_keys,
        srn,
        shapenet,
        transforms_json,
        gobjaverse,
        colmap,
        realestate10k,
        webdataset,
        label_file,
        class_folders,
        pictures,
    )
}
# Nearly any tree fits these, so wrapping folders and splits are looked for first.
FALLBACKS = ("class_folders", "pictures")
REGISTERED_BY_USER: set[str] = set()


def register_layout(name: str, *, detect: Callable[[Store], bool], open: Callable[..., Any]) -> None:
    """Teaches `vg.open` a layout. It is tried before those registered earlier, and works from every store.

    Args:
        name: What `vg.open(path, layout=...)` calls it. A layout of that name is replaced.
        detect: Says from a `Store` whether it holds this layout.
        open: Takes the store and any keyword options given to `vg.open`. Returns a `Source`, or any
            picklable sequence of `View`s.
    """
    earlier = {other: layout for other, layout in LAYOUTS.items() if other != name}
    REGISTERED_BY_USER.add(name)
    LAYOUTS.clear()
    LAYOUTS.update({name: Layout(detect, open)} | earlier)
