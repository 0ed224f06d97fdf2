"""Masks and keypoints beside what ultralytics writes and reads."""

import importlib.util
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from shmring.vision import YoloDataset
from tests.vision.labels import test_masks, test_poses
from tests.vision.labels.test_masks import HEIGHT, SIZE, WIDTH, decoded, real_polygons, rectangle
from tests.vision.labels.test_poses import FLIP, assert_points
from tests.vision.pictures import filled, save

pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("ignore:__array__")]

PERSON = ["nose"] + [
    f"{side}_{part}"
    for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    for side in ("left", "right")
]


def call_offline(settings_folder, name, arguments, options):
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=settings_folder
    )
    return pkgutil.resolve_name(f"ultralytics.data.{name}")(*arguments, **options)


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    """Calls one of its functions in another process, since its import patches Pillow and torch."""
    folder = str(tmp_path_factory.mktemp("settings"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def call(name, *arguments, **options):
            return pool.submit(call_offline, folder, name, arguments, options).result()

        yield call


def test_real_polygons_give_nearly_its_map(ultralytics, samples, tmp_path):
    for found, polygons in real_polygons(samples, tmp_path):
        # It sorts its boxes by area, and draws polygons half a pixel larger.
        by_area, order = ultralytics("utils:polygons2masks_overlap", found.shape, polygons)
        assert (np.array([0, *order + 1])[by_area] == found).mean() > 0.96


def test_parts_that_it_joins_have_no_line_between_them(ultralytics, tmp_path):
    parts = [rectangle(2, 2, 12, 12), rectangle(32, 32, 42, 42), rectangle(50, 3, 60, 9)]
    shares = np.concatenate(ultralytics("converter:merge_multi_segment", parts)) / (WIDTH, HEIGHT)
    row = "0 " + " ".join(f"{share:g}" for share in shares.ravel())
    assert np.array_equal(filled(test_masks.yolo(tmp_path, [row]))["masks"], decoded(parts))


def test_poses_that_it_converts_and_reads_give_the_same_points(ultralytics, tmp_path):
    people = np.random.default_rng(0).integers((1, 1, 0), (WIDTH, HEIGHT, 3), (4, 17, 3))
    people[people[..., 2] == 0] = 0
    flipped = test_poses.coco(tmp_path, people, FLIP, [PERSON])[0]["keypoints"]
    ultralytics("converter:convert_coco", tmp_path, tmp_path / "yolo", use_keypoints=True)
    image = save(tmp_path / "yolo/images/a/a.png", np.zeros((*SIZE, 3), np.uint8))
    package = Path(importlib.util.find_spec("ultralytics").origin).parent
    options = {"classes": package / "cfg/datasets/coco-pose.yaml", "keypoints": True}
    assert_points(YoloDataset(image.parent, SIZE, FLIP, **options), flipped)

    labels = tmp_path / "yolo/labels/a/a.txt"
    read = ultralytics("utils:verify_image_label", (str(image), str(labels), "", True, 1, 17, 3, 0))
    assert_points(YoloDataset(image.parent, SIZE, **options), read[4] * (WIDTH, HEIGHT, 1))
