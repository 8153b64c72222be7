"""What a client of a bucket or a web server is asked, and what it replies."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from viewgrain.core.decompressing import Decompressing

BLOCK_BYTES = 2**20
_MESSAGE = re.compile(r'<Message>([^<\n]*)|"(?:message|error)":\s*"([^"]*)"|\A([^<{\n]*)$', re.MULTILINE)


class Address(NamedTuple):
    text: str
    """The full URL for a web server, or the key in a bucket."""
    learned: dict[str, Any]
    """What earlier requests for this dataset found out, such as redirects and a region. Workers inherit it."""


class Facts(NamedTuple):
    """An object's size and version. If `is_gzipped`, GCS stores it gzipped, and `size` is that of the content."""

    size: int
    version: str
    is_gzipped: bool = False


Entries = dict[str, Facts | None]
"""A listing, with names relative to the listed folder. A folder's name ends in `/`."""


@dataclass
class Reply:
    """A successful reply whose body is not yet read.

    Attributes:
        blocks: The object's bytes from offset `start`, as they arrive. They are decompressed if `is_gzipped`.
        length: The length of the body, if the reply gives it.
        size: The size of the whole object, if the reply gives it.
        version: A string that changes with the content. It is empty if the server gives none.
        is_gzipped: Whether GCS stores the object gzipped, in which case it serves no byte ranges of the content.
        is_page: Whether the body is an HTML page from a web server.
        headers: A web server's headers, by lower-case name.
    """

    blocks: Iterator[bytes]
    start: int
    length: int | None
    size: int | None
    version: str
    is_gzipped: bool
    is_page: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)


class Refusal(Exception):
    """A reply with an error status. Its text quotes the cause from `body`, which may be XML, JSON or plain text.

    `wait` is the pause that the server asks for, in seconds.
    """

    def __init__(self, status: int, body: str = "", wait: float = 0.0) -> None:
        code, message = re.search(r"<Code>(\w+)<", body), _MESSAGE.search(body)
        self.status, self.wait, self.code = status, wait, code[1] if code else ""
        cause = html.unescape("".join(message.groups("")))[:300].strip().rstrip(".") if message else ""
        super().__init__(": ".join(filter(None, [f"HTTP {status} {self.code}".strip(), cause])))


class Failure(Exception):
    """A request got no reply. Its text may be shown, unlike a library's, which may quote a signed URL."""


def inflated(blocks: Iterator[bytes]) -> Iterator[bytes]:
    yield from Decompressing(lambda most: bytes(next(blocks, b"")))
