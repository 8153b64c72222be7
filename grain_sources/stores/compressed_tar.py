"""The names that two modules still import. records/spool.py does the work."""

from contextlib import nullcontext as unpacking_into

from viewgrain.grain_sources.records.spool import TAR_OPENERS as OPENERS
from viewgrain.grain_sources.records.spool import unpacked_tar as unpack

__all__ = ["OPENERS", "unpack", "unpacking_into"]
