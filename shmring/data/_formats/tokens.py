"""Fixed windows of token files."""

import bisect
import itertools
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from shmring._arguments import integer, position
from shmring._batch.header import Array
from shmring._batch.layout import RowFormat
from shmring._loader.producers import WritesRows
from shmring._os.files import read_at
from shmring._warnings import warn_caller
from shmring.data._formats.token_files import Opener, TokenFile
from shmring.data._storage.errors import RecordError
from shmring.data._storage.files import LocalFile, close_idle_files
from shmring.data._storage.sources import Source, in_parallel, open_files

_NAMES_IN_FOLDER = re.compile(r"\.(?:bin|npy|ds)(?:\.(?:gz|zst|xz|bz2|lz4))?$")
_TokenFile = TokenFile  # Its name in the pickles of earlier releases.


class Tokens(WritesRows):
    """A sample is `length` consecutive tokens of one file, as int64.

    `dtype` is needed where no header or companion file states it. A window starts every `stride`
    tokens, by default `length`. `source` and `storage_options` are as for `TarShards`.
    """

    def __init__(
        self,
        source: Source,
        length: int,
        dtype: npt.DTypeLike | None = None,
        *,
        stride: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._length = length = integer("length", length, 1)
        self._stride = stride = length if stride is None else integer("stride", stride, 1)
        given = None if dtype is None else np.dtype(dtype)
        if given is not None and given.kind not in "iu":
            raise ValueError(f'dtype must be a type of integer, such as "uint16", not {dtype!r}.')
        files = open_files(source, _NAMES_IN_FOLDER, "token file", storage_options)
        opener = Opener(given)
        try:
            self._files = list(in_parallel(opener.open, files))
        finally:
            close_idle_files()
        weakref.finalize(self, close_idle_files)
        if opener.doubts:
            warn_caller(min(opener.doubts))
        counts = (max(0, (file.tokens - length) // stride + 1) for file in self._files)
        self._starts = [0, *itertools.accumulate(counts)]  # Each file's first window.
        if not len(self):
            longest = max(self._files, key=lambda file: file.tokens)
            raise RecordError(
                f"No file has a window of {length:,} tokens: the longest, {longest.file.name}, "
                f"has {longest.tokens:,}. Lower length, or join the files."
            )
        dtypes = {file.dtype for file in self._files}
        is_local = not any(file.file.is_remote for file in self._files)
        self._reads_batches = is_local and len(dtypes) == 1 and np.can_cast(dtypes.pop(), np.int64)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Array:
        index = position(index, self._starts[-1])
        number = bisect.bisect(self._starts, index) - 1
        file, start, _, dtype = token_file = self._files[number]
        offset = start + (index - self._starts[number]) * self._stride * dtype.itemsize
        size = self._length * dtype.itemsize
        tokens = token_file.decode(offset, size, file.read(offset, size))
        if dtype.kind == "u" and dtype.itemsize == 8 and tokens.min() < 0:
            raise RecordError(f"{file.name}, offset {offset}: a token is past int64. Check dtype.")
        return tokens

    def _row_format(self) -> RowFormat | None:
        if self._reads_batches and type(self).__getitem__ is Tokens.__getitem__:
            return RowFormat((self._length,), np.dtype(np.int64))
        return None

    def _write_rows(self, keys: Sequence[Any], rows: Array) -> bool:
        starts, dtype = self._starts, self._files[0].dtype
        size, step = self._length * dtype.itemsize, self._stride * dtype.itemsize
        windows, used, first, end = [], set(), 0, 0
        for key in keys:
            if not first <= key < end:  # It is in another file than the last.
                if not 0 <= key < starts[-1]:
                    return False
                number = bisect.bisect(starts, key) - 1
                first, end = starts[number : number + 2]
                file, start, _, _ = self._files[number]
                assert isinstance(file, LocalFile)
                descriptor = file.descriptor()
                used.add(file)
            windows.append(read_at(descriptor.fd, size, start + (int(key) - first) * step))
        data = b"".join(windows)
        if len(data) < size * len(keys) or any(map(LocalFile.has_changed, used)):
            return False
        rows[...] = np.ndarray(rows.shape, dtype, data)
        return True
