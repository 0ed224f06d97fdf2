"""Pictures painted from their masks and keypoints still agree with them in a loader's batches."""

import json
import pickle

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from pycocotools import mask as cocomask

from shmring import RingLoader, vision
from tests.vision.pictures import filled, save

pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("ignore:__array__")]

# An object is a disc in its class's channel, with a keypoint in each of three white dots. They go
# round clockwise, as they must again after a flip has swapped the second and third.
RADIUS, DOT = 26, 7
DOTS = np.array([(0, -14), (13, 9), (-13, 9)])
BOXES = A.BboxParams("pascal_voc", label_fields=["labels"])
STEPS = {
    "none": [],
    "crops": [vision.RandomResizedCrop(128, scale=(0.15, 0.5)), vision.CropJitter(fill=0)],
    "flips": [vision.HorizontalFlip(), vision.VerticalFlip()],
    "rotations": [vision.RandomAffine(degrees=180, translate=0.4, scale=0.2, fill=0)],
    "mosaic": [vision.HorizontalFlip(), vision.Mosaic(scale=(0.8, 1.2), fill=0)],
    "mixup": [vision.RandomCrop(120), vision.MixUp(1), vision.HorizontalFlip()],
    "albumentations": [
        A.Compose([A.RandomCrop(110, 130), A.HorizontalFlip(), A.Rotate(40)], bbox_params=BOXES),
        vision.Mosaic(0.3, scale=1, fill=0),
    ],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same pictures with COCO's JSON, and in folders with YOLO's polygons and poses."""
    root, rng = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    images, annotations = [], []
    for index in range(8):
        height, width = rng.integers((130, 190), (150, 220)).tolist()
        image, rows = np.zeros((height, width, 3), np.uint8), {"polygons": [], "poses": []}
        for place in rng.permutation(6)[: index % 7]:
            centre = np.array([34 + 61 * (place % 3), 32 + 63 * (place // 3)])
            angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
            outline = centre + RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])
            (runs,) = cocomask.frPyObjects([outline.ravel().tolist()], height, width)
            image[cocomask.decode(runs) > 0, label := int(rng.integers(3))] = 255
            for dot in centre + DOTS:
                cv2.circle(image, dot.tolist(), DOT, (255, 255, 255), -1)
            points = np.column_stack([centre + DOTS + 0.5, [2, 1, 1]])
            runs["counts"] = runs["counts"].decode()
            annotations.append(
                {
                    "image_id": index,
                    "category_id": label,
                    "bbox": [*(centre - RADIUS).tolist(), 2 * RADIUS, 2 * RADIUS],
                    "segmentation": runs if place == 0 else [outline.ravel().tolist()],
                    "keypoints": points.ravel().tolist(),
                }
            )
            sides = np.array([width, height])
            rows["polygons"].append([label, *(outline / sides).ravel()])
            box = [*centre / sides, *2 * RADIUS / sides]
            rows["poses"].append([label, *box, *(points / (*sides, 1)).ravel()])
        images.append({"id": index, "file_name": f"{index}.jpg", "height": height, "width": width})
        for name, values in rows.items():
            save(root / name / f"{index}.jpg", image, quality=100, subsampling=0)
            np.savetxt(root / name / f"{index}.txt", values)
    (root / "poses/data.yaml").write_text("kpt_shape: [3, 3]\nflip_idx: [0, 2, 1]\n")
    names = ["nose", "left_eye", "right_eye"]
    categories = [{"id": n, "name": f"disc {n}", "keypoints": names} for n in range(3)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "all.json").write_text(json.dumps(content))
    return root


def dataset_of(root, kind, size=160, steps=(), **options):
    if kind == "coco":
        options = {"masks": True, "keypoints": True, **options}
        return vision.CocoDataset(root / "all.json", root / "poses", size, steps, fill=0, **options)
    options["masks" if kind == "polygons" else "keypoints"] = True
    return vision.YoloDataset(root / kind, size, steps, fill=0, **options)


def interior(region, side=5):
    return cv2.erode(region.astype(np.uint8), np.ones((side, side), np.uint8), borderValue=0) > 0


def check_masks(sample):
    masks, image = sample["masks"], sample["image"]
    assert masks.shape == image.shape[:2] and masks.max() <= sample["count"]
    # A cut may leave a sliver of paint that covers no pixel's centre.
    assert not (interior(image.max(axis=2) > 60, 3) & interior(masks == 0, 3)).any()
    for number in np.unique(masks[masks > 0]).tolist():
        own = masks == number
        assert (image[interior(own), sample["classes"][number - 1]] > 60).all()
        x, y, width, height = cv2.boundingRect(own.astype(np.uint8))
        x1, y1, x2, y2 = sample["boxes"][number - 1]
        assert min(x - x1, y - y1, x2 - x - width, y2 - y - height) > -2


def check_keypoints(sample):
    """Returns how many objects have all their points in the frame."""
    keypoints, whole = sample["keypoints"], 0
    assert not keypoints[sample["count"] :].any() and not keypoints[keypoints[..., 2] == 0].any()
    for points, (x1, y1, x2, y2) in zip(keypoints, sample["boxes"], strict=True):
        for x, y, _ in points[points[:, 2] > 0]:
            assert x1 - 0.01 <= x <= x2 + 0.01 and y1 - 0.01 <= y <= y2 + 0.01
            near = sample["image"][max(int(y) - 1, 0) : int(y) + 2, max(int(x) - 1, 0) : int(x) + 2]
            assert near.min(axis=2).max() > 60
        if points[:, 2].all():
            assert points[:, 2].tolist() == [2, 1, 1]
            assert np.linalg.det(points[1:, :2] - points[0, :2]) > 0
            whole += 1
    return whole


def check(batches):
    samples = [
        {name: np.asarray(values[row]) for name, values in batch.items()}
        for batch in batches
        for row in range(len(batch["count"]))
    ]
    if "masks" in samples[0]:
        for sample in samples:
            check_masks(sample)
    if "keypoints" in samples[0]:
        assert sum(map(check_keypoints, samples)) >= len(samples) / 4
    return samples


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("kind", ["coco", "polygons", "poses"])
def test_masks_and_keypoints_follow_the_steps(root, kind, steps):
    dataset = dataset_of(root, kind, 160, STEPS[steps])
    with RingLoader(dataset, 4, num_workers=1, seed=0) as loader:
        counts = [int(sample["count"]) for _ in range(4) for sample in check(loader)]
    if steps in ("crops", "rotations"):
        assert 0 < sum(counts) < 4 * 21, "some boxes must have been dropped"


@pytest.mark.parametrize(
    "options", [{"max_side": 120, "cache": True}, {"reduce": True}, {"letterbox": False}]
)
@pytest.mark.parametrize("kind", ["coco", "polygons"])
def test_they_follow_several_sizes_and_the_reading_options(root, kind, options):
    dataset = dataset_of(root, kind, [(64, 96), 128], STEPS["flips"], **options)
    with RingLoader(dataset, 4, num_workers=1, seed=0) as loader:
        shapes = {sample["masks"].shape for _ in range(3) for sample in check(loader)}
    assert shapes == {(64, 96), (128, 128)}


def test_they_work_in_torchs_loader_and_after_pickling(root):
    dataset = pickle.loads(pickle.dumps(dataset_of(root, "coco", [128, 160], STEPS["mosaic"])))
    torch.manual_seed(0)
    assert len(check(torch.utils.data.DataLoader(dataset, 4, num_workers=1))) == 8


@pytest.mark.parametrize("steps", [name for name in STEPS if name != "albumentations"])
def test_asking_for_them_changes_no_other_field(root, steps):
    plain = dataset_of(root, "coco", 96, STEPS[steps], masks=False, keypoints=False)
    full = dataset_of(root, "coco", 96, STEPS[steps])
    for index in range(8):
        wanted, found = filled(plain, index, index), filled(full, index, index)
        assert list(found) == [*wanted, "masks", "keypoints"]
        np.testing.assert_equal({name: found[name] for name in wanted}, wanted)
