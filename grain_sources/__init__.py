"""Stored data to views: stores give bytes by name, layouts give the names a meaning, records are numbered."""

from viewgrain.grain_sources.records.converted import ArrayRecordSource, HDF5Source, LMDBSource
from viewgrain.grain_sources.source import Source
from viewgrain.grain_sources.stores.store import Store

__all__ = ["ArrayRecordSource", "HDF5Source", "LMDBSource", "Source", "Store"]
