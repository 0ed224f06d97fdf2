"""How a dataset gets a sample's pixels: from the cache, or from the file, smaller if it may.

A sample's result never depends on whether its image was in the cache.
"""

import errno
import hashlib
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from shmring._arguments import integer
from shmring._os.limits import available_bytes, memory_limit
from shmring._warnings import warn_caller
from shmring.vision._arguments import (
    Array,
    ColorLike,
    PathLike,
    Rectangle,
    as_color,
    as_flag,
    as_number,
    is_integer,
)
from shmring.vision._decode.cache import VERSION, Cache, Label
from shmring.vision._decode.checkpoints import CheckpointStore, shared_store
from shmring.vision._decode.headers import read_header
from shmring.vision._decode.reading import ImageFile, peek_header
from shmring.vision._decode.source import SHRINKS, FullSize, Source
from shmring.vision._errors import ImageError

CacheLike = bool | int | PathLike
Encoded = str | bytes  # A path, or a file's content.


@dataclass(frozen=True)
class ReadOptions:
    """The keywords that all datasets share, as the user gave them."""

    cache: CacheLike
    cache_bytes: int | None
    max_side: int | None
    reduce: bool
    background: ColorLike
    max_pixels: int


class Reader:
    """`identify` gives bytes that tell this dataset from others in a cache folder.

    With `fixed_files`, an index always means the same file, which a cache in memory trusts.
    Otherwise it may mean another in each epoch, so the cache knows images by their content.
    """

    _checkpoints: CheckpointStore | None = None  # An earlier release's pickle has none.

    def __init__(
        self, options: ReadOptions, count: int, identify: Callable[[], bytes], fixed_files: bool
    ) -> None:
        self.background = as_color("background", options.background)
        self._max_pixels = int(as_number("max_pixels", options.max_pixels, 1))
        self._reduce = as_flag("reduce", options.reduce)
        side = options.max_side
        self._max_side = None if side is None else integer("max_side", side, 1)
        # With `reduce`, the crop decides how far an image is shrunk, so each size has an entry.
        self._sizes = len(SHRINKS) if self._reduce and side is None else 1
        in_folder = isinstance(options.cache, str | os.PathLike)
        self._checks_files = in_folder or not fixed_files
        self._checkpoints = shared_store()
        self.cache: Cache | None = None
        if budget := _budget(options):
            path = self._cache_path(options.cache, count, identify()) if in_folder else None
            self.cache = _open_cache(count * self._sizes, budget, path, chained=not fixed_files)

    def count_cached(self) -> int:
        if self.cache is None:
            return 0
        if self.cache.chained:
            return self.cache.count_stamps()
        return int(np.count_nonzero(self.cache.offsets.reshape(-1, self._sizes).any(axis=1)))

    def read(self, index: int, encoded: Encoded, name: str | None = None) -> Array | Source:
        """`name` is for messages about a file's content."""
        cache = self.cache
        stamp = _stamp(encoded) if cache is not None and self._checks_files else 0
        if cache is not None and cache.chained and not self._holds(cache, index, stamp):
            stamp = _fingerprint(encoded, stamp)
            index = stamp % (len(cache.offsets) // self._sizes)
        if cache is not None and self._sizes > 1:
            return _CachedSizes(cache, index, stamp, lambda: self.open(encoded, name))
        if cache is not None and (entry := cache.get(index, stamp)):
            return entry[0]
        file = self.open(encoded, name)
        if self._max_side and max(file.shape[:2]) > self._max_side:
            image = self._smaller(file, self._max_side)
        elif cache is None or (decoded := _decode_for(cache, file, 1)) is None:
            file.can_shrink &= self._max_side is None
            return file
        else:
            image = decoded
        if cache is not None:
            cache.put(index, image, Label(stamp))
        return image

    def fit(self, image: Array) -> Array:
        """An image that came decoded, within `max_side`."""
        if self._max_side and max(image.shape[:2]) > self._max_side:
            return _resized(image, image.shape, self._max_side)
        return image

    def full_size(
        self, encoded: Encoded, name: str | None = None, opened: object = None
    ) -> FullSize:
        """It needs only the header, and not that if `read` has `opened` the file."""
        if not isinstance(opened, ImageFile):
            header = peek_header(encoded) if isinstance(encoded, str) else read_header(encoded)
            if header and header.width and header.height:
                return FullSize(header.upright_size, header.orientation)
            opened = self.open(encoded, name)  # To raise the error that names the cause.
        return FullSize(opened.shape[:2], opened.orientation)

    def _holds(self, cache: Cache, index: int, stamp: int) -> bool:
        """Whether the image lies under its index, as in a file that an older release filled."""
        keys = range(index * self._sizes, (index + 1) * self._sizes)
        return cache.in_folder and any(cache.get(key, stamp) for key in keys)

    def open(self, encoded: Encoded, name: str | None) -> ImageFile:
        return ImageFile(
            encoded, self.background, self._max_pixels, self._reduce, name, self._checkpoints
        )

    def _smaller(self, file: ImageFile, side: int) -> Array:
        shrink = file.shrink_for(max(file.shape[:2]) / side)
        return _resized(file.window(file.whole(shrink), shrink), file.shape, side)

    def _cache_path(self, folder: CacheLike, count: int, identity: bytes) -> str:
        assert not isinstance(folder, int)
        folder = os.path.abspath(os.path.expanduser(folder))
        settings = (count, self.background, self._max_pixels, self._max_side, self._reduce)
        digest = hashlib.sha256(repr(settings).encode() + identity).hexdigest()[:32]
        return os.path.join(folder, f"images-{VERSION}-{digest}.cache")


class _CachedSizes(Source):
    """An image that may be in the cache at any of libjpeg's scales. Its file opens if needed."""

    def __init__(
        self, cache: Cache, index: int, stamp: int, open_file: Callable[[], ImageFile]
    ) -> None:
        self._cache, self._first_key, self._open_file = cache, index * len(SHRINKS), open_file
        self._file: ImageFile | None = None
        for key in range(self._first_key, self._first_key + len(SHRINKS)):
            if entry := cache.get(key, stamp):
                self._label = entry[1]
                break
        else:
            self._file = file = open_file()
            self._label = Label(stamp, *file.shape[:2], file.orientation if file.can_shrink else 0)
        _, height, width, orientation = self._label
        self.shape, self.can_shrink = (height, width, 3), orientation > 0
        self.orientation = orientation or 1

    def window(self, rectangle: Rectangle, shrink: int = 1) -> Array:
        key = self._first_key + SHRINKS.index(shrink)
        if entry := self._cache.get(key, self._label.stamp):
            image = entry[0]
        else:
            file = self._file or self._open_file()
            if (decoded := _decode_for(self._cache, file, shrink)) is None:
                return file.window(rectangle, shrink)
            self._cache.put(key, image := decoded, self._label)
        left, top, right, bottom = rectangle
        return image[top:bottom, left:right]


def _decode_for(cache: Cache, file: ImageFile, shrink: int) -> Array | None:
    """The whole image, if the cache could keep it."""
    _, _, width, height = whole = file.whole(shrink)
    try:
        return file.window(whole, shrink) if cache.has_room(height, width) else None
    except ImageError:
        return None  # A crop may need only the part before the damage, as without the cache.


def _resized(image: Array, full_shape: tuple[int, ...], side: int) -> Array:
    height, width = (max(1, round(n * side / max(full_shape[:2]))) for n in full_shape[:2])
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def _stamp(encoded: Encoded) -> int:
    if isinstance(encoded, bytes):
        return zlib.crc32(encoded) << 32 | len(encoded) & 0xFFFFFFFF
    status = os.stat(encoded)
    version = b"%d %d %d " % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return zlib.crc32(version + os.fsencode(encoded)) << 32 | status.st_size & 0xFFFFFFFF


def _fingerprint(encoded: Encoded, stamp: int) -> int:
    """64 bits that tell a file from all others, as the stamp's CRC alone does not among millions.

    The content's sum as 64-bit words adds to that CRC. A hash of all of it would slow each sample.
    """
    if isinstance(encoded, bytes):
        more = np.frombuffer(encoded, "<u8", len(encoded) // 8).sum().tobytes()
    else:
        more = os.fsencode(encoded)
    digest = hashlib.blake2b(stamp.to_bytes(8, "little") + more, digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _budget(options: ReadOptions) -> int:
    cache = options.cache
    # Other libraries use these two words for kinds of cache. Here they would name a folder.
    in_folder = isinstance(cache, str | os.PathLike) and cache not in ("", "ram", "disk")
    is_count = isinstance(cache, bool) or (is_integer(cache) and cache != 1)
    if not in_folder and not (is_count and int(cache) >= 0):  # type: ignore[arg-type]
        raise ValueError(
            "cache must be True, False, a whole number of bytes, as in 8 * 2**30, or the path of "
            f'a folder, as in "./cache", not {cache!r}.'
        )
    if options.cache_bytes is not None:
        if not in_folder and cache is not True:
            raise ValueError("cache_bytes is the budget of cache=True or of a folder. Pass one.")
        return integer("cache_bytes", options.cache_bytes, 0)
    if isinstance(cache, str | os.PathLike):
        return memory_limit()[0] // 2  # The same for every rank and run.
    return available_bytes() // 2 if cache is True else int(cache)


def _open_cache(count: int, budget: int, path: str | None, chained: bool) -> Cache | None:
    try:
        if path is not None:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return Cache(count, budget, path, chained=chained)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(
                error.errno,
                f"{error.strerror}. cache= must be a folder that you can write to",
                path,
            ) from error
        warn_caller(f"There is no room for a cache ({error}), so none is used.")
        return None
