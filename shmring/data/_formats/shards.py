"""What the datasets of record files share: many shards as one indexed sequence."""

import bisect
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from shmring._arguments import function, position
from shmring.data._storage import indexing
from shmring.data._storage.errors import RecordError, damaged
from shmring.data._storage.files import File, close_idle_files
from shmring.data._storage.index import Format
from shmring.data._storage.remote import read_ranges
from shmring.data._storage.sources import Source, open_files

Data = bytes | memoryview


class Shards:
    """A subclass says which files it reads, and what a sample's bytes hold."""

    _format: ClassVar[Format]
    _names_in_folder: ClassVar[re.Pattern[str]]

    def __init__(
        self,
        source: Source,
        decode: Callable[[Any], Any] | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        function("decode", decode)
        self._decode, kind = decode, f"{self._format.name} file"
        self._files = open_files(source, self._names_in_folder, kind, storage_options)
        try:
            self._entries, counts = indexing.load(self._files, self._format)
        finally:
            close_idle_files()
        weakref.finalize(self, close_idle_files)
        self._starts = [0, *itertools.accumulate(counts)]  # Each file's first sample.
        self._has_urls = any(file.is_remote for file in self._files)
        if not len(self):
            is_tar = self._format.name == "tar"
            raise RecordError(
                f"There is no sample in {self._files[0].name} or the source's other files. Check "
                "the source." + " A sample's files are named like KEY.jpg and KEY.cls." * is_tar
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        file, offset, size, check = self._locate(index)
        return self._sample(file, offset, size, check, file.read(offset, size))

    @property
    def __getitems__(self) -> Callable[[Iterable[int]], list[Any]] | None:
        """Loaders call it for a whole batch. It is only for URLs, which are slow one by one."""
        is_overridden = type(self).__getitem__ is not Shards.__getitem__
        return self._fetch_batch if self._has_urls and not is_overridden else None

    def _parse(self, file: File, offset: int, check: int, data: Data) -> Any:
        """The sample in `data`, which lies at `offset` and had `check` when it was indexed."""
        raise NotImplementedError

    def _locate(self, index: int) -> tuple[File, int, int, int]:
        index = position(index, self._starts[-1])
        offset, size, check = self._entries.values.item(index)
        return self._files[bisect.bisect(self._starts, index) - 1], offset, size, check

    def _fetch_batch(self, indices: Iterable[int]) -> list[Any]:
        places = [self._locate(index) for index in indices]
        parts = read_ranges([place[:3] for place in places])
        return [self._sample(*place, data) for place, data in zip(places, parts, strict=True)]

    def _sample(self, file: File, offset: int, size: int, check: int, data: Data) -> Any:
        if len(data) < size:
            raise damaged(file.name, offset, "the file is cut short, and ends before this sample.")
        sample = self._parse(file, offset, check, data)
        return sample if self._decode is None else self._decode(sample)
