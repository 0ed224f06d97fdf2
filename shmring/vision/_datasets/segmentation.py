"""A dataset of (image, mask) from two folders."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from numpy.typing import DTypeLike

from shmring.vision._arguments import Array, ColorLike, PathLike
from shmring.vision._datasets.base import FileDataset, subset
from shmring.vision._datasets.field_reader import FieldReader
from shmring.vision._datasets.labelled import Labelled, Labels
from shmring.vision._decode.reader import CacheLike, ReadOptions
from shmring.vision._decode.reading import MAX_PIXELS, WHITE
from shmring.vision._decode.source import Source
from shmring.vision._fields import Mask
from shmring.vision._labels.mask_files import find_pairs
from shmring.vision._labels.paths import PathTable
from shmring.vision._steps.chain import ComposeWithTargets


class SegmentationFolder(Labelled, FileDataset):
    """The images under `images`, each with the mask of the same name under `masks`.

    `fill` and `dtype` are `Mask`'s. `names` is a list of the images to take, or a file of them.
    `suffix` is what follows an image's name in its mask's, as in "_mask". `orientation` says
    whether masks were drawn on the "upright" image or on its pixels as "stored".
    """

    def __init__(
        self,
        images: PathLike,
        masks: PathLike,
        transforms: Iterable[Any] = (),
        fill: int = 255,
        *,
        dtype: DTypeLike | None = None,
        names: Iterable[str] | PathLike | None = None,
        suffix: str | None = None,
        orientation: Literal["upright", "stored"] | None = None,
        fraction: float = 1.0,
        seed: int = 0,
        cache: CacheLike = False,
        cache_bytes: int | None = None,
        max_side: int | None = None,
        reduce: bool = False,
        background: ColorLike = WHITE,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self._field_reader = FieldReader({1: Mask(fill, dtype)}, orientation, max_pixels)
        self._steps = ComposeWithTargets(transforms, self._field_reader.kinds, takes_mosaics=True)
        image_folder, mask_folder = (
            os.path.abspath(os.path.expanduser(f)) for f in (images, masks)
        )
        pairs = find_pairs(image_folder, mask_folder, names, suffix)
        pairs = [pairs[index] for index in subset(len(pairs), fraction, seed)]
        self._mask_paths = PathTable(mask_folder, (mask for _, mask in pairs))
        options = ReadOptions(cache, cache_bytes, max_side, reduce, background, max_pixels)
        self._set_files(PathTable(image_folder, (image for image, _ in pairs)), options)
        self._set_spec(self._from_first(self._load)[1])

    def _load(self, index: int) -> tuple[Array | Source, Labels]:
        index = self._checked(index)
        source, path = self._source(index), self._mask_paths[index]
        image = self._reader.full_size(self.path(index), opened=source)
        return source, {1: self._field_reader.read(1, path, path, image, source.shape[:2])}

    def _name(self, index: int) -> str:
        return f"{self.path(index)} (sample {self._checked(index)})"
