"""`keypoints=True`, from COCO's JSON and from YOLO's pose rows."""

import json

import numpy as np
import pytest
from PIL import Image

from shmring.vision import CocoDataset, HorizontalFlip, Keypoints, LabelError, YoloDataset
from tests.vision.pictures import filled, save

pytestmark = pytest.mark.rest

SIZE = HEIGHT, WIDTH = 48, 64
FLIP = [HorizontalFlip(1)]
FACE = ["nose", "left_eye", "right_eye"]
POINTS = [[20, 24, 2], [28, 12, 1], [12, 15, 2]]
FLIPPED = [[44, 24, 2], [52, 15, 2], [36, 12, 1]]
FLIPPED_WITHOUT_PAIRS = [FLIPPED[0], FLIPPED[2], FLIPPED[1]]
MISSING = [0, 0, 0]


def coco(folder, objects, steps=(), names=(FACE,), size=SIZE, **options):
    """An object is its points, or a dict of changes. `names` has a list for each category."""
    if not (folder / "a.png").exists():
        save(folder / "a.png", np.zeros((*SIZE, 3), np.uint8))
    annotations = [
        {"image_id": 0, "category_id": 1, "bbox": [8, 8, 24, 24]}
        | (one if isinstance(one, dict) else {"keypoints": np.ravel(one).tolist()})
        for one in objects
    ]
    keys = sorted({annotation["image_id"] for annotation in annotations})
    content = {
        "images": [{"id": n, "file_name": "a.png", "height": HEIGHT, "width": WIDTH} for n in keys],
        "categories": [
            {"id": n, "name": f"kind {n}", "keypoints": listed} for n, listed in enumerate(names, 1)
        ],
        "annotations": annotations,
    }
    (folder / "a.json").write_text(json.dumps(content))
    return CocoDataset(folder / "a.json", folder, size, steps, **{"keypoints": True, **options})


def row(points, columns=3):
    shares = (np.array(points) / (WIDTH, HEIGHT, 1))[:, :columns]
    return "0 0.3125 0.4 0.4 0.5 " + " ".join(map(str, shares.ravel()))


def yolo(folder, rows, steps=(), yaml=None, **options):
    save(folder / "images/a.png", np.zeros((*SIZE, 3), np.uint8))
    (folder / "labels").mkdir(exist_ok=True)
    (folder / "labels/a.txt").write_text("\n".join(rows))
    if yaml:
        (folder / "data.yaml").write_text(f"names: [face]\n{yaml}\n")
    return YoloDataset(folder, SIZE, steps, **{"keypoints": True, **options})


def assert_points(dataset, wanted, index=0):
    np.testing.assert_allclose(filled(dataset, index)["keypoints"], wanted, atol=1e-3)


def test_points_are_pixels_and_zeros_where_missing_outside_or_padding(tmp_path):
    partly = [[9, 9, 0], [70, 9, 2], [9, 9, 1]]
    dataset = coco(tmp_path, [POINTS, partly, {}, {"keypoints": []}], max_boxes=5)
    assert dataset[0]["keypoints"].dtype == np.float32 and dataset[0]["count"] == 4
    assert_points(dataset, [POINTS, [MISSING, MISSING, [9, 9, 1]], *[[MISSING] * 3] * 3])
    # A point past the image's edge does not show up on the padding.
    assert not coco(tmp_path, [POINTS, partly], size=(48, 128))[0]["keypoints"][1, 1].any()


def test_points_follow_crowds_dropped_boxes_and_a_fraction(tmp_path):
    other = {"keypoints": [1, 1, 2] * 3}
    objects = [{**other, "iscrowd": 1}, {**other, "bbox": [5, 5, 0, 9]}, POINTS]
    with pytest.warns(UserWarning, match="1 boxes have no area"):
        assert_points(coco(tmp_path, objects, crowds=False), [POINTS])
    with pytest.warns(UserWarning, match="1 boxes have no area"):
        assert_points(
            yolo(tmp_path / "yolo", ["0 .5 .5 0 .5" + " .1 .1 2" * 3, row(POINTS)]), [POINTS]
        )

    objects = [{"image_id": n % 10, "keypoints": [2 + n % 10, 2 + n, 2] * 3} for n in range(20)]
    part = coco(tmp_path, objects, fraction=0.5)
    for index, key in enumerate(part.image_ids):
        assert_points(part, [[[2 + key, 2 + n, 2]] * 3 for n in (key, key + 10)], index)


