import shutil
import sys

import numpy as np
import pytest

from shmring.vision import LabelError, YoloDataset
from tests.vision.pictures import filled, save

pytestmark = pytest.mark.rest

IMAGE = np.zeros((100, 200, 3), np.uint8)
CLEAN = "1 0.5 0.5 0.2 0.4\n0 0.5 0.25 1.0 0.5\n"
EXPECTED = [[80, 30, 120, 70, 1], [0, 0, 200, 50, 0]]


def boxes(source, index=0, **options):
    sample = filled(YoloDataset(source, (100, 200), **options), index)
    rows = np.column_stack([sample["boxes"], sample["classes"]])
    return rows[: sample["count"]].round(3).tolist()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture
def root(tmp_path):
    save(tmp_path / "images/a b.1.png", IMAGE)
    write(tmp_path / "labels/a b.1.txt", CLEAN)
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        *(CLEAN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le")),
        CLEAN.replace(" ", "\t"),
        "\n" + CLEAN.replace("\n", "  \n \n"),
        "# class x y w h\n" + CLEAN.replace("\n", " # sûr\n"),
        CLEAN.replace("1 0.5", "1.000e+00 5e-1"),
        CLEAN.replace("1.0 ", "1.0004 "),
        CLEAN.replace("0.5 0.5 0.2 0.4", "0.4 0.5 0.5 0.3 0.6 0.6 0.45 0.7"),
    ],
)
def test_labels_as_people_save_them_read_as_clean_ones(root, content):
    write(root / "labels/a b.1.txt", content)
    assert boxes(root) == EXPECTED


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 100 50 20 40", "pixel coordinates"),
        ("2 0.5 0.5 0.1 0.1", r"class 2 is out of range.*classes\.txt gives 2.*counted from 1"),
        ("-1 0.5 0.5 0.1 0.1", "whole number"),
        ("0.5 0.5 0.1 0.1 1", "another order"),
        ("cat 0.5 0.5 0.1 0.1", "class's number"),
        ("0 0,5 0,5 0,1 0,1", "with a point"),
        ("0 0.5 0.5 0.1", "4 values"),
        ("0 0.5 0.5 0.1 0.1 0.93", "confidence"),
        ("0 0.5 0.5 -0.01 0.1", "negative"),
        ("0 0.5 nan 0.1 0.1", "not a number"),
    ],
)
def test_a_wrong_label_is_an_error_with_file_line_and_cause(root, line, cause):
    write(root / "classes.txt", "cat\ndog\n")
    write(root / "labels/a b.1.txt", f"{CLEAN}\n{line}\n")
    with pytest.raises(LabelError, match=rf"a b\.1\.txt, line 4: .*{cause}"):
        YoloDataset(root, 64)


def test_an_empty_or_missing_label_file_is_background(root):
    save(root / "images/b.png", IMAGE)
    save(root / "images/c.png", IMAGE)
    write(root / "labels/b.txt", "")
    assert [boxes(root, index) for index in range(3)] == [EXPECTED, [], []]


def test_no_labels_at_all_is_an_error_saying_where_they_belong(root):
    (root / "labels").rename(root / "annotations")
    with pytest.raises(LabelError, match=r"No labels.*labels/a b\.1\.txt"):
        YoloDataset(root, 64)


def test_what_is_left_out_is_told(root):
    write(root / "labels/a b.1.txt", CLEAN + "0 0.5 0.5 0 0.1\n")
    with pytest.warns(UserWarning, match="no area.*line 3"):
        assert boxes(root) == EXPECTED
    write(root / "labels/a b.1.txt", CLEAN)
    save(root / "images/B.png", IMAGE)
    write(root / "labels/b.txt", CLEAN)
    with pytest.warns(UserWarning, match=r"B\.png.*b\.txt"):
        YoloDataset(root, 64)


