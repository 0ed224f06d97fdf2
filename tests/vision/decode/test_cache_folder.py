"""The cache in a folder, and the smaller images of `max_side` and `reduce`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shmring import vision
from shmring.vision import ImageFolder, ImageList
from shmring.vision._decode.cache import Cache
from tests.data.writers import flip_byte
from tests.vision.decode.test_cache import CROP, FORK, epoch
from tests.vision.pictures import difference, filled, paint_bounds, photograph, save

pytestmark = pytest.mark.rest


def test_ranks_fill_one_file_and_a_later_run_decodes_nothing(folder, tmp_path, decodes):
    wanted = epoch(ImageFolder(folder, CROP))

    def rank():
        sys.exit(epoch(ImageFolder(folder, CROP, cache=tmp_path / "new")) != wanted)

    ranks = [FORK.Process(target=rank) for _ in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0] * 4
    decodes.clear()
    later = ImageFolder(folder, CROP, cache=str(tmp_path / "new"))
    assert later.cached == 12 and epoch(later) == wanted and not decodes
    assert len(os.listdir(tmp_path / "new")) == 1


def test_the_budget_bounds_the_file(folder, tmp_path):
    dataset = ImageFolder(folder, CROP, cache=tmp_path, cache_bytes=150_000)
    assert epoch(dataset) == epoch(dataset) == epoch(ImageFolder(folder, CROP))
    assert dataset.cached == 3 and next(tmp_path.iterdir()).stat().st_size <= 150_000 + 4096
    epoch(larger := ImageFolder(folder, CROP, cache=tmp_path))
    assert larger.cached == 12 and epoch(dataset) == epoch(larger)


def test_a_changed_file_and_other_settings_are_noticed(tmp_path):
    path = save(tmp_path / "a.bmp", np.full((8, 8, 3), 1, np.uint8))
    dataset = ImageList([(path, 0)], cache=tmp_path / "cache")
    assert dataset[0][0].max() == 1
    save(path, np.full((8, 8, 3), 2, np.uint8))
    os.utime(path, (1, 1))
    assert dataset[0][0].max() == 2 and dataset.cached == 1
    assert ImageList([(path, 0)], cache=tmp_path / "cache", max_side=4)[0][0].shape == (4, 4, 3)


@pytest.mark.parametrize("damage", [3, 4096, 4096 + 20, 10_000, "cut", "empty"])
def test_a_damaged_file_costs_only_its_entries(folder, tmp_path, damage, decodes):
    wanted = epoch(ImageFolder(folder, CROP, cache=tmp_path))
    (file,) = tmp_path.iterdir()
    if isinstance(damage, int):
        flip_byte(file, damage)
    else:
        os.truncate(file, 100_000 if damage == "cut" else 0)
    assert epoch(ImageFolder(folder, CROP, cache=tmp_path)) == wanted
    decodes.clear()
    assert epoch(ImageFolder(folder, CROP, cache=tmp_path)) == wanted and not decodes


def test_a_full_disk_leaves_no_bad_entry(folder, tmp_path):
    code = f"""
from shmring.vision._decode.cache import Cache
from tests.vision.decode.test_cache import *
wanted = epoch(ImageFolder({str(folder)!r}, CROP))
dataset = ImageFolder({str(folder)!r}, CROP, cache={str(tmp_path)!r})
print(epoch(dataset) == wanted, dataset.cached)
Cache._machine_can_spare = lambda *_: True  # As if another program had filled it just now.
print(epoch(dataset) == epoch(dataset) == wanted, dataset.cached)
"""
    script = 'mount -t tmpfs -o size=200k none "$1" || exit 77; exec "$2" -c "$3"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", tmp_path, sys.executable, code]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    if done.returncode == 77 or done.stderr.startswith("unshare"):
        pytest.skip("mounting is not allowed here")
    assert done.stdout == "True 4\nTrue 4\n", done.stderr


def test_a_file_of_version_1_is_read(tmp_path):
    kept = Path(__file__).with_name("version1.cache")  # Never write it anew.
    image, label = Cache(2, 1, str(shutil.copy(kept, tmp_path))).get(1, stamp=7)
    assert np.array_equal(image.ravel(), range(18)) and image.shape == (2, 3, 3)
    assert label == (7, 16, 24, 6)
    name = (
        "images-1-c677b5d381ef73754e1e06449047df33.cache"  # A later release must look for the same.
    )
    dataset = vision.Images([(b"P5 1 1 255 x", 0)], cache=tmp_path)
    assert os.path.basename(dataset._reader.cache._path) == name


@pytest.mark.parametrize(
    "options", [{"max_side": 130}, {"reduce": True}, {"reduce": True, "max_side": 50}]
)
def test_smaller_images_are_the_same_whether_or_not_they_were_cached(folder, tmp_path, options):
    steps = [vision.RandomResizedCrop(14, antialias=True)]
    caches = [{"cache": True}, {"cache": 30_000}, {"cache": tmp_path}, {"cache": tmp_path}]
    datasets = [ImageFolder(folder, steps, **options, **cache) for cache in caches]
    for seed in (0, 100, 0):
        wanted = epoch(ImageFolder(folder, steps, **options), seed)
        assert wanted != epoch(ImageFolder(folder, steps), seed)
        assert all(epoch(dataset, seed) == wanted for dataset in datasets)
    assert datasets[0].cached == 12 > datasets[1].cached


def test_max_side_keeps_the_aspect_ratio_and_the_boxes(folder, painted):
    assert ImageFolder(folder, max_side=80)[0][0].shape == (45, 80, 3)
    sample = filled(vision.YoloDataset(painted, 128, max_side=64))
    assert np.abs(sample["boxes"][0] - paint_bounds(sample["image"], 0)).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduce_decodes_less_and_shows_the_same_place(tmp_path, decoder, decodes, orientation):
    (exif := Image.Exif())[274] = orientation
    ramps = np.indices((505, 809)) % 64 * 4
    image = np.dstack([*ramps, photograph(505, 809)[..., 0]]).astype(np.uint8)
    path = save(tmp_path / "a.jpg", image, exif=exif, quality=95, subsampling=0)
    for side, shrink in [(300, 1), (250, 2), (100, 4), (60, 8)]:
        steps = [vision.Resize(side, antialias=True, interpolation="bicubic")]
        plain, reduced = (ImageList([(path, 0)], steps, reduce=r)[0][0] for r in (False, True))
        assert decodes[-2:] == [1, shrink]
        assert np.median(difference(plain, reduced)) <= 1.5
