"""Files at URLs. Each is read by range, and only while it is the version that was opened."""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from shmring.data._storage import servers, urls
from shmring.data._storage.errors import RecordError
from shmring.data._storage.files import File, Stamp
from shmring.data._storage.retrying import retrying, thread_pool
from shmring.errors import ShmringError

# A range joins the request before it, up to this size, across this gap plus its own length.
_REQUEST_BYTES, _GAP_BYTES = 4 << 20, 16 << 10
_REQUESTS_AT_ONCE = 32
_WILDCARD = re.compile(r"[*?]|\[[^:]*\]")  # Brackets around a colon are an IPv6 address.

Range = tuple[File, int, int]  # A file, an offset and a size.


class Storage:
    """fsspec's options, and each process's own clients. A fork cannot use its parent's."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options = dict(options or {})
        self._servers: dict[tuple[int, str], servers.Server] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._options,)

    def server_for(self, url: str) -> servers.Server:
        key = os.getpid(), urls.scheme_of(url)
        if key not in self._servers:
            self._servers.setdefault(key, servers.connect(key[1], self._options))
        return self._servers[key]

    def glob(self, pattern: str) -> list[str]:
        """The files that match, each with the pattern's query.

        fsspec's own glob takes a folder that it fails to list for an empty one.
        """
        path, query = urls.split_query(pattern)
        scheme, _, rest = path.partition("://")
        return list({name + query for name in self._match(f"{scheme}://", rest.split("/"), query)})

    def listing(self, folder: str) -> list[str]:
        """The URLs of all that it holds, each with its query. A folder's path ends in a slash."""
        path, query = urls.split_query(folder)
        return [path + name + query for name in self._names_in(folder)]

    def _names_in(self, folder: str) -> list[str]:
        server = self.server_for(folder)
        try:
            return retrying(lambda: server.names_in(folder), folder)
        except FileNotFoundError:
            return []

    def _match(self, folder: str, parts: list[str], query: str) -> Iterator[str]:
        while parts[1:] and not _WILDCARD.search(parts[0]):
            folder, parts = f"{folder}{parts[0]}/", parts[1:]
        names = self._names_in(folder + query)
        first, *rest = parts
        if first == "**" and rest:
            yield from self._match(folder, rest, query)
        for name in names:
            if not fnmatch.fnmatchcase(unquote(name.rstrip("/")), unquote(first)):
                continue
            if not name.endswith("/"):
                yield from [] if rest else [folder + name]
            elif first == "**" or rest:
                yield from self._match(folder + name, parts if first == "**" else rest, query)


class RemoteFile(File):
    is_remote = True
    scan_bytes = 4 << 20

    def __init__(self, url: str, storage: Storage) -> None:
        self.name, self._url, self._storage = urls.shown(url), url, storage
        # Not a HEAD request, since a signature holds for GET alone.
        self.stamp = self._get(0, 1, None)[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        url = state.get("_url", state["name"])  # Earlier releases had only the name.
        vars(self).update(state, name=urls.shown(url), _url=url)

    @property
    def has_query(self) -> bool:
        return bool(urls.split_query(self._url)[1])

    def read(self, offset: int, size: int) -> bytes:
        end, parts = min(offset + size, self.stamp.size), []
        while offset < end:  # A server may send less than was asked for, if it says so.
            data, stamp = self._get(offset, end, offset)
            if not _is_same_version(self.stamp, stamp):
                raise RecordError(
                    f"{self.name}, offset {offset}: the file has changed on the server since the "
                    "dataset was opened. Open it anew."
                )
            parts.append(data)
            offset += len(data)
        return b"".join(parts)

    def neighbour(self, name: str) -> File:
        path, query = urls.split_query(self._url)
        return RemoteFile(f"{path.rpartition('/')[0]}/{name}{query}", self._storage)

    def read_neighbour(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError, ShmringError):
            return self.neighbour(name).read_whole()
        return None

    @functools.cached_property
    def _address(self) -> str:
        return self._storage.server_for(self._url).address_of(self._url)

    def _get(self, start: int, end: int, offset: int | None) -> tuple[bytes, Stamp]:
        server = self._storage.server_for(self._url)
        return retrying(lambda: server.get(self._address, start, end), self._url, offset)


def _is_same_version(opened: Stamp, now: Stamp) -> bool:
    if opened.size != now.size:
        return False
    if opened.changed:  # A proxy may mark an ETag as weak.
        return opened.changed.removeprefix("W/") == now.changed.removeprefix("W/")
    return opened.modified in ("", now.modified)


def read_ranges(ranges: Sequence[Range]) -> list[memoryview]:
    """Fetch them side by side, and neighbours in one request."""
    requests: list[Range] = []
    request_of = {}  # By the number of the range.
    for number in sorted(range(len(ranges)), key=lambda n: (id(ranges[n][0]), ranges[n][1])):
        file, offset, size = ranges[number]
        last_file, start, length = requests[-1] if requests else (None, 0, 0)
        is_near = last_file is file and offset <= start + length + _GAP_BYTES + size
        if is_near and offset + size - start <= _REQUEST_BYTES:
            requests[-1] = file, start, max(length, offset + size - start)
        else:
            requests.append((file, offset, size))
        request_of[number] = len(requests) - 1
    with thread_pool(_REQUESTS_AT_ONCE) as threads:
        answers = list(threads.map(lambda request: request[0].read(*request[1:]), requests))
    parts = []
    for number, (_, offset, size) in enumerate(ranges):
        first = offset - requests[request_of[number]][1]
        parts.append(memoryview(answers[request_of[number]])[first : first + size])
    return parts
