"""Batches of images that have nearly the same shape, and are all brought to one.

The sampler leaves its dataset as it is. Each index that it gives out carries the batch's size.
Saved states point into its plans, so their arithmetic must never change.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmring._arguments import integer
from shmring._loader.block_shuffle import BlockShuffle
from shmring._loader.planner import Plan
from shmring._progress import Progress
from shmring.data._bucket_planner import Bucket, BucketPlanner
from shmring.vision._arguments import Array, Size
from shmring.vision._datasets.base import ImageDataset, SizedIndex


class AspectBuckets(BucketPlanner):
    """A `batch_sampler` whose batches hold up to `batch_size` images, all of one size.

    That size has sides that `multiple` divides, and as many pixels as `area` allows. Each image
    gets the one nearest to its own shape, and is resized and cropped to it after the dataset's
    steps. The keywords are those of `shmring.data.Buckets`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        area: int = 512 * 512,
        multiple: int = 64,
        *,
        shuffle: bool | BlockShuffle = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._check_dataset(dataset)
        self._batch_size, multiple = (
            integer("batch_size", batch_size, 1),
            integer("multiple", multiple, 1),
        )
        if integer("area", area, 1) < multiple**2:
            raise ValueError(
                f"area={area} is less than {multiple} x {multiple}. It counts pixels, as in "
                "512 * 512."
            )
        self._sizes = _sizes_within(area, multiple)
        self._size_numbers = _nearest(self._sizes, _aspect_ratios(dataset))
        settings = {
            "shapes": f"checksum {zlib.crc32(self._size_numbers.data):08x}",
            "images": self._batch_size,
            "area": int(area),
            "multiple": multiple,
        }
        super().__init__(len(dataset), settings, shuffle, seed, rank, world_size)

    def _check_dataset(self, dataset: Any) -> None:
        if not isinstance(dataset, ImageDataset):
            raise TypeError(
                f"AspectBuckets sizes the images of shmring.vision's datasets, and a "
                f"{type(dataset).__name__} is none. Give it and the loader the same one. For a "
                "part of a dataset, use fraction=, or wrap that part of the source in Images."
            )

    def _buckets_of(self, samples: Array) -> Iterator[Bucket]:
        samples = samples[self._size_numbers[samples].argsort(kind="stable")]
        for part in np.split(samples, np.flatnonzero(np.diff(self._size_numbers[samples])) + 1):
            yield Bucket(part, self._batch_size)

    def _shuffled(self, bucket: Bucket, rng: np.random.RandomState) -> Array:
        return rng.permutation(bucket.samples)

    def _keys(self, plan: Plan, number: int) -> list[int]:
        indices = plan.keys(number)
        size = self._sizes[self._size_numbers[indices[0]]]
        return [SizedIndex(index, size) for index in indices]


def _sizes_within(area: int, multiple: int) -> list[Size]:
    """Those of which neither side could grow, and the largest square, from tall to wide."""
    cells = area // multiple**2
    side = math.isqrt(cells)
    wide = [(rows, cells // rows) for rows in range(1, side + 1)]
    grids = {(side, side), *wide, *(grid[::-1] for grid in wide)}
    ordered = sorted(grids, key=lambda grid: grid[1] / grid[0])
    return [(rows * multiple, columns * multiple) for rows, columns in ordered]


def _nearest(sizes: list[Size], ratios: Array) -> Array:
    """For each ratio of width to height, the number of the size that crops least of it away."""
    offered = np.array([width / height for height, width in sizes])
    boundaries: Array = np.sqrt(offered[:-1] * offered[1:])
    return boundaries.searchsorted(ratios).astype("<i4")


def _aspect_ratios(dataset: ImageDataset) -> Array:
    """An image that cannot be read counts as square. The loader reports it, or skips it."""
    ratios = np.ones(len(dataset))
    for index in Progress(range(len(dataset)), "Reading sizes", unit="image", disable=None):
        try:
            height, width = dataset._full_size(index).size
        except Exception as error:
            # A fault of the disk or the network may pass, and so give each rank another plan.
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise
        else:
            ratios[index] = width / height
    return ratios
