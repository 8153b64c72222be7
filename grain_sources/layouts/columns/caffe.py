"""Recognises Caffe's LMDB of `Datum` messages in order to refuse it, since its keys would fit other layouts."""

from __future__ import annotations

import re
from typing import NoReturn

import numpy as np

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.layouts.layout import Evidence, Layout
from viewgrain.grain_sources.stores.store import Store

_NUMBER = rb"[\x80-\xff]{0,4}[\0-\x7f]"
# Channels, height and width, and then data or a label; or only the bytes of a JPEG or PNG.
_DATUM = re.compile(rb"\x08%b\x10%b\x18%b[\x22\x28\x32\x35]|\x22%b(\xff\xd8\xff|\x89PNG)" % ((_NUMBER,) * 4))


def detect(store: Store) -> bool:
    def is_datums() -> bool:
        return len(keys := store.names.spaced(2)) > 0 and all(_DATUM.match(store.read(key)) for key in keys)

    return store.kind == "lmdb" and bool(store.cached("caffe", lambda: {"fits": np.array([is_datums()])})["fits"][0])


def open(store: Store) -> NoReturn:
    remedy = "Open the pictures that it was made from, or parse its values in a layout of your own."
    raise DataError(store.path, "it holds Caffe's Datum messages, which are not read", remedy)


LAYOUT = Layout("caffe", detect, open, evidence=Evidence.DECLARED)
