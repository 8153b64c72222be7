"""A restricted reader of pickles. It builds plain values and numeric arrays, and runs no code from the file.

NumPy's own constructors are not called, even for NumPy's globals: given an object dtype or a forged state, they would
use bytes from the file as pointers. Inert stand-ins collect the arguments instead.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from viewgrain.core.errors import Undecodable

_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufcSU]\d{1,6}")


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise Undecodable(f"the pickle holds an array of type {code!r}, and only numbers and text are read")
        self.value: Any = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    def __init__(self, *placeholders: Any) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    values = np.frombuffer(data, dtype.value).astype(dtype.value.newbyteorder("="), copy=False)
    return values.reshape(shape, order=order) if axes is None else values.reshape(shape).transpose(axes)


def _latin1(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise Undecodable(f"the pickle asks for the codec {encoding!r}")
    return text.encode("latin1")


_GLOBALS: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, ())[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
    # Protocol 2 encodes bytes with these two.
    "_codecs.encode": _latin1,
    "__builtin__.bytes": lambda: b"",
}


class Dialect(NamedTuple):
    """The globals and persistent ids that one kind of pickle may refer to."""

    names: Mapping[str, Callable[..., Any]]
    """The stand-in for each global."""
    description: str
    persistent: Callable[[Any], Any] | None = None
    """The stand-in for a persistent id."""


_NUMPY = Dialect(_GLOBALS, "NumPy arrays and plain values")


class _Unpickler(pickle.Unpickler):
    dialect: Dialect

    def find_class(self, module: str, name: str) -> Any:
        known = self.dialect.names.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if known is None:
            raise Undecodable(f"the pickle refers to {module}.{name}, and only {self.dialect.description} are read")
        # A fresh wrapper, so that the pickle cannot set attributes on anything that outlives it.
        return lambda *arguments: known(*arguments)

    def persistent_load(self, identity: Any) -> Any:
        if self.dialect.persistent is None:
            raise ValueError("it refers to data outside itself")
        return self.dialect.persistent(identity)


def looks_pickled(data: bytes) -> bool:
    return data[:1] == b"\x80" and data[1:2] in (b"\2", b"\3", b"\4", b"\5")


def load(data: bytes, dialect: Dialect = _NUMPY) -> Any:
    try:
        # The unpickler allocates whatever a length or a memo number asks for, so both are checked first.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(data):
                raise ValueError("a number is larger than the file")
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.dialect = dialect
        return _unwrapped(unpickler.load(), [len(data)])
    except Undecodable:
        raise
    except Exception as error:  # noqa: BLE001 (The pickle module documents no closed set.)
        raise Undecodable(f"the pickle is damaged ({error})") from None


def _unwrapped(value: Any, budget: list[int]) -> Any:
    budget[0] -= 1  # Shared references can describe a huge tree in a few bytes.
    if budget[0] < 0 or callable(value):
        raise ValueError("it is not plain data")
    if isinstance(value, _Array | _Dtype):
        return value.value
    if isinstance(value, dict):
        return {key: _unwrapped(item, budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(item, budget) for item in value)
    return value
