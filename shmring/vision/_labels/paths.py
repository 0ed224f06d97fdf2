"""Many paths in two flat buffers.

A list of strings would take three times the memory, and be copied into every forked worker, page
by page, as their reference counts are touched.
"""

import hashlib
import os
from array import array
from collections.abc import Iterable

import numpy as np

from shmring.vision._arguments import Array


class PathTable:
    """Paths that start from `folder`, which is stored once. A zero byte ends each."""

    def __init__(self, folder: str, paths: Iterable[str] = ()) -> None:
        self._folder = os.path.join(folder, "")
        self._text = bytearray()
        self._starts = array("q")
        self.extend(paths)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> str:
        start = self._starts[index]
        name = bytes(self._text[start : self._text.index(0, start)])
        return os.path.join(self._folder, os.fsdecode(name))

    def extend(self, paths: Iterable[str]) -> None:
        """Add paths that are absolute, or relative to the folder."""
        names = list(paths)
        if not names:
            return
        joined, folder = "\0" + "\0".join(names), self._folder
        if f"\0{folder}/" not in joined:  # That would leave a path that looks absolute.
            joined = joined.replace(f"\0{folder}", "\0")
        text = os.fsencode(joined[1:] + "\0")
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == 0)
        if len(ends) != len(names):
            wrong = next(name for name in names if "\0" in name)
            raise ValueError(f"{wrong!r} is not a path: it holds a zero byte.")
        starts = np.concatenate([[0], ends[:-1] + 1]) + len(self._text)
        self._starts.frombytes(starts.astype(np.int64).tobytes())
        self._text += text

    def digest(self) -> bytes:
        """It is equal for equal tables."""
        digest = hashlib.sha256(os.fsencode(self._folder))
        digest.update(self._text)
        digest.update(self._starts)
        return digest.digest()

    def keep(self, indices: Array) -> None:
        """Drop all other paths."""
        if len(indices) < len(self):
            self._starts = array("q", np.frombuffer(self._starts, np.int64)[indices].tobytes())
