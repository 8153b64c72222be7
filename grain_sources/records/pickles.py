"""A restricted reader of pickles. It builds plain values and numeric arrays, and runs no code from the file.

NumPy's own constructors are not called, even for NumPy's globals: given an object dtype or a forged state, they would
use bytes from the file as pointers. Inert stand-ins collect the arguments instead.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from viewgrain.core.errors import Undecodable
from viewgrain.grain_sources.records import flat_pickles
from viewgrain.grain_sources.records.pickle_limits import checked_length

_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufcSU]\d{1,6}")
_ESCAPED_BYTE = re.compile(r"[\udc80-\udcff]")


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise Undecodable(f"it holds an array of type {code!r}, and only numbers and text are read")
        self.value: Any = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes | str, dtype: _Dtype, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    values = np.frombuffer(_as_bytes(data), dtype.value).astype(dtype.value.newbyteorder("="), copy=False)
    if values.dtype.kind == "U" and values.view(np.uint32).max(initial=0) > sys.maxunicode:
        raise ValueError("an array's text is not Unicode")  # NumPy would raise SystemError when it is used.
    return values.reshape(shape, order=order) if axes is None else values.reshape(shape).transpose(axes)


def plain_array(data: bytes | str, code: Any, shape: Any) -> Any:
    """Returns an array of numbers or text from a file's own description of it, and refuses any other."""
    return _from_buffer(data, _Dtype(str(code)), shape)


def _as_bytes(data: bytes | str) -> bytes:
    """Python 2 wrote bytes as `str`, which the unpickler decodes."""
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return _from_buffer(data, dtype, ())[()] if dtype.value.itemsize else dtype.value.type()


def _latin1(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise Undecodable(f"the pickle asks for the codec {encoding!r}")
    return text.encode("latin1")


_GLOBALS: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda: _Array(),
    "numpy.core.multiarray._reconstruct": lambda *placeholders: _Array(),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": lambda *arguments: _Array(_from_buffer(*arguments)),
    "collections.OrderedDict": dict,
    # Older protocols have no opcodes for these types.
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytes(memoryview(data)),
    "_codecs.encode": _latin1,
}


class _Unpickler(pickle.Unpickler):
    stand_ins: Mapping[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module.replace('numpy._core', 'numpy.core').replace('__builtin__', 'builtins')}.{name}"
        if (known := _GLOBALS.get(path) or self.stand_ins.get(path)) is None:
            raise Undecodable(f"the pickle refers to {module}.{name}, which is not a plain value that is read")
        # A fresh wrapper, so that the pickle cannot set attributes on anything that outlives it.
        return lambda *arguments: known(*arguments)

    def persistent_load(self, identity: Any) -> Any:
        return self.find_class("pickle", "persistent_id")(identity)


def looks_pickled(data: bytes) -> bool:
    if data.endswith(b".") and not data.startswith(b"\x80"):  # Protocols 0 and 1 have no signature.
        with contextlib.suppress(Undecodable, ValueError, LookupError):
            return checked_length(data) == len(data)
    return data[:1] == b"\x80" and data[1:2] in (b"\2", b"\3", b"\4", b"\5")


def load(data: bytes, stand_ins: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """`stand_ins` has a function for each further global. That of `pickle.persistent_id` loads persistent ids."""
    if (flat := flat_pickles.load(data)) is not None:
        return flat
    try:
        checked_length(data)
        unpickler = _Unpickler(io.BytesIO(data), encoding="utf-8", errors="surrogateescape")
        unpickler.stand_ins = stand_ins or {}
        return _unwrapped(unpickler.load())
    except Undecodable:
        raise
    except Exception as error:  # noqa: BLE001 (The pickle module documents no closed set.)
        raise Undecodable(f"the pickle is damaged ({error})") from None


def _unwrapped(value: Any) -> Any:
    if isinstance(value, str):
        return _as_bytes(value) if not value.isascii() and _ESCAPED_BYTE.search(value) else value
    if isinstance(value, _Array | _Dtype):
        return value.value
    if isinstance(value, dict):
        return {_unwrapped(key): _unwrapped(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_unwrapped, value))
    if callable(value):
        raise ValueError("it is not plain data")
    return bytes(value) if isinstance(value, bytearray) else value
