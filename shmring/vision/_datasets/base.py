"""What the datasets share: their reader, and for most of them a table of files."""

import itertools
import os
from typing import Any

import numpy as np

from shmring._arguments import position
from shmring.vision._arguments import Array, Size, as_number
from shmring.vision._decode.reader import Reader, ReadOptions
from shmring.vision._decode.source import FullSize, Source
from shmring.vision._labels.paths import PathTable


class SizedIndex(int):
    """The index of a sample that is to be resized and cropped to `size` after the steps."""

    size: Size

    def __new__(cls, index: int, size: Size) -> SizedIndex:
        self = super().__new__(cls, index)
        self.size = size
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return SizedIndex, (int(self), self.size)

    def _spec_in(self, dataset: Any) -> Any:
        """A loader asks a batch's first key for this."""
        return dataset._spec_at(self.size)


class ImageDataset:
    """Any dataset of this package."""

    _reader: Reader

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def cached(self) -> int:
        """How many images the cache holds, whichever process put them there."""
        return self._reader.count_cached()

    def _full_size(self, index: int) -> FullSize:
        """That of the sample's image, from its header."""
        raise NotImplementedError

    def _spec_at(self, size: Size) -> Any:
        """The `spec` of a batch whose images have this size."""
        raise NotImplementedError

    def _overrides_getitem(self, base: type) -> bool:
        """Whether a subclass of `base` has a `__getitem__` of its own."""
        return getattr(type(self), "__getitem__", None) is not vars(base)["__getitem__"]


class FileDataset(ImageDataset):
    """A dataset with one image file for each sample."""

    def __len__(self) -> int:
        return len(self._paths)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_paths" not in state and "_ends" in state:
            self._convert_first_release()

    def _convert_first_release(self) -> None:
        """Its pickles hold the paths as two arrays, and the reader's settings as attributes."""
        old = vars(self)
        text, ends = old.pop("_text").tobytes(), old.pop("_ends").tolist()
        paths = (os.fsdecode(text[start:end]) for start, end in itertools.pairwise(ends))
        options = ReadOptions(
            False, None, None, False, old.pop("_background"), old.pop("_max_pixels")
        )
        self._set_files(PathTable("/", paths), options)
        self._reader.cache = old.pop("_cache")

    def path(self, index: int) -> str:
        """The file of sample `index`."""
        return self._paths[self._checked(index)]

    def _set_files(self, paths: PathTable, options: ReadOptions) -> None:
        self._paths = paths
        self._reader = Reader(options, len(paths), paths.digest, fixed_files=True)

    def _checked(self, index: int) -> int:
        return position(index, len(self._paths), "images")

    def _full_size(self, index: int) -> FullSize:
        return self._reader.full_size(self.path(index))

    def _source(self, index: int) -> Array | Source:
        return self._reader.read(index, self.path(index))


def subset(count: int, fraction: float, seed: int) -> Array:
    """A random `fraction` of `count` indices, sorted.

    With one seed, a smaller fraction is part of a larger one.
    """
    if not as_number("fraction", fraction, 0, 1):
        raise ValueError("fraction must be above 0, and at most 1.")
    if fraction == 1:
        return np.arange(count)
    chosen = np.random.default_rng(seed).permutation(count)[: max(1, round(count * fraction))]
    return np.sort(chosen)
