"""One request to each kind of server, through fsspec's client for it.

fsspec's own reads give bytes alone, whatever the status, the range and the version of the answer
were. These give bytes only from an answer that holds the range, along with that answer's version.
"""

import contextlib
import html.parser
import importlib
import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urljoin, urlsplit

from shmring._compat.fsspec import run_coroutine, send_get
from shmring.data._storage import urls
from shmring.data._storage.errors import RecordError
from shmring.data._storage.files import Stamp
from shmring.data._storage.retrying import BadAnswer, bad_status

_SILENT_SECONDS = 20
_MODIFIED_KEYS = ("Last-Modified", "LastModified", "last_modified", "mtime", "updated", "created")
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")

# A fork that dropped its parent's client would close it, and so silence the parent's connections.
_clients_kept: dict[int, Any] = {}


class Server:
    """Any of fsspec's file systems. It shows no answer, so the version is asked for afterwards."""

    package = "fsspec"

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self._client = importlib.import_module("fsspec").filesystem(scheme, **options)
        self._client.invalidate_cache()  # fsspec hands out one client, with its old listings.
        _clients_kept[id(self._client)] = self._client

    def address_of(self, url: str) -> str:
        """What `get` takes for the file."""
        if self._client.info(url)["type"] == "directory":
            raise RecordError(
                f"{urls.shown(url)} is a folder. End it with a slash to read its files."
            )
        return url

    def get(self, address: str, start: int, end: int) -> tuple[bytes, Stamp]:
        """The range or its beginning, and the version that it is from."""
        # The others read through a file object, which would fetch megabytes ahead.
        options = {} if self._client.async_impl else {"cache_type": "none"}
        data = self._client.cat_file(address, start=start, end=end, **options)
        self._client.invalidate_cache(address)
        entry = self._client.info(address)
        if len(data) != max(0, min(end, entry["size"]) - start):
            raise BadAnswer(f"{len(data):,} bytes came for {end - start:,}")
        modified = next((str(entry[key]) for key in _MODIFIED_KEYS if entry.get(key)), "")
        return data, Stamp(entry["size"], modified, entry.get("ETag") or entry.get("etag") or "")

    def names_in(self, folder: str) -> list[str]:
        """As they are written in a URL. A folder's ends in a slash."""
        with self._telling_status():
            entries = self._client.ls(folder, detail=True)
        return [
            os.path.basename(entry["name"].rstrip("/")) + "/" * (entry["type"] == "directory")
            for entry in entries
            if entry["type"] == "directory" or not entry["name"].endswith("/")
        ]

    @contextlib.contextmanager
    def _telling_status(self) -> Iterator[None]:
        """Turns the client's own error for a status into a `BadAnswer`, if that error is known."""
        yield


class _LinkParser(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)


class Http(Server):
    package = "'fsspec[http]'"

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        # By default a silent server is waited for for five minutes, at each try.
        timeout = importlib.import_module("aiohttp").ClientTimeout(
            total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS
        )
        session = {"timeout": timeout, "requote_redirect_url": False}
        session.update(options.get("client_kwargs") or {})
        super().__init__(scheme, {**options, "client_kwargs": session})

    def address_of(self, url: str) -> str:
        return url

    def get(self, address: str, start: int, end: int) -> tuple[bytes, Stamp]:
        async def request() -> tuple[bytes, Stamp]:
            headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            async with await self._send(address, headers) as answer:
                count, stamp = _checked(answer.status, answer.headers, start, end)
                if answer.headers.get("content-encoding", "") in ("gzip", "deflate", "br", "zstd"):
                    raise BadAnswer("the answer is compressed")
                if answer.content_length == count:
                    return await answer.read(), stamp
                return await answer.content.readexactly(count), stamp

        return run_coroutine(self._client, request)

    def names_in(self, folder: str) -> list[str]:
        """Those that the folder's page links to."""

        async def request() -> Any:
            async with await self._send(folder, {}) as answer:
                if answer.status != 200:
                    raise bad_status(answer.status, answer.headers)
                return await answer.text(errors="replace")

        base, parser = urls.escaped(urls.shown(folder)), _LinkParser()
        parser.feed(run_coroutine(self._client, request))
        links = {urljoin(base, link) for link in parser.links}
        names = (link.removeprefix(base) for link in links if link.startswith(base))
        return [name for name in names if re.fullmatch(r"[^/?#]+/?", name)]

    async def _send(self, url: str, headers: dict[str, str]) -> Any:
        URL, parts = importlib.import_module("yarl").URL, urlsplit(url)
        origin = str(URL(f"{parts.scheme}://{parts.netloc}")).rstrip("/")
        target = urls.escaped(parts.path + "?" * bool(parts.query) + parts.query)
        return await send_get(self._client, URL(origin + target, encoded=True), headers)


