"""`masks=True`, against pycocotools and the labelling tools' exports."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as cocomask

from shmring.vision import CocoDataset, LabelError, Mosaic, YoloDataset
from tests.vision.pictures import filled, save

# pycocotools uses a form of `__array__` that numpy has deprecated.
pytestmark = [pytest.mark.rest, pytest.mark.filterwarnings("ignore:__array__")]

EXPORTS = Path(__file__).with_name("exports")
SIZE = HEIGHT, WIDTH = 48, 64


def rectangle(x1, y1, x2, y2):
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def compressed(mask):
    encoded = cocomask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def uncompressed(mask):
    changes = np.flatnonzero(np.diff(mask.ravel("F").astype(int), prepend=0))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def decoded(segmentation, size=SIZE):
    """What pycocotools makes of it."""
    if isinstance(segmentation, list):
        segmentation = cocomask.merge(cocomask.frPyObjects(segmentation, *size))
    elif isinstance(segmentation["counts"], list):
        segmentation = cocomask.frPyObjects(segmentation, *size)
    return cocomask.decode(segmentation) > 0


def coco(folder, images, size=SIZE, steps=(), stated=SIZE, **options):
    """Each of `images` lists its segmentations, or whole annotations. They are all a.png."""
    if not (folder / "a.png").exists():
        save(folder / "a.png", np.zeros((*stated, 3), np.uint8))
    entry = {"file_name": "a.png", "height": stated[0], "width": stated[1]}
    annotations = [
        {"image_id": key, "category_id": 1, "bbox": [2, 2, 20, 20]}
        | (one if isinstance(one, dict) and "counts" not in one else {"segmentation": one})
        for key, segmentations in enumerate(images)
        for one in segmentations
    ]
    content = {
        "images": [{"id": key, **entry} for key in range(len(images))],
        "categories": [{"id": 1, "name": "thing"}],
        "annotations": annotations,
    }
    (folder / "a.json").write_text(json.dumps(content))
    return CocoDataset(folder / "a.json", folder, size, steps, **{"masks": True, **options})


def yolo(folder, rows, **options):
    save(folder / "images/a.png", np.zeros((*SIZE, 3), np.uint8))
    (folder / "labels").mkdir(exist_ok=True)
    (folder / "labels/a.txt").write_text("\n".join(rows))
    return YoloDataset(folder, SIZE, masks=True, **options)


def differ_only_at_edges(found, wanted):
    square = np.ones((3, 3), np.uint8)
    edges = cv2.morphologyEx(wanted.astype(np.uint8), cv2.MORPH_GRADIENT, square)
    edges |= cv2.morphologyEx(found.astype(np.uint8), cv2.MORPH_GRADIENT, square)
    return not (found != wanted)[edges == 0].any()


@pytest.mark.parametrize("encode", [compressed, uncompressed])
def test_run_length_masks_equal_pycocotools(tmp_path, encode):
    rng, size = np.random.default_rng(0), (300, 400)
    masks = [rng.random(size) < share for share in (0, 1e-4, 0.02, 0.5, 0.9999, 1)]
    masks += [cv2.resize(rng.random((side, side)), size[::-1]) > 0.5 for side in (2, 5, 40)]
    dataset = coco(tmp_path, [[encode(mask)] for mask in masks], size, stated=size)
    for index, mask in enumerate(masks):
        assert np.array_equal(decoded(encode(mask), size), mask)
        assert np.array_equal(filled(dataset, index)["masks"], mask)


def test_polygons_differ_from_pycocotools_only_by_its_rounding(tmp_path):
    """They have several parts, cross themselves and reach past the image."""
    rng = np.random.default_rng(0)
    objects = [
        [
            rng.uniform(-10, (WIDTH + 10, HEIGHT + 10), (rng.integers(3, 9), 2)).ravel().tolist()
            for _ in range(rng.integers(1, 4))
        ]
        for _ in range(200)
    ]
    dataset = coco(tmp_path, [[parts] for parts in objects])
    found = np.array([filled(dataset, index)["masks"] > 0 for index in range(200)])
    wanted = np.array([decoded(parts) for parts in objects])
    assert found.sum() / wanted.sum() == pytest.approx(1, abs=0.003)
    # pycocotools rounds to a fifth of a pixel, so it may differ that near to an edge.
    for index, y, x in np.argwhere(found != wanted).tolist():
        outlines = [np.array(part, np.float32).reshape(-1, 2) for part in objects[index]]
        distances = [cv2.pointPolygonTest(part, (x + 0.5, y + 0.5), True) for part in outlines]
        assert np.abs(distances).min() < 0.35


@pytest.mark.parametrize("offset", [0, 0.25, 0.5, 0.75])
def test_rectangles_equal_pycocotools(tmp_path, offset):
    parts = [rectangle(3 + offset, 4 + offset, 20 + offset, 9 + offset), rectangle(50, 30, 64, 48)]
    assert np.array_equal(filled(coco(tmp_path, [[parts]]))["masks"], decoded(parts))


def real_polygons(samples, tmp_path):
    """For each of COCO's images, its map at its own size, and its polygons in pixels."""
    for file in sorted((samples / "coco/polygons").iterdir()):
        if rows := [line.split()[1:] for line in file.read_text().splitlines()]:
            (folder := tmp_path / file.stem).mkdir()
            shutil.copy(file, folder)
            sides = Image.open(shutil.copy(samples / f"coco/images/{file.stem}.jpg", folder)).size
            found = filled(YoloDataset(folder, sides[::-1], masks=True))["masks"]
            yield found, [np.array(row, float).reshape(-1, 2) * sides for row in rows]


