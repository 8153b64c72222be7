"""The classes for writing your own source or layout, and the sources of ArrayRecord, LMDB and HDF5 files."""

from viewgrain.grain_sources.by_container import ArrayRecordSource, HDF5Source, LMDBSource
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.files.paths import read_file
from viewgrain.grain_sources.layouts.scenes.frames import Frame, Lens, Scenes
from viewgrain.grain_sources.layouts.scenes.reader import Reader
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store
from viewgrain.grain_sources.wrappers import as_source

CatalogSource = Source

__all__ = [
    "ArrayRecordSource",
    "Catalog",
    "CatalogSource",
    "Frame",
    "HDF5Source",
    "LMDBSource",
    "Lens",
    "Reader",
    "Scenes",
    "Source",
    "Store",
    "as_source",
    "read_file",
]


def __dir__() -> list[str]:
    return __all__
