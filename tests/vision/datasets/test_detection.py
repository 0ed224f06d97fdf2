import numpy as np
import pytest

from shmring.vision import MixUp, Mosaic, RandomAffine, YoloDataset, YoloTargets
from tests.vision.pictures import filled, save

pytestmark = pytest.mark.rest

ANCHORS = np.reshape(
    [6, 8, 10, 16, 18, 12, 20, 36, 38, 26, 36, 60, 70, 55, 90, 99, 120, 110], (3, 3, 2)
)


def one_image(tmp_path, boxes, size=128, **options):
    save(tmp_path / "a.png", np.zeros((128, 128, 3), np.uint8))
    (tmp_path / "list.txt").write_text("a.png " + " ".join(boxes))
    return YoloDataset(tmp_path / "list.txt", size, **options)


def test_a_sample_is_padded_and_counted(painted):
    sample = YoloDataset(painted, (64, 96))[1]
    assert list(sample) == ["image", "boxes", "classes", "count"]
    assert sample["image"].shape == (64, 96, 3) and sample["count"] == 2
    assert sample["classes"].tolist() == [0, 1, -1]
    assert sample["boxes"].dtype == np.float32 and not sample["boxes"][2].any()


def test_no_box_is_dropped_for_room_or_for_being_small(tmp_path):
    crowd = ["60,60,61,61,0"] * 400
    assert filled(one_image(tmp_path, crowd, size=32))["count"] == 400
    mixed = one_image(tmp_path, crowd, transforms=[Mosaic(scale=0.25), MixUp(1)])
    assert filled(mixed)["count"] == mixed.max_boxes == 3200
    with pytest.raises(ValueError, match="may have 400"):
        one_image(tmp_path, crowd, max_boxes=150)


def test_a_list_of_sizes_gives_one_size_per_batch(painted):
    dataset = YoloDataset(painted, [32, 64, (32, 96)], targets=YoloTargets())
    samples = [filled(dataset, seed=seed) for seed in range(20)]
    shapes = {(sample["image"].shape[:2], sample["target_16"].shape) for sample in samples}
    assert shapes == {((32, 32), (2, 2, 3, 8)), ((64, 64), (4, 4, 3, 8)), ((32, 96), (2, 6, 3, 8))}
    np.random.seed(0)
    batches = [{s["image"].shape for s in dataset.__getitems__(range(4))} for _ in range(12)]
    assert all(len(batch) == 1 for batch in batches) and len(set.union(*batches)) == 3


def test_a_target_holds_box_objectness_and_smoothed_class(tmp_path):
    targets = YoloTargets(ANCHORS, iou_threshold=0.9, label_smoothing=0.2)
    sample = filled(one_image(tmp_path, ["70,11,106,37,1"], targets=targets, classes=4))
    expected = [88, 24, 36, 26, 1, 0.05, 0.85, 0.05, 0.05]
    assert sample["target_16"][1, 5, 1].tolist() == pytest.approx(expected)
    assert sample["boxes_16"].tolist() == [expected[:4]]
    assert [np.count_nonzero(sample[f"target_{stride}"]) for stride in (8, 16, 32)] == [0, 9, 0]


def test_a_box_that_no_anchor_fits_goes_to_the_best(tmp_path):
    sample = filled(one_image(tmp_path, ["126,126,128,128,0"], targets=YoloTargets(ANCHORS)))
    assert np.argwhere(sample["target_8"][..., 4]).tolist() == [[15, 15, 0]]
    assert not sample["target_16"].any() and not sample["target_32"].any()


def iou(box, x, y, width, height):
    across = min(box[2], x + width / 2) - max(box[0], x - width / 2)
    down = min(box[3], y + height / 2) - max(box[1], y - height / 2)
    shared = max(across, 0) * max(down, 0)
    return shared / ((box[2] - box[0]) * (box[3] - box[1]) + width * height - shared)


def test_targets_equal_those_of_a_plain_loop(painted):
    steps, strides = [Mosaic(), RandomAffine(scale=0.5)], (8, 16, 32)
    dataset = YoloDataset(painted, (128, 160), steps, targets=YoloTargets(ANCHORS))
    for seed in range(20):
        sample = filled(dataset, seed % 8, seed)
        grids = [np.zeros_like(sample[f"target_{stride}"]) for stride in strides]
        lists = [[], [], []]
        for box, label in zip(sample["boxes"][: sample["count"]], sample["classes"], strict=False):
            box = box.astype(float)
            xywh = [*(box[:2] + box[2:]) / 2, *(box[2:] - box[:2])]
            scores = {}
            for level, stride in enumerate(strides):
                x, y = int(xywh[0] / stride), int(xywh[1] / stride)
                for anchor, sides in enumerate(ANCHORS[level]):
                    centre = (x + 0.5) * stride, (y + 0.5) * stride
                    scores[level, y, x, anchor] = iou(box, *centre, *sides)
            chosen = [key for key in scores if scores[key] > 0.3] or [max(scores, key=scores.get)]
            for level, *place in chosen:
                grids[level][tuple(place)] = [*xywh, 1, *np.eye(3)[label]]
            for level in {key[0] for key in chosen}:
                lists[level].append(xywh)
        for stride, grid, listed in zip(strides, grids, lists, strict=True):
            assert np.allclose(sample[f"target_{stride}"], grid, atol=1e-3)
            padding = [[0] * 4] * (dataset.max_boxes - len(listed))
            assert np.allclose(sample[f"boxes_{stride}"], listed + padding, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: YoloDataset(root, [64, 100], targets=YoloTargets()), "multiples of 32"),
        (lambda root: YoloDataset(root, []), "empty"),
        (lambda root: YoloTargets([(1, 2)] * 4), "equally many"),
        (lambda root: YoloTargets(ANCHORS[::-1]), "order of the strides"),
    ],
)
def test_wrong_settings_are_refused(painted, make, message):
    with pytest.raises(ValueError, match=message):
        make(painted)