@pytest.mark.parametrize(
    ("image", "label", "source"),
    [
        ("images/train/a.png", "labels/train/a.txt", "images/train"),
        ("images/train/a.png", "labels/train/a.txt", ""),
        ("train/images/a.png", "train/labels/a.txt", "train"),
        ("images/set/images/a.PNG", "images/set/labels/a.TXT", "images/set"),
        ("JPEGImages/a.png", "labels/a.txt", ""),
        ("obj/a.png", "obj/a.txt", "obj"),
    ],
)
def test_the_usual_layouts_are_found_by_folder_and_by_list(tmp_path, image, label, source):
    save(tmp_path / image, IMAGE)
    write(tmp_path / label, CLEAN)
    assert boxes(tmp_path / source) == EXPECTED
    windows = "# train\r\n.\\" + image.replace("/", "\\") + " \r\n\r\n"
    assert boxes(write(tmp_path / "train.txt", windows.encode("utf-16"))) == EXPECTED
    assert boxes(write(tmp_path / "data/train.txt", image)) == EXPECTED
    assert boxes(write(tmp_path / "x/y/train.txt", image), root=tmp_path) == EXPECTED


def test_taking_training_and_validation_together_is_warned_of(tmp_path):
    for split in ("train2017", "val2017"):
        save(tmp_path / "images" / split / "a.png", IMAGE)
        write(tmp_path / "labels" / split / "a.txt", CLEAN)
    with pytest.warns(UserWarning, match="train2017, val2017"):
        assert len(YoloDataset(tmp_path, 64)) == 2


def test_classes_come_from_the_argument_a_names_file_or_the_labels(root):
    assert YoloDataset(root, 64).classes == ["0", "1"]
    write(root / "obj.names", "cat\r\nhot dog\r\neel\r\n\r\n".encode("utf-8-sig"))
    assert YoloDataset(root / "images", 64).classes == ["cat", "hot dog", "eel"]
    assert len(YoloDataset(root, 64, classes=80).classes) == 80
    with pytest.raises(LabelError, match="class 1 is out of range"):
        YoloDataset(root, 64, classes=["cat"])


@pytest.mark.parametrize(
    "text",
    [
        "images/a b.1.png 80,30,120,70,1 0,0,200,50,0",
        "images\\a b.1.png\t80.0,30,120,70,1.000e+00\t-1,0,201,50,0  # checked",
        "images/a b.1.png 80, 30, 120, 70, 1 0, 0, 200, 50, 0",
    ],
)
def test_the_one_line_form_holds_pixels(root, text):
    shutil.rmtree(root / "labels")
    source = write(root / "train.txt", f"{text}\nimages/a b.1.png\n")
    assert [boxes(source, 0), boxes(source, 1)] == [EXPECTED, []]


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ("0.1,0.1,0.5,0.5,0", "normalised"),
        ("80,30,40,40,0", "width,height"),
        ("80,30,120,70", "4 values"),
        ("80,30,120,70,cat", "not a number"),
        ("80,30,400,70,0", "200 wide and 100 high"),
        ("80 30 120 70 0", "not named like an image"),
    ],
)
def test_a_wrong_box_in_the_one_line_form_is_an_error(root, box, cause):
    source = write(root / "train.txt", f"images/a b.1.png 1,1,9,9,0\nimages/a b.1.png {box}\n")
    with pytest.raises(LabelError, match=rf"train\.txt, line 2: .*{cause}"):
        YoloDataset(source, 64)


def test_real_polygons_give_the_real_boxes(samples, tmp_path):
    coco = YoloDataset(samples / "coco", 64)
    assert len(coco) == 32 and coco.classes[0] == "person"
    (tmp_path / "images").symlink_to(samples / "coco/images")
    (tmp_path / "labels").symlink_to(samples / "coco/polygons")
    polygons, compared = YoloDataset(tmp_path, 64), 0
    for index in range(32):
        ours, theirs = polygons[index], coco[index]
        # An object in several parts has a polygon for each.
        if (count := ours["count"]) == theirs["count"] > 0:
            distances = np.abs(ours["boxes"][:count, None] - theirs["boxes"][:count]).max(axis=2)
            assert np.median(distances.min(axis=1)) < 0.3
            compared += 1
    assert compared >= 15


