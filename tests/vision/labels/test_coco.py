import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from shmring.vision import CocoDataset, HorizontalFlip, LabelError, Mosaic, YoloDataset
from tests.vision.pictures import difference, filled, paint_bounds, save

pytestmark = pytest.mark.rest


def as_coco(folder):
    """The same boxes as the YOLO labels, with ids that have gaps, as COCO's do."""
    yolo, images, annotations = YoloDataset(folder, 32), [], []
    for index in range(len(yolo)):
        width, height = Image.open(yolo.path(index)).size
        name = yolo.path(index).rpartition("/images/")[2]
        images.append({"id": 100 - index, "file_name": name, "width": width, "height": height})
        for x1, y1, x2, y2, label in yolo._canvas(index).targets[0].rows.tolist():
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": 1 + 2 * int(label)}
            annotations.append({**box, "image_id": 100 - index, "iscrowd": 0})
    categories = [{"id": 1 + 2 * n, "name": f"c{n}"} for n in reversed(range(len(yolo.classes)))]
    return {"images": images, "annotations": annotations, "categories": categories}


def load(content, folder, tmp_path, steps=(), encoding="utf-8", **options):
    (tmp_path / "a.json").write_text(json.dumps(content), encoding)
    return CocoDataset(tmp_path / "a.json", folder / "images", 64, steps, **options)


def assert_as_yolo(folder, tmp_path, encoding="utf-8"):
    content, steps = as_coco(folder), [HorizontalFlip(), Mosaic(0.5)]
    content["annotations"].append({**content["annotations"][0], "iscrowd": 1})
    coco = load(content, folder, tmp_path, steps, encoding, crowds=False)
    yolo = YoloDataset(folder, 64, steps)
    assert coco.spec == yolo.spec and coco.classes[:2] == ["c0", "c1"]
    assert coco.category_ids[:2] == [1, 3] and coco.image_ids[:2].tolist() == [100, 99]
    for index in range(len(yolo)):
        found, wanted = filled(coco, index, index), filled(yolo, index, index)
        assert all(np.allclose(found[name], wanted[name], atol=1e-4) for name in wanted)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_samples_are_those_of_the_same_yolo_labels(painted, tmp_path, encoding):
    assert_as_yolo(painted, tmp_path, encoding)


def test_real_coco_images_too(samples, tmp_path):
    assert_as_yolo(samples / "coco", tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "problem"),
    [
        ("annotations", {"image_id": 5}, r"annotations\[1\] has image_id 5, which"),
        ("annotations", {"category_id": 2}, "has category_id 2, which"),
        ("annotations", {"bbox": [0.1, 0.1, 0.5, 0.5]}, "looks normalised"),
        ("annotations", {"bbox": [1, 1, -5, 5]}, "not x, y, width, height"),
        ("annotations", {"bbox": [1, 2]}, r"annotations\[1\] is wrong"),
        ("images", {"id": 100}, r"images\[1\] repeats the id 100"),
        ("images", {"width": 0}, "has no size"),
        ("images", {"width": None, "file_name": "gone.png"}, "gone.png, which has no size"),
        ("categories", {"name": None}, r"categories\[1\] has no 'name'"),
        ("categories", {"id": 5}, r"categories\[1\] repeats the id 5"),
    ],
)
def test_a_wrong_entry_is_named(painted, tmp_path, part, change, problem):
    content = as_coco(painted)
    content[part][1].update(change)
    with pytest.raises(LabelError, match=problem):
        load(content, painted, tmp_path)


def test_other_files_a_wrong_folder_and_a_turned_image_are_errors(painted, tmp_path):
    content = as_coco(painted)
    for other in ([{"image_id": 1, "score": 0.5}], {**content, "annotations": [{"caption": ""}]}):
        with pytest.raises(LabelError, match="Is this COCO's format"):
            load(other, painted, tmp_path)
    with pytest.raises(LabelError, match="Pass the folder"):
        load(content, tmp_path, tmp_path)
    content["annotations"][0]["bbox"][2] = 0
    content["images"][0]["width"] *= 2
    with pytest.warns(UserWarning, match="1 boxes have no area"):
        dataset = load(content, painted, tmp_path)
    with pytest.raises(LabelError, match="its boxes do not fit"):
        dataset[0]


