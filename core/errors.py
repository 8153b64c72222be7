"""The error that all bad data raises."""

from __future__ import annotations


class DataError(Exception):
    """Data is missing, damaged or not what was asked for.

    Attributes:
        where: The file and, where they apply, the member or record and the field.
        cause: What is wrong.
        remedy: What to do about it.
    """

    def __init__(self, where: object, cause: str, remedy: str) -> None:
        super().__init__(str(where), cause, remedy)
        self.where, self.cause, self.remedy = str(where), cause, remedy

    def __str__(self) -> str:
        return plain_text(f"{self.where}: {self.cause.rstrip('.')}. {self.remedy}")


class Undecodable(Exception):
    """Raised by code that sees only bytes. Its caller knows the file, and raises a `DataError`."""

    def __init__(self, cause: str, remedy: str = "Replace or remove it.") -> None:
        super().__init__(cause)
        self.remedy = remedy


def plain_text(text: str) -> str:
    """Escapes control characters, so that a name from a dataset cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