class S3(Server):
    package = "s3fs"

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        # botocore and s3fs would each multiply our tries, and not wait as the server asks.
        config = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
        super().__init__(scheme, {**options, "config_kwargs": config})
        self._client.retries = 1

    def address_of(self, url: str) -> str:
        return url

    def get(self, address: str, start: int, end: int) -> tuple[bytes, Stamp]:
        bucket, key, version = self._client.split_path(address)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"}
        if version:
            request["VersionId"] = version
        try:
            with self._telling_status():
                answer = self._client.call_s3("get_object", **request)
        except BadAnswer as error:
            if error.status != 416:
                raise
            return b"", _checked(error.status, {}, start, end)[1]

        async def read() -> tuple[bytes, Stamp]:
            with contextlib.closing(answer["Body"]) as body:
                head = answer["ResponseMetadata"]
                count, stamp = _checked(head["HTTPStatusCode"], head["HTTPHeaders"], start, end)
                if len(data := await body.read()) != count:
                    raise BadAnswer(f"{len(data):,} bytes came for {count:,}")
                return data, stamp

        return run_coroutine(self._client, read)

    @contextlib.contextmanager
    def _telling_status(self) -> Iterator[None]:
        try:
            yield
        except importlib.import_module("botocore.exceptions").NoCredentialsError:
            raise BadAnswer(
                'there are no credentials; a public bucket needs storage_options={"anon": True}',
                401,
            ) from None
        except OSError as error:  # s3fs makes one of botocore's error, which has the answer.
            if not isinstance(answer := getattr(error.__cause__, "response", None), dict):
                raise
            head, code = answer["ResponseMetadata"], answer["Error"].get("Code", "")
            code = code if code.isalpha() else ""
            raise bad_status(head["HTTPStatusCode"], head["HTTPHeaders"], code) from None


class Hub(Server):
    """The Hugging Face Hub. Its client finds the files and the token, and they are read by HTTP."""

    package = "huggingface_hub 'fsspec[http]'"

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        super().__init__(scheme, options)
        self._hub = importlib.import_module("huggingface_hub.utils")
        headers = self._hub.build_hf_headers(token=self._client.token)
        # As its client would. aiohttp's `trust_env` would also let ~/.netrc clash with the token.
        endpoint = urlsplit(self._client.endpoint)
        proxies = (
            {} if urllib.request.proxy_bypass(endpoint.netloc) else urllib.request.getproxies()
        )
        self._http = Http("https", {"headers": headers, "proxy": proxies.get(endpoint.scheme)})

    def address_of(self, url: str) -> str:
        with self._telling_status():
            return str(self._client.url(super().address_of(url)))

    def get(self, address: str, start: int, end: int) -> tuple[bytes, Stamp]:
        return self._http.get(address, start, end)

    @contextlib.contextmanager
    def _telling_status(self) -> Iterator[None]:
        try:
            yield
        except self._hub.HfHubHTTPError as error:
            raise bad_status(error.response.status_code, error.response.headers) from None


def connect(scheme: str, options: Mapping[str, Any]) -> Server:
    kind = {"http": Http, "https": Http, "s3": S3, "s3a": S3, "hf": Hub}.get(scheme, Server)
    try:
        return kind(scheme, options)
    except ImportError as error:
        cure = f": pip install {kind.package}" if kind is not Server or error.name else "."
        raise ImportError(f"Reading {scheme}:// URLs needs a package ({error}){cure}") from error


def _checked(status: int, headers: Mapping[str, str], start: int, end: int) -> tuple[int, Stamp]:
    """How many of the range's bytes an answer holds, and of which version, by its head alone."""
    modified, tag = headers.get("last-modified", ""), headers.get("etag", "")
    length = int(headers.get("content-length", -1))
    if status == 416:  # The file ends before the range begins, as an empty one does.
        return 0, Stamp(0, "", "")
    if status == 200:  # A server may send a file whole if the range covers it.
        is_file = (modified or tag) and "html" not in headers.get("content-type", "")
        if start == 0 and 0 <= length <= end and is_file:
            return length, Stamp(length, modified, tag)
    if status != 206:
        raise bad_status(status, headers)
    stated = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if stated is None:
        raise BadAnswer("the answer does not tell its range and the file's size")
    first, last, size = map(int, stated.groups())
    if not start == first <= last < end or length not in (-1, last + 1 - first):
        raise BadAnswer(f"the answer is not of bytes {start:,} to {end - 1:,}")
    return last + 1 - first, Stamp(size, modified, tag)