@pytest.mark.parametrize(
    "names",
    [
        FACE,
        ["Nose", "LEye", "REye"],
        ["nose", "eye.L", "eye.R"],
        ["nose", "leftEye", "rightEye"],
        ["upright", "LEFT EYE 1", "RIGHT EYE 1"],
    ],
)
def test_cocos_pairs_come_from_the_names(tmp_path, names):
    assert_points(coco(tmp_path, [POINTS], FLIP, [names]), [FLIPPED])


@pytest.mark.parametrize("names", [["1", "2", "3"], ["nose", "left_eye", "right_ear"], []])
def test_a_flip_without_known_pairs_is_refused(tmp_path, names):
    assert_points(coco(tmp_path, [POINTS], (), [names]), [POINTS])
    with pytest.raises(LabelError, match=r"category 'kind 1' does not say.*Keypoints\(flip_pairs"):
        coco(tmp_path, [POINTS], FLIP, [names])
    for pairs, wanted in (([(1, 2)], FLIPPED), ([], FLIPPED_WITHOUT_PAIRS)):
        stated = Keypoints(flip_pairs=pairs)
        assert_points(coco(tmp_path, [POINTS], FLIP, [names], keypoints=stated), [wanted])


def test_a_single_point_needs_no_pair(tmp_path):
    assert_points(coco(tmp_path, [POINTS[:1]], FLIP, [["tip"]]), [FLIPPED[:1]])


def test_categories_share_a_dataset_if_their_pairs_agree(tmp_path):
    def both(names, steps=FLIP, **options):
        longer = {"category_id": 2, "keypoints": np.ravel([*POINTS, [4, 4, 2]]).tolist()}
        return coco(tmp_path, [POINTS, longer], steps, [FACE, names, ["unused"]], **options)

    assert_points(both([*FACE, "tail"]), [[*FLIPPED, MISSING], [*FLIPPED, [60, 4, 2]]])
    others = ["left_ear", "right_ear", "nose", "tail"]
    assert_points(both(others, ()), [[*POINTS, MISSING], [*POINTS, [4, 4, 2]]])
    with pytest.raises(LabelError, match=r"'kind 2' and the category 'kind 1' pair.*differently"):
        both(others)
    with pytest.raises(LabelError, match="do not fit the category 'kind 1', which has only 3"):
        both(others, keypoints=Keypoints(flip_pairs=[(2, 3)]))


@pytest.mark.parametrize("tag", range(1, 9))
def test_points_drawn_on_stored_pixels_turn_with_them_and_swap_in_a_mirror(tmp_path, tag):
    pixels = np.zeros((*SIZE, 3), np.uint8)
    for channel, (x, y, _) in enumerate(POINTS):
        pixels[y, x, channel] = 255
    (exif := Image.Exif())[274] = tag
    save(tmp_path / "a.png", pixels, exif=exif)
    centres = np.add(POINTS, (0.5, 0.5, 0))
    options = {"size": SIZE[::-1] if tag > 4 else SIZE, "orientation": "stored"}
    sample = filled(coco(tmp_path, [centres], **options))
    mirrors = tag in (2, 4, 5, 7)
    colours = [sample["image"][int(y), int(x)].tolist() for x, y, _ in sample["keypoints"][0]]
    assert colours == (255 * np.eye(3))[[0, 2, 1] if mirrors else [0, 1, 2]].tolist()
    if mirrors:
        with pytest.raises(LabelError, match="An EXIF orientation mirrors"):
            coco(tmp_path, [centres], names=[[]], **options)