def test_real_polygons_agree_with_pycocotools(samples, tmp_path):
    ours = theirs = 0
    for found, polygons in real_polygons(samples, tmp_path):
        masks = [decoded([points.ravel().tolist()], found.shape) for points in polygons]
        wanted = np.zeros_like(found)
        for box in sorted(range(len(masks)), key=lambda box: -masks[box].sum()):
            wanted[masks[box]] = box + 1
        assert differ_only_at_edges(found, wanted)
        ours, theirs = ours + np.count_nonzero(found), theirs + np.count_nonzero(wanted)
    assert ours / theirs == pytest.approx(1, abs=0.001)


def test_the_smaller_object_lies_on_top_and_n_is_the_nth_box(tmp_path):
    middle = np.zeros(SIZE, bool)
    middle[5:25, 5:25] = True
    small, large = [rectangle(10, 10, 15, 15)], [rectangle(0, 0, 12, 40), rectangle(12, 0, 40, 40)]
    wanted = np.zeros(SIZE, np.uint8)
    wanted[:40, :40], wanted[middle], wanted[10:15, 10:15] = 3, 2, 1
    dataset = coco(tmp_path, [[small, compressed(middle), large], []])
    assert np.array_equal(filled(dataset)["masks"], wanted)
    assert not filled(dataset, 1)["masks"].any()


def test_what_is_left_out_at_load_takes_its_outline_along(tmp_path):
    first, last = rectangle(0, 0, 8, 8), rectangle(32, 24, 48, 36)
    crowd = {"iscrowd": 1, "segmentation": uncompressed(np.ones(SIZE, bool))}
    empty = {"bbox": [5, 5, 0, 9], "segmentation": []}
    wanted = decoded([first]) + 2 * decoded([last])
    with pytest.warns(UserWarning, match="1 boxes have no area"):
        dataset = coco(tmp_path, [[[first], crowd, empty, [last]]], crowds=False)
    assert np.array_equal(filled(dataset)["masks"], wanted)
    with_crowd = filled(coco(tmp_path, [[[first], crowd, [last]]], crowds=True))["masks"]
    assert np.array_equal(with_crowd, np.array([2, 1, 3])[wanted])

    polygons = (first, rectangle(70, 0, 80, 9), last)
    rows = ["0 " + " ".join(map(str, np.array(one) / ((WIDTH, HEIGHT) * 4))) for one in polygons]
    with pytest.warns(UserWarning, match="1 boxes have no area"):
        assert np.array_equal(filled(yolo(tmp_path / "yolo", rows))["masks"], wanted)


