"""What CVAT's, Label Studio's and Roboflow's exporters wrote. See write_exports.py."""

from pathlib import Path

import pytest

from shmring.vision import CocoDataset, YoloDataset
from tests.vision.pictures import difference, paint_bounds

pytestmark = pytest.mark.rest

EXPORTS = Path(__file__).with_name("exports")
SIZE = (40, 60)
CVAT = (
    EXPORTS / "cvat_coco/annotations/instances_default.json",
    EXPORTS / "cvat_coco/images/default",
)
ROBOFLOW = (EXPORTS / "roboflow_coco/train/_annotations.coco.json", EXPORTS / "roboflow_coco/train")
UPLOADS = EXPORTS / "label_studio_coco/images"


def counts_of_right_boxes(make, *arguments, warning="boxes reach past", **options):
    """Each export has a box that hangs over the edge, and must give exactly one warning."""
    with pytest.warns(UserWarning, match=warning) as caught:
        dataset = make(*arguments, SIZE, **options)
    assert len(caught) == 1 and dataset.classes == ["pen", "cup", "ring"]
    samples = [dataset[index] for index in range(len(dataset))]
    for sample in samples:
        for box, label in zip(sample["boxes"][: sample["count"]], sample["classes"], strict=False):
            assert difference(box, paint_bounds(sample["image"], label)).max() <= 1
    return [int(sample["count"]) for sample in samples]


def test_cvats_coco_keeps_masks_and_turned_boxes():
    assert counts_of_right_boxes(CocoDataset, *CVAT, warning="1 masks.*are kept") == [3, 1, 0]
    assert counts_of_right_boxes(CocoDataset, *CVAT, crowds=False) == [2, 1, 0]


@pytest.mark.parametrize("export", ["label_studio_coco", "label_studio_no_images"])
def test_label_studios_coco_with_its_servers_paths_and_a_turned_photograph(export):
    file = EXPORTS / export / "result.json"
    assert counts_of_right_boxes(CocoDataset, file, UPLOADS) == [3, 3, 0]
    assert counts_of_right_boxes(CocoDataset, file, UPLOADS, orientation="upright") == [3, 3, 0]


def test_roboflows_coco_says_how_to_keep_a_mask_with_a_hole():
    assert counts_of_right_boxes(CocoDataset, *ROBOFLOW, warning="pass crowds=True") == [2]
    assert counts_of_right_boxes(CocoDataset, *ROBOFLOW, crowds=True) == [3]


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        ("cvat_yolo/train.txt", [2]),
        ("cvat_yolo/obj_train_data", [2]),
        ("cvat_ultralytics/train.txt", [2]),
        ("cvat_ultralytics/images/train", [2]),
        ("label_studio_yolo", [3, 3, 0]),
        ("label_studio_obb", [3, 3, 0]),
        ("roboflow_yolo/train", [2]),
        ("roboflow_yolo/train/images", [2]),
    ],
)
def test_yolo_exports_load_with_their_class_names(source, counts):
    assert counts_of_right_boxes(YoloDataset, EXPORTS / source) == counts


@pytest.mark.filterwarnings("ignore:In the labels")
def test_taking_all_of_cvats_subsets_is_warned_of():
    with pytest.warns(UserWarning, match="obj_train_data, obj_valid_data"):
        assert len(YoloDataset(EXPORTS / "cvat_yolo", SIZE)) == 2