@pytest.mark.parametrize(
    ("keypoints", "problem"),
    [
        ([5, 5, 2], r"annotations\[1\] has 3 values as keypoints.*'kind 1' needs 9"),
        (POINTS, r"annotations\[1\] has keypoints that are not a list of numbers"),
        ([0.2, 0.3, 2] * 3, r"annotations\[1\] has keypoints that look normalised"),
    ],
)
def test_wrong_coco_keypoints_are_named_only_if_they_are_wanted(tmp_path, keypoints, problem):
    objects = [POINTS, {"keypoints": keypoints}]
    with pytest.raises(LabelError, match=problem):
        coco(tmp_path, objects)
    assert "keypoints" not in coco(tmp_path, objects, keypoints=False)[0]


def test_labels_without_keypoints_are_refused(tmp_path):
    with pytest.raises(LabelError, match=r"has no keypoints.*person_keypoints"):
        coco(tmp_path, [{}])
    with pytest.raises(LabelError, match="have no keypoints"):
        yolo(tmp_path, ["0 0.5 0.5 0.2 0.2"])
    with pytest.raises(LabelError, match=r"line 1: this does not look like.*kpt_shape"):
        yolo(tmp_path, ["0 0.7 0.2 0.9 0.2 0.9 0.4 0.7 0.4"])
    with pytest.raises(ValueError, match="never both"):
        yolo(tmp_path, [row(POINTS)], masks=True)
    with pytest.raises(TypeError, match=r"keypoints must be True, False or Keypoints\(flip_pairs"):
        yolo(tmp_path, [row(POINTS)], keypoints=[(1, 2)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize("states_shape", [True, False])
def test_yolo_rows_have_two_or_three_values_a_point(tmp_path, columns, states_shape):
    rows = [
        row(POINTS, columns),
        row([MISSING, [-64, -48, 0], POINTS[2]], columns),
        "0 .5 .5 .1 .1",
    ]
    wanted = np.array([POINTS, [MISSING, MISSING, POINTS[2]], [MISSING] * 3])
    if columns == 2:
        wanted[..., 2] = wanted[..., 2] > 0
    assert_points(yolo(tmp_path, rows, (), states_shape and f"kpt_shape: [3, {columns}]"), wanted)


def test_yolos_pairs_come_from_flip_idx_or_the_argument(tmp_path):
    with pytest.raises(LabelError, match=r"no data.yaml with kpt_shape and flip_idx"):
        yolo(tmp_path, [row(POINTS)], FLIP)
    stated = Keypoints(flip_pairs=[(1, 2)])
    assert_points(yolo(tmp_path, [row(POINTS)], FLIP, keypoints=stated), [FLIPPED])
    with pytest.raises(LabelError, match=r"data.yaml, which has no flip_idx"):
        yolo(tmp_path, [row(POINTS)], FLIP, "kpt_shape: [3, 3]")
    for order, wanted in (([0, 2, 1], FLIPPED), ([0, 1, 2], FLIPPED_WITHOUT_PAIRS)):
        yaml = f"kpt_shape: [3, 3]\nflip_idx: {order}"
        assert_points(yolo(tmp_path, [row(POINTS)], FLIP, yaml, classes=2), [wanted])


@pytest.mark.parametrize(
    ("yaml", "second", "problem"),
    [
        ("kpt_shape: [3]", POINTS, "kpt_shape.*and then 2 or 3"),
        ("kpt_shape: [3, 3]\nflip_idx: [0, 1, 1]", POINTS, "flip_idx.*0 to 2 once"),
        ("kpt_shape: [3, 2]", POINTS, "line 1: 9 values follow.*data.yaml has 3 keypoints of 2"),
        (None, POINTS[:2], "line 2: 6 values follow.*line 1 has 3 keypoints of 3"),
        (None, [[900, 900, 2]] * 3, "Only 3 of the 9 keypoints.*same units"),
    ],
)
def test_wrong_yolo_keypoints_are_named_only_if_they_are_wanted(tmp_path, yaml, second, problem):
    rows = [row(POINTS), row(second), row(second)]
    with pytest.raises(LabelError, match=problem):
        yolo(tmp_path, rows, (), yaml)
    assert yolo(tmp_path, rows, (), yaml, keypoints=False)[0]["count"] == 3
