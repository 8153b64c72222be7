"""The error that all bad data raises, and warnings about data."""

from __future__ import annotations

import logging
from typing import Any


class DataError(Exception):
    """Data is missing, damaged or not what was asked for. The message is "where: cause. remedy".

    Attributes:
        where: The file, followed by the archive member, record or field if there is one.
        cause: What is wrong.
        remedy: What to do about it.
    """

    _record: Any = None

    def __init__(self, where: object, cause: str, remedy: str) -> None:
        super().__init__(str(where), cause, remedy)
        self.where, self.cause, self.remedy = str(where), cause, remedy

    def __str__(self) -> str:
        return plain_text(f"{self.where}: {self.cause.rstrip('.')}. {self.remedy}")


class UnsafeToRead(DataError):
    """A file is damaged in a way that would crash the library that reads it."""


def met_in(record: int, error: DataError) -> DataError:
    """Tags `error` with the record that raised it, unless it has a tag, and returns it.

    A missing file gives the same message for all its records, and the tag lets them be counted separately.
    """
    if error._record is None:
        error._record = record
    return error


def identity(error: DataError) -> tuple[str, Any]:
    """Returns a key that is equal for all errors of the same bad record."""
    return error.where, error._record


class Undecodable(Exception):
    """Raised by code that sees only bytes. The caller knows the file, and turns this into a `DataError`."""

    def __init__(self, cause: str, remedy: str = "Replace or remove it.") -> None:
        super().__init__(cause)
        self.remedy = remedy


def warn(where: str, warning: str) -> None:
    logging.getLogger("viewgrain").warning("%s", plain_text(f"{where}: {warning}"))


def plain_text(text: str) -> str:
    """Escapes control characters, so that a name from a dataset cannot inject terminal commands."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
