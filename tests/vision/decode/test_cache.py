import contextlib
import copy
import fcntl
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shmring.vision import (
    CenterCrop,
    ColorJitter,
    CropJitter,
    HorizontalFlip,
    ImageError,
    ImageFolder,
    ImageList,
    Letterbox,
    MixUp,
    Mosaic,
    RandomResizedCrop,
    RandomRotation,
    Resize,
    YoloDataset,
)
from shmring.vision._decode import cache as cache_module
from shmring.vision._decode.cache import Cache, Label
from tests.vision.pictures import encode, filled, photograph

pytestmark = pytest.mark.rest

CROP = [RandomResizedCrop(32), HorizontalFlip()]
FORK = multiprocessing.get_context("fork")


def epoch(dataset, seed=0):
    samples = (filled(dataset, index, seed + index) for index in range(len(dataset)))
    return [[np.asarray(field).tobytes() for field in sample.values()] for sample in samples]


def scribble(image):
    image[::2] //= 2
    return image


def in_child(function, *arguments, context=FORK):
    child = context.Process(target=function, args=arguments)
    child.start()
    child.join(60)
    return child.exitcode


@pytest.mark.parametrize(
    "steps",
    [
        CROP,
        [RandomResizedCrop(32, antialias=True), RandomRotation(20)],
        [Resize(40, antialias=True), CenterCrop(21), HorizontalFlip()],
        [CropJitter(0.4), Letterbox(48)],
        [ColorJitter(0.5), scribble, *CROP],
        [scribble, *CROP],
    ],
)
def test_results_are_identical_cold_warm_and_without(folder, steps):
    plain, cached = ImageFolder(folder, steps), ImageFolder(folder, steps, cache=True)
    for seed in (0, 100, 200):
        assert epoch(cached, seed) == epoch(plain, seed)
    assert (cached.cached, plain.cached) == (12, 0)
    assert epoch(cached, 0) != epoch(cached, 100)


def test_detection_is_identical_too(painted):
    steps = [Mosaic(0.5), MixUp()]
    plain, cached = (YoloDataset(painted, 64, steps, cache=cache) for cache in (False, True))
    assert epoch(cached) == epoch(cached) == epoch(plain)
    assert cached.cached == 8


def test_a_sample_from_getitem_is_the_users_own(folder):
    dataset = ImageFolder(folder, cache=True)
    for _ in range(3):
        image = dataset[0][0]
        assert image.any()
        image[:] = 0


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_what_one_process_decodes_another_reads(folder, tmp_path, method):
    root = shutil.copytree(folder, tmp_path / "copy")
    dataset = ImageFolder(root, CROP, cache=True)
    assert in_child(epoch, dataset, context=multiprocessing.get_context(method)) == 0
    shutil.rmtree(root)
    assert epoch(dataset) == epoch(ImageFolder(folder, CROP))


def test_what_does_not_fit_the_budget_is_decoded_as_usual(folder):
    dataset = ImageFolder(folder, CROP, cache=150_000)
    assert epoch(dataset) == epoch(dataset) == epoch(ImageFolder(folder, CROP))
    assert dataset.cached == 3
    assert os.fstat(dataset._reader.cache._fd).st_blocks * 512 <= 150_000 + 2 * 4096


def test_the_last_memory_is_never_taken(folder, monkeypatch):
    dataset = ImageFolder(folder, CROP, cache=2**60)
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "available_bytes", lambda: cache_module.memory_limit()[0] // 10)
        assert epoch(dataset) == epoch(ImageFolder(folder, CROP))
        assert dataset.cached == 0
    epoch(dataset)
    assert dataset.cached == 12


def test_a_failed_or_short_write_is_never_served(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(28, "No space left on device")

    for pwritev in (refuse, lambda fd, buffers, offset: os.pwrite(fd, buffers[0], offset)):
        monkeypatch.setattr(os, "pwritev", pwritev)
        dataset = ImageFolder(folder, CROP, cache=True)
        assert epoch(dataset) == epoch(dataset) == epoch(ImageFolder(folder, CROP))
        assert dataset.cached == 0


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("moment", range(1, 6))
def test_a_writer_killed_at_any_moment_blocks_and_corrupts_nothing(
    folder, tmp_path, moment, in_folder
):
    """The moments: in and after the claim's lock, and within and after the write; then again."""
    dataset = ImageFolder(folder, CROP, cache=tmp_path if in_folder else True)

    def die():
        calls, lockf, pwritev = [], fcntl.lockf, os.pwritev

        def tick(*_):
            calls.append(None)
            if len(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        def write(fd, buffers, offset):
            tick(pwritev(fd, [buffers[0], bytes(buffers[1])[:999]], offset))
            written = pwritev(fd, buffers, offset)
            tick()
            return written

        fcntl.lockf, os.pwritev = lambda *arguments: tick(lockf(*arguments)), write
        epoch(dataset)

    assert in_child(die) == -signal.SIGKILL
    assert epoch(dataset) == epoch(dataset) == epoch(ImageFolder(folder, CROP))
    assert dataset.cached == 12


def test_a_stopped_lock_holder_costs_only_the_cache(folder):
    dataset = ImageFolder(folder, CROP, cache=True)
    expected = filled(ImageFolder(folder, CROP))[0]

    def read():
        assert (filled(dataset)[0] == expected).all() and dataset.cached == 0

    with dataset._reader.cache._lock():
        assert in_child(read) == 0


def test_racing_processes_and_threads_never_share_an_entry():
    cache = Cache(600, 1 << 24)
    images = [np.full((1 + index % 9, 7, 3), index % 251, np.uint8) for index in range(600)]

    def put_all():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(cache.put, range(600), images, [Label()] * 600))

    children = [FORK.Process(target=put_all) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert all(np.array_equal(cache.get(index)[0], image) for index, image in enumerate(images))


def test_copies_work_and_nothing_is_left_behind(folder):
    gc.collect()
    descriptors = set(os.listdir("/proc/self/fd"))
    dataset = ImageFolder(folder, CROP, cache=True)
    expected = epoch(dataset)
    assert os.fstat(dataset._reader.cache._fd).st_nlink == 0
    twin, stranger = copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))
    assert (twin.cached, stranger.cached) == (12, 0)
    del dataset
    assert epoch(twin) == epoch(stranger) == expected
    del twin, stranger
    assert set(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("cache", [0.5, -1, 1, "ram"])
def test_a_budget_that_is_not_bytes_is_refused(folder, cache):
    with pytest.raises(ValueError, match="bytes"):
        ImageFolder(folder, CROP, cache=cache)


def test_a_cut_file_gives_the_same_samples_with_and_without_the_cache(tmp_path, decoder):
    data = encode(photograph(320, 64), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(data[: len(data) * 8 // 10] + b"\xff\xd9")
    (tmp_path / "whole.jpg").write_bytes(data)

    def crops(name, cache):
        dataset = ImageList([(tmp_path / name, 0)], [RandomResizedCrop(8)], cache=cache)
        found = {}
        for seed in range(30):
            with contextlib.suppress(ImageError):
                found[seed] = filled(dataset, seed=seed)[0].tobytes()
        return found

    plain = crops("cut.jpg", False)
    assert 0 < len(plain) < 30 and plain == crops("cut.jpg", 1 << 20)
    assert plain.items() <= crops("whole.jpg", False).items()
