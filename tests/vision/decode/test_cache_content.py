"""The cache of `Images`, where an index may mean another image in each epoch."""

import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

from shmring import data, vision
from shmring.vision._decode.cache import _LINK, Cache, Label
from tests.data.writers import flip_byte
from tests.vision.decode.test_cache import CROP, FORK, epoch
from tests.vision.pictures import encode, photograph

pytestmark = pytest.mark.rest

SAMPLES = [(encode(photograph(40, 40, seed=n), "JPEG"), n) for n in range(12)]


def entries(folder):
    """How many the file has room for, after its table of one page."""
    (file,) = folder.glob("*.cache")
    return (file.stat().st_size - 4096) // (64 + 40 * 40 * 3)


@pytest.mark.parametrize("reduce", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda mix: mix, lambda mix: Subset(mix, range(8)), lambda mix: ConcatDataset([mix])]
)
def test_each_image_is_stored_once_whatever_its_index(tmp_path, wrap, reduce, decodes):
    mix = data.Mix([SAMPLES[:7], SAMPLES[7:]], [1, 1], length=8)
    plain = vision.Images(wrap(mix), CROP, reduce=reduce)
    cached = vision.Images(wrap(mix), CROP, reduce=reduce, cache=tmp_path)
    for number in range(6):
        mix.set_epoch(number)
        wanted = epoch(plain)
        decodes.clear()
        assert epoch(cached) == wanted
    assert cached.cached == entries(tmp_path) == 12 and not decodes


def test_shuffled_paths_are_stored_once(folder):
    paths = sorted(folder.rglob("*.jpg"))
    plain, cached = (vision.Images(paths, CROP, None, None, cache=cache) for cache in (False, True))
    sizes = set()
    for seed in range(3):
        np.random.default_rng(seed).shuffle(paths)
        assert epoch(cached) == epoch(plain)
        sizes.add(os.fstat(cached._reader.cache._fd).st_size)
    assert cached.cached == 12 and len(sizes) == 1


def test_files_of_one_length_and_crc_are_told_apart():
    def with_own_crc(content):
        return content + struct.pack("<I", zlib.crc32(content))

    files = [with_own_crc(b"P5 9 1 255 " + bytes([level] * 9)) for level in (1, 2)]
    assert zlib.crc32(files[0]) == zlib.crc32(files[1])
    dataset = vision.Images(files, image=None, label=None, cache=True)
    assert [dataset[index][0].max() for index in (0, 1, 0, 1)] == [1, 2, 1, 2]


def test_a_file_that_was_filled_by_index_is_still_used(tmp_path, decodes):
    older = vision.Images(SAMPLES, CROP, cache=tmp_path)
    older._reader.cache.chained = False
    wanted = epoch(older)
    decodes.clear()
    dataset = vision.Images(SAMPLES, CROP, cache=tmp_path)
    assert epoch(dataset) == wanted and not decodes and dataset.cached == entries(tmp_path) == 12


@pytest.mark.parametrize("damage", ["pixel", "link outside", "link in a circle"])
def test_a_damaged_earlier_entry_is_never_served(tmp_path, damage):
    path, images = str(tmp_path / "a.cache"), [photograph(8, 8, seed) for seed in range(3)]
    cache = Cache(1, 1 << 20, path, chained=True)
    for stamp, image in enumerate(images):
        cache.put(0, image, Label(stamp))
    if damage == "pixel":
        flip_byte(tmp_path / "a.cache", 4096 + 100)
    else:
        link = 1 << 19 if damage == "link outside" else cache.offsets[0]
        os.pwrite(cache._fd, struct.pack("<q", link), 4096 + _LINK)
    later = Cache(1, 1 << 20, path, chained=True)
    assert later.get(0, 0) is None and later.count_stamps() == 3
    later.put(0, images[0], Label(0))
    assert np.array_equal(later.get(0, 0)[0], images[0])


def test_racing_writers_of_one_key_lose_no_entry(monkeypatch):
    monkeypatch.setattr("shmring.vision._decode.cache._PATIENCE", 60)
    cache = Cache(1, 1 << 24, chained=True)

    def put(stamp):
        cache.put(0, np.full((2, 2, 3), stamp, np.uint8), Label(stamp))

    def put_third(first):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(put, range(first, 240, 3)))

    children = [FORK.Process(target=put_third, args=[first]) for first in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [cache.get(0, stamp)[0].max() for stamp in range(240)] == list(range(240))
