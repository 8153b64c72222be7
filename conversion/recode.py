"""What happens to a record on its way into a shard."""

from __future__ import annotations

from dataclasses import dataclass

from viewgrain.core.raster import Raster
from viewgrain.core.view import View


@dataclass(frozen=True)
class Recode:
    def apply(self, view: View) -> View:
        verify(view)
        return view


def verify(view: View) -> None:
    """Decodes every raster. One output pixel is enough: the whole file is still read, at its cheapest."""
    for field in view.values():
        if isinstance(field, Raster):
            field.render(view.size, [(1, 1)])