@pytest.mark.parametrize(
    ("misread", "cause"),
    [
        (lambda *bbox: [80, 80, 100, 100], "Is it x1, y1, x2, y2"),
        (lambda *bbox: [4 * value for value in bbox], "of the 15 boxes.*another size"),
    ],
)
def test_a_file_whose_boxes_mostly_overhang_is_refused(painted, tmp_path, misread, cause):
    content = as_coco(painted)
    for annotation in content["annotations"]:
        annotation["bbox"] = misread(*annotation["bbox"])
    with pytest.raises(LabelError, match=cause):
        load(content, painted, tmp_path)


def test_a_few_overhanging_boxes_that_could_be_corners_raise_that_doubt(painted, tmp_path):
    content = as_coco(painted)
    for annotation in content["annotations"]:
        annotation["bbox"] = [5, 5, 30, 30]
    content["annotations"][0]["bbox"] = [90, 90, 150, 150]
    with pytest.warns(UserWarning, match="would fit its image as x1, y1, x2, y2"):
        load(content, painted, tmp_path)


def test_one_warning_tells_all_that_was_clipped_or_left_out(painted, tmp_path):
    content = as_coco(painted)
    changes = [{"bbox": [-20, 5, 30, 9]}, {"bbox": [9, 9, 9, 300]}, {"bbox": [300, 9, 9, 9]}]
    for annotation, change in zip(content["annotations"], [*changes, {"iscrowd": 1}], strict=False):
        annotation.update(change)
    with pytest.warns(UserWarning) as caught:
        dataset = load(content, painted, tmp_path)
    (warning,) = caught
    assert warning.filename == __file__
    for part in ("2 boxes reach past", "1 boxes have no area", "1 regions with iscrowd are left"):
        assert part in str(warning.message)
    assert dataset._canvas(0).targets[0].rows[0].tolist() == pytest.approx([0, 5, 10, 14, 0])


def test_a_file_of_crowds_alone_names_the_cure(painted, tmp_path):
    content = as_coco(painted)
    for annotation in content["annotations"]:
        annotation["iscrowd"] = 1
    with pytest.raises(LabelError, match=r"(?s)has no boxes.*crowds=True"):
        load(content, painted, tmp_path)
    assert load(content, painted, tmp_path, crowds=True)[2]["count"] == 3


@pytest.mark.parametrize(
    "change",
    [
        {"attributes": {"rotation": 45.0}, "segmentation": [[0, 0, 9, 9, 0, 9]]},
        {"attributes": {"rotation": "left"}},
        {"attributes": [3, 4]},
    ],
)
def test_only_a_plain_box_is_turned_by_cvats_rotation(painted, tmp_path, change):
    content = as_coco(painted)
    wanted = load(content, painted, tmp_path)[0]["boxes"]
    content["annotations"][0].update(change)
    assert np.array_equal(load(content, painted, tmp_path)[0]["boxes"], wanted)


def one_turned_image(folder, tag, size, drawn_on, states_size=True):
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[4:20, 8:30, 0] = 255
    (exif := Image.Exif())[274] = tag
    image = Image.open(save(folder / "images/a.png", pixels, exif=exif))
    shown = ImageOps.exif_transpose(image) if drawn_on == "upright" else image
    x1, y1, x2, y2 = paint_bounds(np.asarray(shown), 0).tolist()
    sides = {"width": shown.width, "height": shown.height} if states_size else {}
    return {
        "images": [{"id": 1, "file_name": "a.png", **sides}],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}],
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("states_size", [True, False])
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_boxes_stay_on_their_object_under_exif(tmp_path, tag, drawn_on, states_size):
    content = one_turned_image(tmp_path, tag, (48, 64), drawn_on, states_size)
    sample = load(content, tmp_path, tmp_path, orientation=drawn_on)[0]
    assert difference(sample["boxes"][0], paint_bounds(sample["image"], 0)).max() < 0.01


@pytest.mark.parametrize(("tag", "size"), [(2, (48, 64)), (3, (48, 64)), (6, (64, 64))])
def test_an_orientation_that_the_size_does_not_show_is_warned_of(tmp_path, tag, size):
    with pytest.warns(UserWarning, match='1 images have an EXIF.*orientation="stored"'):
        load(one_turned_image(tmp_path, tag, size, "stored"), tmp_path, tmp_path)


@pytest.mark.filterwarnings("error")
def test_one_that_it_shows_is_read_or_refused(tmp_path):
    assert load(one_turned_image(tmp_path, 6, (48, 64), "upright"), tmp_path, tmp_path)[0]["count"]
    with pytest.raises(LabelError, match='pass orientation="stored"'):
        load(one_turned_image(tmp_path, 6, (48, 64), "stored"), tmp_path, tmp_path)[0]
