"""From what the user names (a path, a glob, braces, a folder, a URL, or a list) to files."""

import glob
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from shmring._os.files import with_slashes
from shmring._warnings import warn_caller
from shmring.data._storage import urls
from shmring.data._storage.errors import RecordError
from shmring.data._storage.files import File, LocalFile
from shmring.data._storage.remote import RemoteFile, Storage
from shmring.data._storage.retrying import thread_pool

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_THREADS = 16  # Reading headers mostly waits, for a disk or a server.
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
# What other tools keep beside their data, which a glob or a folder would take in.
_COMPANION = re.compile(
    r"^\.|\.(?:idx|index|tfindex|json|md5|sha256|crc|lock|tmp)$"
    r"|\.ds\.(?:loss|metadata)$"  # datatrove's
    r"|\.csv\.gz$|^labels?_mask.*\.npy$"  # Dolma's and OLMo's
    r"|^meta\.pkl$"  # nanoGPT's
    r"|^_(?:SUCCESS$|started_|committed_)"  # Spark's
)
_TABLE_LOGS = ("_delta_log", ".hoodie")  # Delta Lake's and Hudi's.
_SPLIT = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|val(?:id|idation)?|test(?:ing)?|dev|eval)(?![a-z])"
)


def in_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """The results in order. Only a few are made ahead, so an error or Ctrl-C ends it soon."""
    with thread_pool(_THREADS) as threads:
        submitted = (threads.submit(function, item) for item in items)
        ahead = deque(itertools.islice(submitted, _THREADS))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(submitted, 1))


def open_files(
    source: Source,
    wanted: re.Pattern[str],
    kind: str,
    storage_options: Mapping[str, Any] | None,
    partitions: bool = False,
) -> list[File]:
    storage = Storage(storage_options)

    def open_file(name: str) -> File:
        return RemoteFile(name, storage) if urls.is_url(name) else LocalFile(name)

    groups = names_in(source, wanted, kind, storage, partitions)
    if splits := next(filter(None, map(_one_file_of_each_split, groups)), None):
        warn_caller(
            f"The source holds several splits, which are read as one: {', '.join(splits)}. Name "
            "one split with a glob. If you mean them all, pass a list with an entry for each."
        )
    files = list(in_parallel(open_file, [name for group in groups for name in group]))
    for file in files:
        if file.stamp.size and not file.stamp.modified and not file.stamp.changed:
            warn_caller(
                f"The server of {file.name} tells neither its ETag nor its time. If it is replaced "
                "by a file of the same size, that cannot be noticed."
            )
            break
    return files


def entries_of(source: Source) -> list[str]:
    entries = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(entries, bytes | set | frozenset) or not isinstance(entries, Iterable):
        raise TypeError(
            f"source must be a path, a pattern or a list of them, not {type(source).__name__}."
        )
    return [os.fspath(entry) for entry in entries]


def names_in(
    source: Source, wanted: re.Pattern[str], kind: str, storage: Storage, partitions: bool = False
) -> list[list[str]]:
    """Absolute paths and URLs, in a list for each path, glob or folder of the source.

    A folder gives its files whose names hold `wanted`, sorted. With `partitions`, so do the
    folders within it that are named like `year=2024`.
    """
    groups = []
    for entry in entries_of(source):
        literal = os.path.exists(entry)  # A real name may hold braces or stars.
        for name in [entry] if literal else _without_braces(entry):
            if urls.is_url(name):
                found = _remote(name, wanted, storage, partitions)
            else:
                found = _local(name, wanted, partitions)
            if not found:
                raise FileNotFoundError(
                    f"There is no {kind} at {urls.shown(name)}. Check the path, or name the files "
                    "with a glob."
                )
            groups.append(found)
    if not groups:
        raise ValueError(f"source is empty. Name at least one {kind}.")
    return groups


def _one_file_of_each_split(names: list[str]) -> list[str]:
    """Empty unless there are several. Only what follows the files' common folder counts."""
    names = [urls.shown(name) for name in names]
    common = os.path.commonpath(names)
    splits = {
        tuple(_SPLIT.findall(os.path.relpath(name, common).lower())): name
        for name in reversed(names)
    }
    splits.pop((), None)
    return sorted(splits.values()) if len(splits) > 1 else []


def _without_braces(pattern: str) -> Iterator[str]:
    """As a shell would expand {000..127} and {a,b}."""
    found = _BRACES.search(pattern)
    if found is None:
        yield pattern
        return
    first, last, listed = found.groups()
    words: Iterable[str]
    if listed is not None:
        words = listed.split(",")
    else:
        padded = any(len(end) > 1 and end[0] == "0" for end in (first, last))
        width = max(len(first), len(last)) if padded else 0
        step = 1 if int(first) <= int(last) else -1
        words = (str(n).zfill(width) for n in range(int(first), int(last) + step, step))
    for word in words:
        yield from _without_braces(pattern[: found.start()] + word + pattern[found.end() :])


def _local(name: str, wanted: re.Pattern[str], partitions: bool) -> list[str]:
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _in_folder(os.path.join(path, ""), _local_listing, wanted, partitions)
    found = map(os.path.abspath, glob.glob(os.path.expanduser(name), recursive=True))
    return _data_among([path for path in found if not os.path.isdir(path)], wanted)


def _local_listing(folder: str) -> list[str]:
    paths = (folder + name for name in os.listdir(folder))
    return [os.path.join(path, "") if os.path.isdir(path) else path for path in paths]


def _remote(url: str, wanted: re.Pattern[str], storage: Storage, partitions: bool) -> list[str]:
    path = urls.shown(url)
    if path.endswith("/"):
        return _in_folder(url, storage.listing, wanted, partitions)
    return _data_among(storage.glob(url), wanted) if "*" in path else [url]


def _in_folder(
    folder: str, listing: Callable[[str], list[str]], wanted: re.Pattern[str], partitions: bool
) -> list[str]:
    """`listing` gives the path of all that a folder holds. A folder's ends in a separator."""
    found, folders = [], [folder]
    while folders:
        for path in listing(folders.pop()):
            if name := _base(path):
                found += [path] if wanted.search(name) else []
            elif partitions:
                name = unquote(os.path.basename(os.path.dirname(urls.shown(path))))
                if name in _TABLE_LOGS:
                    raise RecordError(
                        f"{urls.shown(folder)} has a {name}, so it holds files that the table may "
                        "have dropped. Pass the list of files that the table's own library gives."
                    )
                folders += [path] if "=" in name else []
    return _data_among(found, wanted)


def _data_among(names: list[str], wanted: re.Pattern[str]) -> list[str]:
    """A `.json` file is data only where the dataset reads such files, and there is no other."""
    data = [name for name in names if not _COMPANION.search(_base(name))]
    if not data and wanted.search(".json"):
        data = [name for name in names if re.fullmatch(r"[^.].*\.json", _base(name), re.DOTALL)]
    return sorted(data, key=with_slashes)


def _base(name: str) -> str:
    return os.path.basename(urls.shown(name))