def test_a_folder_called_images_may_lie_within_images(root):
    save(root / "images/site/images/a.png", IMAGE)
    write(root / "labels/site/images/a.txt", CLEAN)
    assert boxes(root, 1) == EXPECTED


@pytest.mark.parametrize("source", ["", "train.txt"])
@pytest.mark.parametrize(
    "label",
    [
        "labels/site/B.txt",
        "labels/site/b.png.txt",
        "labels/site/b.Txt",
        "labels/Site/b.txt",
        "labels/b.txt",
        "images/site/b .txt",
        "images/site/b.xml",
    ],
)
def test_a_label_file_that_misses_its_image_is_told(root, source, label):
    save(root / "images/site/b.png", IMAGE)
    write(root / label, CLEAN)
    write(root / "train.txt", "images/a b.1.png\nimages/site/b.png\n")
    with pytest.warns(UserWarning, match=rf"b\.png have no label file.*{label} are not read"):
        YoloDataset(root / source, 64)


@pytest.mark.parametrize("label", ["labels/gone.txt", "images/a b.1.txt"])
def test_labels_without_an_image_or_beside_other_labels_are_told(root, label):
    write(root / label, "0 0.1 0.1 0.1 0.1")
    with pytest.warns(UserWarning, match=f"{label} are not read"):
        assert boxes(root) == EXPECTED


def test_label_files_beside_a_list_with_its_own_boxes_are_told(root):
    save(root / "images/b.png", IMAGE)
    with pytest.warns(UserWarning, match=r"a b\.1\.txt are not read"):
        YoloDataset(write(root / "train.txt", "images/b.png 1,1,9,9,0\nimages/a b.1.png"), 64)


def test_a_broken_link_is_not_background(root):
    save(root / "images/b.png", IMAGE)
    (root / "labels/b.txt").symlink_to("gone")
    with pytest.raises(LabelError, match="broken link"):
        YoloDataset(root, 64)


@pytest.mark.filterwarnings("error")
def test_other_splits_copies_and_notes_give_no_warning(root):
    for name in ("background", "validation"):
        save(root / f"images/{name}.png", IMAGE)
    write(root / "labels/validation.txt", CLEAN)
    write(root / "images/a b.1.txt", CLEAN)
    write(root / "labels/README.txt", "2 classes, labelled in 2024")
    assert len(YoloDataset(root, 64)) == 3
    source = write(root / "train.txt", "images/a b.1.png\nimages/background.png")
    assert len(YoloDataset(source, 64)) == 2


@pytest.mark.parametrize("points", ["0.45 0.4 2", "0.45 0.4 2 0 0 0", "0.45 0.4 1 0.55 0.6 1"])
def test_pose_rows_with_visibility_give_their_box(root, points):
    write(root / "labels/a b.1.txt", f"1 0.5 0.5 0.2 0.4 {points}")
    assert boxes(root) == EXPECTED[:1]


@pytest.mark.parametrize("points", ["0.45 0.4", "0.45 0.4 0.55 0.6", "0.45 0.4 0 0 0.5 0.65"])
def test_pose_rows_without_visibility_give_their_box_and_a_warning(root, points):
    write(root / "labels/a b.1.txt", f"1 0.5 0.5 0.2 0.4 {points}")
    with pytest.warns(UserWarning, match="keypoints"):
        assert boxes(root) == EXPECTED[:1]


@pytest.mark.filterwarnings("error")
def test_four_cornered_polygons_are_not_taken_for_poses(root):
    corners = np.random.default_rng(0).uniform(0.2, 0.6, (30, 2))
    square = np.array([[0, 0], [0.1, 0], [0.1, 0.1], [0, 0.1]])
    rows = ["0 " + " ".join(map(str, (corner + square).ravel())) for corner in corners]
    write(root / "labels/a b.1.txt", "\n".join(rows))
    assert np.allclose(np.array(boxes(root))[:, :2], corners * (200, 100), atol=0.01)