def test_a_repeated_row_keeps_both_boxes_and_the_later_has_the_pixels(tmp_path):
    sample = filled(yolo(tmp_path, ["0 0 0 0.5 0 0.5 0.5 0 0.5"] * 2))
    assert sample["count"] == 2
    assert np.array_equal(sample["masks"], 2 * decoded([rectangle(0, 0, 32, 24)]))


def test_a_fraction_keeps_each_images_own_outlines(tmp_path):
    images = [[[rectangle(n, n, n + 9, n + 9)]] * (1 + n % 3) for n in range(20)]
    images[::2] = [[compressed(decoded(one)) for one in objects] for objects in images[::2]]
    whole, part = coco(tmp_path, images), coco(tmp_path, images, fraction=0.4)
    assert len(part) == 8
    for index, key in enumerate(part.image_ids):
        assert np.array_equal(part[index]["masks"], whole[key]["masks"])


@pytest.mark.parametrize(
    ("objects", "steps", "dtype"),
    [(255, [], np.uint8), (256, [], np.int16), (100, [Mosaic(scale=0.25)], np.int16)],
)
def test_the_dtype_is_the_smallest_that_holds_every_box(tmp_path, objects, steps, dtype):
    corners = [(4 * (n % 16), 4 * (n // 16)) for n in range(objects)]
    annotations = [
        {"bbox": [x, y, 4, 4], "segmentation": [rectangle(x, y, x + 4, y + 4)]} for x, y in corners
    ]
    sample = coco(tmp_path, [annotations], 128, steps, stated=(64, 64))[0]
    assert sample["masks"].dtype == dtype and sample["count"] == len(sample["boxes"])
    assert np.unique(sample["masks"])[-1] == sample["count"]


@pytest.mark.parametrize("as_runs", [False, True])
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_masks_stay_on_their_object_under_exif(tmp_path, tag, drawn_on, as_runs):
    pixels = np.zeros((*SIZE, 3), np.uint8)
    pixels[4:20, 8:30] = 255
    (exif := Image.Exif())[274] = tag
    image = Image.open(save(tmp_path / "a.png", pixels, exif=exif))
    upright = np.asarray(ImageOps.exif_transpose(image))[..., 0] > 0
    shown = upright if drawn_on == "upright" else pixels[..., 0] > 0
    x, y, width, height = cv2.boundingRect(shown.astype(np.uint8))
    outline = compressed(shown) if as_runs else [rectangle(x, y, x + width, y + height)]
    dataset = coco(tmp_path, [[outline]], upright.shape, stated=shown.shape, orientation=drawn_on)
    assert np.array_equal(filled(dataset)["masks"], upright)


@pytest.mark.filterwarnings("ignore:In the labels")
@pytest.mark.parametrize(
    ("file", "images", "counts"),
    [
        ("cvat_coco/annotations/instances_default.json", "cvat_coco/images/default", [1, 0, 0]),
        ("label_studio_coco/result.json", "label_studio_coco/images", [1, 1, 0]),
        ("label_studio_no_images/result.json", "label_studio_coco/images", [1, 1, 0]),
    ],
)
def test_an_exports_plain_boxes_are_refused_and_its_outlines_read(tmp_path, file, images, counts):
    with pytest.raises(LabelError, match=r"annotations\[0\] has a box but no segmentation"):
        CocoDataset(EXPORTS / file, EXPORTS / images, (40, 60), masks=True)
    content = json.loads((EXPORTS / file).read_text())
    content["annotations"] = [one for one in content["annotations"] if one["segmentation"]]
    (tmp_path / "a.json").write_text(json.dumps(content))
    dataset = CocoDataset(tmp_path / "a.json", EXPORTS / images, (40, 60), masks=True)
    for index, count in enumerate(counts):
        sample = filled(dataset, index)
        ring = (sample["image"][..., 2] > 0) & bool(count)
        ring[27:33, 13:19] &= "cvat" not in file  # The hole, which only a mask can have.
        assert sample["count"] == count and np.array_equal(sample["masks"], ring)


@pytest.mark.filterwarnings("ignore:In the labels")
def test_roboflows_polygons_and_masks_and_label_studios_turned_boxes_are_read():
    folder = EXPORTS / "roboflow_coco/train"
    file = folder / "_annotations.coco.json"
    found = filled(CocoDataset(file, folder, (40, 60), masks=True, crowds=True))["masks"]
    for number, annotation in enumerate(json.loads(file.read_text())["annotations"], 1):
        assert np.array_equal(found == number, decoded(annotation["segmentation"], (40, 60)))

    dataset = YoloDataset(EXPORTS / "label_studio_obb", (40, 60), masks=True)
    for sample in (filled(dataset, index) for index in range(3)):
        assert np.array_equal(sample["masks"], (sample["image"] > 0) @ [1, 2, 3])


def test_other_forms_whose_meaning_is_certain_are_read(tmp_path):
    square = rectangle(3, 3, 9, 9)
    wanted = decoded([square])
    forms = [square, [[], square], [[5, 5, 30, 30], square], [compressed(wanted)]]
    dataset = coco(tmp_path, [[form] for form in forms])
    for index in range(len(forms)):
        assert np.array_equal(filled(dataset, index)["masks"], wanted)


RUNS = compressed(np.eye(*SIZE, dtype=bool))


@pytest.mark.parametrize(
    ("segmentation", "problem"),
    [
        (None, "no segmentation.*Outline the object"),
        ([[]], "no segmentation"),
        ([[1, 2, 3, 4, 5]], "not a list of numbers"),
        ([[[1, 2], [3, 4], [5, 9], [1, 9]]], "not a list of numbers"),
        ([[1, 2, 3, 4, 5, float("nan")]], "not a list of numbers"),
        ("1 2 3 4 5 9", "not a list of numbers"),
        ([rectangle(0.1, 0.1, 0.5, 0.5)], "looks normalised"),
        ({**RUNS, "size": [64, 48]}, r"size \[64, 48\].*\[48, 64\].*export the labels again"),
        ({**RUNS, "counts": RUNS["counts"][:-5]}, "damaged mask"),
        ({**RUNS, "counts": str(RUNS["counts"].encode())}, r"damaged mask.*counts.decode\(\)"),
        ({**RUNS, "counts": "é"}, "damaged mask"),
        ({**RUNS, "counts": ""}, "damaged mask"),
        ({**RUNS, "counts": []}, "damaged mask"),
        ({**RUNS, "counts": [5, 5000]}, "damaged mask"),
        ({**RUNS, "counts": [3080, -8]}, "damaged mask"),
        ({"counts": [3072]}, "no 'size'"),
    ],
)
def test_a_wrong_segmentation_is_named_only_if_masks_are_wanted(tmp_path, segmentation, problem):
    images = [[RUNS, {"segmentation": segmentation}]]
    with pytest.raises(LabelError, match=rf"a.json: annotations\[1\] has .*{problem}"):
        coco(tmp_path, images)
    assert "masks" not in coco(tmp_path, images, masks=False)[0]


def test_yolo_labels_without_polygons_are_refused(tmp_path):
    triangle = "0 0.1 0.1 0.5 0.1 0.5 0.5"
    with pytest.raises(LabelError, match=r"a.txt, line 2: .*this is a box. Outline"):
        yolo(tmp_path, [triangle, "0 0.5 0.5 0.2 0.2"])
    with pytest.raises(LabelError, match=r'line 1: .*keypoints.*label_format="polygon"'):
        yolo(tmp_path, ["0 0.5 0.5 0.2 0.2 0.5 0.5 2"])
    (tmp_path / "list.txt").write_text("images/a.png 1,1,9,9,0")
    with pytest.raises(LabelError, match="has boxes on its lines"):
        YoloDataset(tmp_path / "list.txt", 32, masks=True)
    with pytest.raises(TypeError, match="masks must be True or False"):
        YoloDataset(tmp_path, 32, masks="masks/")
