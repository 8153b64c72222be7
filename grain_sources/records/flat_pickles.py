"""Reads the commonest pickled record, one dict of bytes, text and numbers, without the unpickler.

Such a record cannot nest or refer, so it needs none of `pickle_limits`, which costs 3% of loading a photo.
"""

from __future__ import annotations

import pickle
import re
import struct
from typing import Any

# The protocol, a frame, an empty dict, its place in the memo, and the mark before its items.
_START = re.compile(rb"\x80[\3-\5](?:\x95.{8})?\}(?:\x94|q\0)\(", re.DOTALL)
_END = pickle.SETITEMS + pickle.STOP
_NUMBER, _BYTES, _TEXT, _CONSTANT, _IGNORED = range(5)
_OPCODES: dict[int, tuple[int, int, Any]] = {
    opcode[0]: (kind, 1 + struct.calcsize(argument), constant or struct.Struct(argument).unpack_from)
    for opcode, kind, argument, *constant in (
        (pickle.BININT1, _NUMBER, "<B"),
        (pickle.BININT2, _NUMBER, "<H"),
        (pickle.BININT, _NUMBER, "<i"),
        (pickle.BINFLOAT, _NUMBER, ">d"),
        (pickle.SHORT_BINBYTES, _BYTES, "<B"),
        (pickle.BINBYTES, _BYTES, "<I"),
        (pickle.SHORT_BINUNICODE, _TEXT, "<B"),
        (pickle.BINUNICODE, _TEXT, "<I"),
        (pickle.NONE, _CONSTANT, "", None),
        (pickle.NEWTRUE, _CONSTANT, "", True),
        (pickle.NEWFALSE, _CONSTANT, "", False),
        (pickle.MEMOIZE, _IGNORED, ""),
        (pickle.BINPUT, _IGNORED, "x"),
        (pickle.FRAME, _IGNORED, "8x"),
    )
}


def load(data: bytes) -> dict[Any, Any] | None:
    """Returns None for any other pickle, and for a damaged one."""
    if not (data.endswith(_END) and (start := _START.match(data))):
        return None
    items, at, end = list[Any](), start.end(), len(data) - len(_END)
    try:
        while at < end:
            kind, size, argument = _OPCODES[data[at]]
            if kind == _NUMBER:
                items += argument(data, at + 1)
            elif kind <= _TEXT:
                content = data[at + size : at + size + (length := argument(data, at + 1)[0])]
                items.append(content if kind == _BYTES else content.decode())
                at += length
            elif kind == _CONSTANT:
                items += argument
            at += size
        return dict(zip(items[::2], items[1::2], strict=True)) if at == end else None
    except (KeyError, ValueError, struct.error):
        return None