def test_a_box_too_thin_for_float32_is_left_out(root):
    write(root / "labels/a b.1.txt", CLEAN + "0 0.9 0.9 1e-9 0.2\n")
    with pytest.warns(UserWarning, match="no area.*line 3"):
        assert boxes(root) == EXPECTED


def test_one_warning_tells_of_boxes_that_overhang_or_lie_outside(root):
    rows = ["1 0.5 1 1.2 0.4", "0 -0.1 0.2 0.1 0.2 0.1 0.4", "0 1.3 0.5 0.1 0.1"]
    write(root / "labels/a b.1.txt", "\n".join(rows))
    with pytest.warns(
        UserWarning, match=r"2 boxes reach past.*line 1\.\n- 1 boxes have no"
    ) as caught:
        assert boxes(root) == [[0, 80, 200, 100, 1], [0, 20, 20, 40, 0]]
    assert [warning.filename for warning in caught] == [__file__]
    source = write(root / "train.txt", "images/a b.1.png 150,30,260,70,0")
    with pytest.warns(UserWarning, match="1 boxes reach past"):
        assert boxes(source) == [[150, 30, 200, 70, 0]]


def test_labels_that_mostly_lie_past_the_image_are_refused(root):
    write(root / "labels/a b.1.txt", CLEAN + "0 1.2 0.5 0.6 0.2\n" * 10)
    with pytest.raises(LabelError, match=r"line 3: 1\.2 is past 1.*10 of the 12 boxes"):
        YoloDataset(root, 64)


@pytest.mark.filterwarnings("error")
def test_label_format_or_data_yaml_overrides_the_guess(root):
    write(root / "labels/a b.1.txt", "1 0.5 0.5 0.2 0.4 0.45 0.4")  # It looks like a pose.
    assert boxes(root, label_format="pose") == EXPECTED[:1]
    assert boxes(root, label_format="polygon") == [[40, 40, 100, 50, 1]]
    write(root / "labels/a b.1.txt", "1 0.5 0.5 0.2 0.4 0.9 0.9")  # This does not.
    assert boxes(root, label_format="pose") == EXPECTED[:1] != boxes(root)
    write(root / "data.yaml", "kpt_shape: [1, 2]")
    assert boxes(root) == boxes(root, classes=2) == EXPECTED[:1]
    with pytest.raises(ValueError, match="label_format must be"):
        YoloDataset(root, 64, label_format="obb")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.yaml", "nc: 3\nnames: [no, 007, 'hot dog']"),
        ("data.yaml", "names:\r\n  2: hot dog\r\n  0: no\r\n  1: 007".encode("utf-16")),
        ("_darknet.labels", "no\n007\nhot dog"),
        ("_classes.txt", "no\n007\nhot dog"),
    ],
)
def test_class_names_come_from_an_exports_own_file(root, name, content):
    file = write(root / name, content)
    assert YoloDataset(root, 64).classes == ["no", "007", "hot dog"]
    assert YoloDataset(root, 64, classes=file).classes == ["no", "007", "hot dog"]


@pytest.mark.parametrize("content", ["names: {1: cat, 2: dog}", "names: [cat", "- cat", None])
def test_a_data_yaml_that_cannot_be_read_is_told(root, content, monkeypatch):
    file = write(root / "data.yaml", content or "names: [cat, dog]")
    if content is None:
        monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.warns(UserWarning, match=r"(?s)data\.yaml.*is ignored"):
        assert YoloDataset(root, 64).classes == ["0", "1"]
    with pytest.raises(LabelError, match=r"other\.yaml"):
        YoloDataset(root, 64, classes=file.rename(root / "other.yaml"))
