"""A `File` in a bucket or on a web server. Every reply is checked for its range, size and version."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, Self, TypeVar

import xxhash

from viewgrain.core.errors import DataError
from viewgrain.core.limits import MAX_MEMBER_BYTES
from viewgrain.grain_sources.files import copies
from viewgrain.grain_sources.files.access import SCHEMES, Access, BeyondTheEnd, Client, Conflict, NotFound, checked
from viewgrain.grain_sources.files.buckets import Bucket
from viewgrain.grain_sources.files.clients import Address, Entries, Facts
from viewgrain.grain_sources.files.file import File, Listing, changed, missing, too_large, truncated
from viewgrain.grain_sources.files.handles import Handle
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.files.names import is_litter
from viewgrain.grain_sources.files.overlap import overlapped, waiting_for
from viewgrain.grain_sources.files.remote_tree import RemoteTree
from viewgrain.grain_sources.files.retries import Denied, Unreachable
from viewgrain.grain_sources.files.session import current_session

T = TypeVar("T")

_LEAST_BYTES, _MOST_BYTES = 2**16, 2**23
_NEAR_BYTES = 2**20  # Fetching this many bytes takes about as long as another request.
_BLOCKS = 4
_FOLDERS_AT_ONCE, _DEEPEST = 16, 64
_WILD = re.compile(r"[*?\[]")


class Url(File):
    """A remote file or folder. Its login, query and storage options are kept in `access`, out of its string value."""

    is_local = False
    access: Access
    known: Facts | None = None
    _as_given = ""  # The path as the user escaped it, which a signed URL must keep.

    @property
    def is_web(self) -> bool:
        return self.access.scheme.startswith("http")

    @property
    def _origin(self) -> str:
        return "/".join(self.split("/", 3)[:3])

    def at(self, path: str) -> Self:
        url = type(self)(path)
        url.access, url._as_given = self.access, self._as_given if path == self else ""
        return url

    def address(self, ending: str = "") -> Address:
        access, rest = self.access, self.partition("://")[2]
        host, slash, path = rest.partition("/")
        if not self.is_web:
            return Address(path and path + ending, access.learned)
        path = self._as_given or slash + urllib.parse.quote(path, errors="surrogateescape")
        return Address(f"{access.scheme}://{access.login}{host}{path}{ending}{access.query}", access.learned)

    @property
    def _identity(self) -> str:
        return self.address().text if self.is_web else str(self)

    def attempt(self, request: Callable[[Any], T]) -> T:
        return self.access.attempt(self, request)

    def _look_up(self) -> Facts | None:
        """Returns the object's size and version, or None if it does not exist."""
        if self.known is None and self.count("/") > 2:
            seen, key = session.found if (session := current_session()) else {}, self._identity
            if key not in seen:
                try:
                    seen[key] = self.attempt(self._probe)
                except NotFound:
                    seen[key] = None
                except BeyondTheEnd:  # It is empty, and so is the object that stands for a folder in Azure.
                    seen[key] = Facts(0, "") if self.is_web or not self._has_children() else None
            self.known = seen[key]
        return self.known

    def _probe(self, client: Client) -> Facts | None:
        reply = client.get(self.address(), (0, 1))  # A signed URL does not allow HEAD.
        if reply.length == 1 and not reply.is_gzipped:
            list(reply.blocks)
        if reply.is_page:
            return None
        if reply.is_gzipped:
            return Facts(sum(map(len, self._unpacked(client, reply.version))), reply.version, is_gzipped=True)
        if reply.size is None:
            raise self._without_ranges()
        return Facts(reply.size, reply.version)

    def _unpacked(self, client: Client, version: str) -> Iterator[bytes]:
        reply = client.get(self.address())
        if reply.version != version:
            raise changed(self)
        return reply.blocks

    def _without_ranges(self) -> Unreachable:
        return Unreachable(f"{self}: the server does not send the byte range asked for. Download the file first.")

    @property
    def _facts(self) -> Facts:
        if (facts := self._look_up()) is None:
            raise missing(self)
        return facts

    def is_file(self) -> bool:
        """Returns whether the object exists. A denial counts as absence, unless a listing shows the object.

        Servers also deny access to an absent object if the caller may not list the bucket, or only below a prefix.
        """
        try:
            return self._look_up() is not None
        except Denied:
            if not self.is_web and self.as_listed():
                raise
            return False

    def as_listed(self) -> Facts | None:
        """Returns what a new listing of its bucket shows of this object."""
        folder, _, name = self.rpartition("/")
        with contextlib.suppress(Denied):
            return self.at(folder)._peek(name[:-1].rstrip("."), 50).get(name)
        return None

    def is_folder(self) -> bool:
        return "://" in self and not self.is_file() and self._has_children()

    def _has_children(self) -> bool:
        with contextlib.suppress(NotFound, Denied):
            return bool(self._peek())
        return False

    @property
    def size(self) -> int:
        return self._facts.size

    @property
    def stamp(self) -> str:
        """A hash of the object's version. If the server gives none it is random, so that no cache entry matches."""
        version = self._facts.version or self.__dict__.setdefault("_random_version", os.urandom(8))
        return xxhash.xxh3_128_hexdigest(ascii((self.access.server, self._identity, self.size, version)).encode())

    def read(self, offset: int, count: int) -> bytes:
        """Reads ahead while a dataset is being opened. Afterwards it fetches only the requested bytes."""
        session = current_session()
        blocks: _ReadAhead | None = vars(session.per_thread).setdefault("blocks", _ReadAhead()) if session else None
        return blocks.read(self, offset, count) if blocks else self._read(offset, count)

    def _read(self, offset: int, count: int) -> bytes:
        if not 0 <= offset <= offset + count <= self.size:
            raise truncated(self)
        if self._facts.is_gzipped:
            return self._copy.use(LocalFile.read, offset, count)
        return self._fetch(offset, count, self.size, self._facts.version.__eq__) if count else b""

    @functools.cached_property
    def _copy(self) -> Handle[LocalFile]:
        return self.handle(copy.copy)

    def read_whole(self, size: int | None = None, is_version: Callable[[str], bool] = bool) -> bytes:
        """Fetches the whole object in one request, and checks it against the size and version from a listing."""
        return self._fetch(0, size, size, is_version)

    def read_head(self, count: int, size: int | None = None, is_version: Callable[[str], bool] = bool) -> bytes:
        """Like `read_whole`, for the first bytes. If anything is amiss it gives none, and a whole read decides."""

        def fetch(client: Client) -> bytes:
            reply = client.get(self.address(), (0, count))
            is_other = size not in (None, reply.size) or (reply.version and not is_version(reply.version))
            return b"" if is_other or reply.start or reply.is_gzipped else self._joined(reply.blocks, MAX_MEMBER_BYTES)

        with contextlib.suppress(DataError):
            return waiting_for(lambda: self.attempt(fetch))
        return b""

    def _fetch(self, start: int, count: int | None, size: int | None, is_version: Callable[[str], bool]) -> bytes:
        span = None if count is None or count == size else (start, start + count)

        def fetch(client: Client) -> bytes:
            reply = client.get(self.address(), span)
            is_resized = None not in (size, reply.size) and size != reply.size and not reply.is_gzipped
            if is_resized or (reply.version and not is_version(reply.version)):
                raise changed(self)
            if reply.start != start or (span and (reply.size is None or (reply.length or 0) > (count or 0))):
                raise self._without_ranges()
            if count is None and (reply.size or 0) > MAX_MEMBER_BYTES:
                raise too_large(self, reply.size or 0)
            data = self._joined(reply.blocks, max(count or 0, MAX_MEMBER_BYTES))
            if not reply.is_gzipped and (reply.size if count is None else count) not in (None, len(data)):
                raise EOFError
            if not span:
                self.known = self.known or Facts(len(data), reply.version, reply.is_gzipped)
            return data

        def request(client: Client) -> bytes:
            try:
                return fetch(client)
            except (DataError, Unreachable):
                if not (self.is_web and self.access.learned.pop(self.address().text, None)):
                    raise
            return fetch(client)  # A redirect led to something else, such as a maintenance page.

        return waiting_for(lambda: self.attempt(request))

    def _joined(self, blocks: Iterable[bytes], most: int) -> bytes:
        parts, size = [], 0
        for block in blocks:
            parts.append(block)
            if (size := size + len(block)) > most:
                raise too_large(self, size)
        return b"".join(parts)

    def around(self, offset: int, count: int) -> Callable[[int, int], bytes]:
        data = self.read(offset, min(count, self.size - offset))
        return lambda at, n: data[at - offset :][:n] if offset <= at <= offset + len(data) - n else self.read(at, n)

    def onwards(self) -> Callable[[int, int], bytes]:
        own = _ReadAhead()
        return lambda offset, count: self.read(offset, count) if current_session() else own.read(self, offset, count)

    def overlapped(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        return overlapped(function, items)

    def handle(self, opener: Callable[..., T], *arguments: Any) -> Handle[T]:
        return copies.Copy(opener, copies.Remote(self, self.size, self.stamp, self._download), *arguments)

    def fits_on_disk(self) -> bool:
        return self.size <= copies.capacity()

    def _download(self, output: IO[bytes]) -> None:
        def unpack(client: Client) -> None:
            output.seek(0)
            output.writelines(self._unpacked(client, self._facts.version))

        def part(start: int) -> bytes:
            return self._read(start, min(_MOST_BYTES, self.size - start))

        if self._facts.is_gzipped:
            self.attempt(unpack)
        else:
            output.writelines(overlapped(part, range(0, self.size, _MOST_BYTES), 8))

    def _entries(self, whole_tree: bool = False) -> Entries:
        entries: Entries = self.attempt(lambda client: client.entries(self.address("/"), whole_tree))
        return entries

    def _peek(self, after: str = "", count: int = 1) -> Entries:
        """Returns some of the entries below this folder. A bucket gives the first `count` that follow `after`."""
        if self.is_web:
            return self._entries()
        entries: Entries = self.attempt(lambda client: client.peek(self.address("/"), after, count))
        return entries

    def children(self) -> list[str]:
        with contextlib.suppress(NotFound):
            return [name.rstrip("/") for name in self._entries()]
        return []

    def _tree(self) -> Entries:
        """Lists everything below this folder, with `folder/` entries for some folders.

        The pages of one listing must be fetched in order, so subfolders are listed in parallel.
        """
        found: Entries = {}
        folders = [""]
        for _ in range(_DEEPEST):
            whole = not self.is_web and len(folders) >= _FOLDERS_AT_ONCE
            urls = [self.at(f"{self}/{folder}"[:-1]) for folder in folders]
            listings = zip(folders, overlapped(functools.partial(Url._entries, whole_tree=whole), urls), strict=True)
            below = {folder + name: facts for folder, entries in listings for name, facts in entries.items()}
            found |= (below := {name: facts for name, facts in below.items() if not is_litter(name)})
            if whole or not (folders := [name for name in below if name.endswith("/")]):
                return found
        raise DataError(self, f"its folders are nested more than {_DEEPEST} deep", "Remove the link that leads back.")

    def listing(self) -> Listing:
        return RemoteTree(self, self._tree())

    def matches(self) -> list[Self]:
        wild = _WILD.search(self, len(self._origin))
        if wild is None or self.is_file() or self.is_folder():
            return [self]
        from fsspec.utils import glob_translate

        folder = self.at(self[: self.rindex("/", 0, wild.start())])
        pattern = self[len(folder) + 1 :]
        listed = folder._tree() if "/" in pattern or "**" in pattern else folder.children()
        # The pattern may match a folder, and a bucket lists only the top ones, so derive them from the names.
        names = {name[: slash.start()] for name in listed for slash in re.finditer("/|$", name) if not is_litter(name)}
        fits = re.compile(glob_translate(pattern)).fullmatch
        return [folder.child(name) for name in names if fits(name) and not name.endswith("/")]

    def afresh(self) -> Self:
        """Returns this path with nothing remembered about it, not even by the session."""
        if session := current_session():
            session.found.pop(self._identity, None)
        return self.at(self)

    def write(self, content: IO[bytes], *, only_new: bool = False, replacing: str | None = None) -> str:
        """Writes the whole object at once, and returns its new `stamp`.

        Raises `FileExistsError` if `only_new` and it exists, or if its stamp is not `replacing`. The server decides, so
        one of several such writers wins. Their contents must differ, and a conditional write is held in memory.
        """
        size, tries, version = content.seek(0, os.SEEK_END), 0, "" if only_new else None
        taken = FileExistsError(f"{self}: another writer was first")
        if replacing is not None:
            if not (old := self.afresh()).is_file() or old.stamp != replacing:
                raise taken
            version = old._facts.version

        def request(client: Bucket) -> Facts:
            nonlocal tries
            tries += 1
            content.seek(0)
            return Facts(size, client.put(self.address(), content, size, version))

        try:
            facts = self.attempt(request)
        except (Conflict, NotFound):
            if version is None:
                raise
            content.seek(0)
            # A try whose reply was lost may have succeeded.
            if tries == 1 or not (new := self.afresh()).is_file() or new.head(size + 1) != content.read():
                raise taken from None
            return new.stamp
        new = self.afresh()
        new.known = facts
        return new.stamp

    def copy_to(self, target: Url) -> None:
        self.attempt(lambda client: client.copy(self.address(), target.address()))
        target.afresh()

    def remove(self) -> None:
        with contextlib.suppress(NotFound):  # An earlier try may have succeeded.
            self.attempt(lambda client: client.remove(self.address()))
        self.afresh()


class _ReadAhead:
    """A read-ahead buffer of the last few replies. Requests grow while reads are sequential, as in indexing."""

    def __init__(self) -> None:
        self._blocks: collections.deque[tuple[Url, int, bytes]] = collections.deque(maxlen=_BLOCKS)

    def read(self, url: Url, offset: int, count: int) -> bytes:
        wanted = _LEAST_BYTES
        for other, start, data in self._blocks:
            if other == url and other.access is url.access and other.known == url.known and start <= offset:
                if offset + count <= start + len(data):
                    return data[offset - start : offset - start + count]
                if offset <= start + len(data) + _NEAR_BYTES:
                    wanted = max(wanted, min(4 * len(data), _MOST_BYTES))
        data = url._read(offset, max(count, min(wanted, url.size - offset)))
        self._blocks.append((url, offset, data))
        return data[:count]


def parse(text: str) -> Url:
    """Parses a URL that a user gave, and attaches the current session's storage options."""
    scheme, _, rest = text.partition("://")
    scheme = {"gcs": "gs", "s3a": "s3"}.get(scheme.lower(), scheme.lower())
    if scheme not in SCHEMES:
        raise ValueError(f"{scheme}:// is not known. Give a path, or an address of {', '.join(SCHEMES)}.")
    login = query = path = ""
    if scheme.startswith("http"):
        parts = urllib.parse.urlsplit(text)
        user, at, host = parts.netloc.rpartition("@")
        login, query = user + at, parts.query and f"?{parts.query}"
        path = urllib.parse.quote(parts.path.rstrip("/"), safe="%/:@!$&'()*+,;=")
        rest = host + urllib.parse.unquote(path, errors="surrogateescape")
    if not (host := rest.partition("/")[0]) or "@" in host:
        raise ValueError(f"{scheme}:// must be followed by a bucket or a host. Keys go in storage_options.")
    url = Url(f"{scheme}://{rest.rstrip('/')}")
    url.access, url._as_given = Access(scheme, checked(scheme, _options_for(scheme)), login, query), path
    return url


def _options_for(scheme: str) -> Mapping[str, Any]:
    if (session := current_session()) is None:
        return {}
    session.schemes.add(scheme)
    if session.options.keys() <= SCHEMES.keys():
        return dict(session.options.get(scheme, {}))
    if others := session.schemes - {scheme}:
        example = f"{{{min(others)!r}: {{...}}, {scheme!r}: {{...}}}}"
        raise ValueError(f"The paths have several schemes, so give storage_options by scheme: {example}.")
    return dict(session.options)
