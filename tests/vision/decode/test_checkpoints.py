"""Checkpoints are shared by workers, stay within their limits, and never change a pixel."""

import gc
import os
import pickle
import struct

import numpy as np
import pytest

from shmring import RingLoader, vision
from shmring.vision._decode import checkpoints, extension
from shmring.vision._decode.reading import ImageFile
from tests.vision.pictures import encode

pytestmark = [
    pytest.mark.rest,
    pytest.mark.skipif(not extension.in_use, reason=extension.describe()),
]
STEPS = [vision.RandomResizedCrop(32, scale=(0.05, 0.5))]
START_BYTES = 32  # `Store` in c/native.h.


def noise(seed, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (160, 200, 3), np.uint8)
    return encode(pixels, "JPEG", quality=90, **options)


def used(store):
    return struct.unpack_from("I", store.memory, 24)[0]


def epochs(dataset, **options):
    with RingLoader(dataset, 2, shuffle=True, seed=0, **options) as loader:
        return np.array([[images.copy() for images, _ in loader] for _ in range(3)])


@pytest.fixture(autouse=True)
def without_other_tests_stores(monkeypatch):
    monkeypatch.setattr(checkpoints, "_in_use", type(checkpoints._in_use)())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "class").mkdir()
    for seed in range(8):
        (tmp_path / f"class/{seed}.jpg").write_bytes(
            noise(seed, restart_marker_blocks=seed % 2 * 5)
        )
    return tmp_path


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_fill_one_store_within_a_hundredth_of_the_files(folder, start_method, monkeypatch):
    dataset = vision.ImageFolder(folder, STEPS)
    got = epochs(dataset, num_workers=2, start_method=start_method)
    size = sum(path.stat().st_size for path in folder.glob("*/*"))
    assert size / 110 < used(checkpoints.shared_store()) <= size / 100
    monkeypatch.setattr(extension, "in_use", False)
    assert np.array_equal(got, epochs(dataset, num_workers=0))


def test_a_later_crop_starts_from_a_checkpoint():
    store, data, window = checkpoints.new_store(), noise(0), (100, 120, 180, 150)
    file = ImageFile(data, checkpoints=store)
    first = file.window(window)
    assert np.array_equal(file.window(window), first)
    # The file's checkpoints follow its own 32 bytes. Give each another brightness.
    saved = np.frombuffer(store.memory[START_BYTES + 32 : START_BYTES + used(store)], np.uint64)
    saved ^= np.uint64(8 << 28)
    assert not np.array_equal(file.window(window), first)


def outcome(data, store):
    try:
        return ImageFile(data, checkpoints=store).window((100, 120, 180, 150)).tobytes()
    except vision.ImageError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore:.*libjpeg warns")
def test_a_file_that_differs_in_one_bit_never_gets_the_others_checkpoints():
    store, data = checkpoints.new_store(), noise(0)
    outcomes = {outcome(data, store)}
    for at in range(700, len(data) - 2, 97):
        changed = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        outcomes.add(found := outcome(changed, store))
        assert found == outcome(changed, None)
    assert len(outcomes) > 20


def test_a_full_store_takes_no_more_and_changes_nothing(folder, monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_BYTES", 1000)
    dataset = vision.ImageFolder(folder, STEPS)
    got = epochs(dataset, num_workers=0)
    assert 500 < used(checkpoints.shared_store()) <= 1000 - START_BYTES
    monkeypatch.setattr(extension, "in_use", False)
    assert np.array_equal(got, epochs(dataset, num_workers=0))


def test_datasets_share_one_descriptor_which_goes_with_the_last(folder):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    datasets = [vision.ImageFolder(folder, STEPS) for _ in range(20)]
    datasets.append(pickle.loads(pickle.dumps(datasets[0])))
    assert len(os.listdir("/proc/self/fd")) == before + 1
    del datasets
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_pickle_holds_no_checkpoints(folder):
    dataset = vision.ImageFolder(folder, STEPS)
    before = pickle.dumps(dataset)
    epochs(dataset, num_workers=0)
    assert used(checkpoints.shared_store()) and pickle.dumps(dataset) == before
