import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from shmring import RingLoader
from shmring.vision import (
    Depth,
    Images,
    Keypoints,
    Mask,
    Normalize,
    Resize,
    SegmentationFolder,
    YoloDataset,
    preview,
    read_image,
)
from tests.vision.pictures import difference, photograph, save

pytestmark = pytest.mark.rest

ROOT = Path(__file__).parents[2]
IMAGES = np.stack([photograph(160, 200, seed) for seed in range(5)])


def test_the_sheet_shows_each_image_in_rgb_with_its_label(tmp_path):
    sheet = read_image(preview([(IMAGES, np.arange(5))], tmp_path / "new" / "é.png", limit=4))
    assert sheet.shape == (2 * 182 + 4, 2 * 204 + 4, 3)
    assert (sheet[4:164, 4:204] == IMAGES[0]).all() and (sheet[186:346, 208:408] == IMAGES[3]).all()
    named = read_image(
        preview([(IMAGES, np.arange(5))], tmp_path / "b.png", limit=4, classes=["cat"])
    )
    ys, xs = np.nonzero((sheet != named).any(axis=2))
    assert ys.min() >= 164 and ys.max() < 182 and xs.max() < 204


def test_only_the_counted_boxes_are_drawn(tmp_path):
    batch = {
        "image": np.zeros((1, 160, 160, 3), np.uint8),
        "boxes": np.float32([[[40, 50, 100, 120], [120, 130, 150, 150]]]),
        "classes": np.array([[1, -1]]),
        "count": np.array([1]),
    }
    tile = read_image(preview([batch], tmp_path / "a.png"))[4:164, 4:164].any(axis=2)
    assert tile[50:120, 40].all() and tile[119, 40:100].all()
    assert not tile[55:115, 45:95].any() and not tile[125:].any()


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: Normalize()(torch.from_numpy(images)),
        lambda images: Normalize(0, 1, dtype="bfloat16")(torch.from_numpy(images)),
        lambda images: {"pixel_values": images.transpose(0, 3, 1, 2), "labels": ["x"] * 5},
    ],
)
def test_converted_batches_are_shown_as_pictures(tmp_path, convert):
    sheet = read_image(preview([convert(IMAGES)], tmp_path / "a.png"))
    assert difference(sheet[4:164, 4:204], IMAGES[0]).mean() < 15


class OneBatch(list):
    """A loader whose dataset states its `fields`."""

    def __init__(self, batch, fields):
        super().__init__([batch])
        self.dataset = SimpleNamespace(_field_reader=fields and SimpleNamespace(fields=fields))


GREY = np.full((1, 160, 160, 3), 100, np.uint8)


def panels(folder, batch, fields=None, **options):
    """The first tile's panels, each 160 x 160 above its text."""
    sheet = read_image(preview(OneBatch(batch, fields), folder / "a.png", limit=1, **options))
    return np.hsplit(sheet[4:-4, 4:-4], sheet.shape[1] // 160)


def colors_in(region):
    return set(map(tuple, region.reshape(-1, 3).tolist()))


def stripes(values, dtype):
    """A batch of one map, with four bands of 40 columns."""
    return np.broadcast_to(np.array(values, dtype).repeat(40), (1, 160, 160)).copy()


def stripe_colors(panel):
    return [colors_in(band) for band in np.hsplit(panel[:160], 4)]


CHECKERED = {(0, 0, 0), (255, 255, 255)}


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("dtype", "fill", "other"), [("uint8", 255, 2), ("uint16", 65535, 255), ("int64", -100, 255)]
)
def test_a_mask_shows_each_class_in_a_colour_and_its_fill_checkered(
    tmp_path, convert, dtype, fill, other
):
    batch = {"image": GREY, "label": convert(stripes([0, 1, other, fill], dtype))}
    image, mask = panels(tmp_path, batch, {"label": Mask(fill)})
    background, first, second, filled = stripe_colors(mask)
    assert np.array_equal(image[:160], GREY[0]) and (image[160:] == 32).all()
    assert background == {(100, 100, 100)} and filled == CHECKERED
    assert len(first) == len(second) == 1 and len(background | first | second) == 3
    named = panels(tmp_path, batch, {"label": Mask(fill)}, classes=["sky", "cat"])[1]
    assert np.array_equal(named[:160], mask[:160]) and not np.array_equal(named, mask)


@pytest.mark.parametrize(
    ("kind", "values"),
    [(Mask(), stripes([0, 1, 2, 255], np.uint8)), (Depth(), stripes([0, 1, 2, np.nan], float))],
)
def test_a_label_of_the_images_size_is_a_map_even_if_no_dataset_says_so(tmp_path, kind, values):
    batch = (Normalize()(IMAGES[:1, :, :160]), values)
    guessed = panels(tmp_path, batch)
    assert len(guessed) == 2 and np.array_equal(guessed, panels(tmp_path, batch, {1: kind}))


@pytest.mark.parametrize("fill", [0, -1])
def test_depth_tells_holes_and_nan_apart_and_neither_stretches_its_range(tmp_path, fill):
    def drawn(*values, dtype=np.float32):
        batch = {"image": GREY, "z": stripes(values, dtype)}
        return stripe_colors(panels(tmp_path, batch, {"z": Depth(fill)})[1])

    near, far, hole, unknown = drawn(50, 51, fill, np.nan)
    assert (near, far) == ({(68, 1, 84)}, {(253, 231, 37)})  # The ends of viridis.
    assert hole == CHECKERED and unknown == {(255, 0, 0)}
    assert drawn(-30000, 30000, fill, 30000, dtype=np.int16) == [near, far, hole, far]
    assert drawn(fill, np.inf, np.nan, fill) == [hole, unknown, unknown, hole]
    assert drawn(7, 7, 7, 7) == [near] * 4


def test_each_instance_has_the_colour_of_its_box(tmp_path):
    batch = {
        "image": GREY * 0,
        "boxes": np.float32([[[40, 0, 80, 160], [120, 0, 160, 160], [0, 0, 0, 0]]]),
        "classes": np.array([[1, 1, -1]]),
        "count": np.array([2]),
    }
    image, instances = panels(tmp_path, {**batch, "masks": stripes([0, 1, 0, 2], np.uint8)})
    assert np.array_equal(image, panels(tmp_path, batch)[0])
    for left in (40, 120):
        assert np.allclose(instances[80, left + 20], instances[80, left] * 0.6, atol=1)
    assert (instances[80, 60] != instances[80, 140]).any() and not instances[80, 100].any()


@pytest.mark.parametrize(("key", "shape"), [("keypoints", (1, 2, 2, 3)), ("joints", (1, 4, 3))])
def test_only_visible_keypoints_are_drawn_where_they_are(tmp_path, key, shape):
    points = np.float32([[15, 10, 2], [60, 70, 1], [40, 40, 0], [np.nan, 5, 2]]).reshape(shape)
    [image] = panels(tmp_path, {"image": GREY[:, :80, :80], key: points}, {"joints": Keypoints()})
    drawn = (image[:160] != 100).any(axis=2)
    assert drawn[20, 30] and drawn[140, 120] and (image[20, 30] != image[140, 120]).any()
    drawn[14:27, 24:37] = drawn[134:147, 114:127] = False
    assert not drawn.any()


def test_a_caption_is_wrapped_under_its_image_and_tokens_are_left_out(tmp_path):
    def text_under(caption):
        batch = {"image": GREY, "txt": [caption], "ids": np.ones((1, 77), int)}
        [image] = panels(tmp_path, batch, {"txt": None, "ids": len})
        assert np.array_equal(image[:160], GREY[0])
        return image[178:]

    def lines_used(caption):
        return [(line != 32).any() for line in np.vsplit(text_under(caption), 3)]

    assert lines_used("") == [False] * 3 and lines_used("a cat") == [True, False, False]
    assert lines_used("a cat on a mat\n" * 10**5) == lines_used("é\udc80猫" * 99) == [True] * 3
    assert np.array_equal(text_under(b"a cat"), text_under("a cat"))


def test_fields_of_other_forms_are_passed_over(tmp_path):
    odd = {"masks": np.ones((1, 2, 160, 160), bool), "keypoints": np.ones((1, 17, 2))}
    assert np.array_equal(panels(tmp_path, {"image": GREY, **odd}), panels(tmp_path, GREY))


def test_a_detection_datasets_masks_are_drawn(tmp_path):
    save(tmp_path / "images" / "a.png", GREY[0])
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "a.txt").write_text("0 0.25 0.25 0.75 0.25 0.25 0.75")
    dataset = YoloDataset(tmp_path, 160, classes=1, masks=True)
    with RingLoader(dataset, 1, num_workers=0) as loader:
        triangle = read_image(preview(loader, tmp_path / "b.png"))[4:164, 164:324]
    assert (triangle[60, 60] != 100).any() and (triangle[100, 100] == 100).all()


def test_our_datasets_tell_what_their_fields_are(tmp_path):
    mask, depth = stripes([0, 1, 2, 9], np.uint8), stripes([1, 2, 3, 0], np.float32)
    batch = {"image": GREY, "seg": mask, "z": depth, "xy": np.float32([[[9, 9, 2]]]), "txt": ["a"]}
    fields = {"seg": Mask(9), "z": Depth(), "xy": Keypoints(), "txt": None}
    samples = [{key: values[0] for key, values in batch.items()}]
    save(tmp_path / "images" / "a.png", GREY[0])
    (tmp_path / "masks").mkdir()
    cv2.imwrite(str(tmp_path / "masks" / "a.png"), mask[0])
    folder = SegmentationFolder(
        tmp_path / "images", tmp_path / "masks", [Resize((160, 160))], fill=9
    )
    for dataset, expected in (
        (Images(samples, [Resize((160, 160))], image="image", fields=fields), (batch, fields)),
        (folder, ((GREY, mask), {1: Mask(9)})),
    ):
        with RingLoader(dataset, 1, num_workers=1) as loader:
            sheet = read_image(preview(loader, tmp_path / "b.png"))
        assert np.array_equal(sheet[4:-4, 4:-4], np.hstack(panels(tmp_path, *expected)))


@pytest.mark.parametrize(
    ("loader", "name", "message"),
    [
        ([IMAGES], "a.txt", "suffix"),
        ([], "a.png", "no batch"),
        ([(np.zeros((8, 2048), np.int64),)], "a.png", r"shape \(8, 2048\)"),
        ([{"tokens": IMAGES}], "a.png", "tokens"),
    ],
)
def test_what_cannot_be_shown_is_an_error(tmp_path, loader, name, message):
    with pytest.raises(ValueError, match=message):
        preview(loader, tmp_path / name)


# IPython's shell takes over much of its process, so it gets one of its own.
NOTEBOOK = """
import base64, sys
from IPython.core.interactiveshell import InteractiveShell
from IPython.terminal.interactiveshell import TerminalInteractiveShell
from IPython.utils.capture import capture_output

shell = globals()[sys.argv[1]].instance()
shell.run_cell("import numpy as np; from shmring.vision import preview")
shell.run_cell("loader = [(np.load('images.npy'), np.arange(5))]")
with capture_output() as cell:
    result = shell.run_cell(sys.argv[2])
result.raise_error()
for number, output in enumerate(cell.outputs):
    with open(f"shown-{number}.png", "wb") as file:
        file.write(base64.b64decode(output.data["image/png"]))
"""


def run_cell(folder, shell, cell):
    np.save(folder / "images.npy", IMAGES)
    environment = {**os.environ, "IPYTHONDIR": str(folder), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", NOTEBOOK, shell, cell]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_without_a_path_a_notebook_shows_each_sheet_once_wherever_the_call_stands(tmp_path):
    cell = "for limit in [2]:\n    preview(loader, limit=limit)\npreview(loader, limit=4)"
    done = run_cell(tmp_path, "InteractiveShell", cell)
    assert done.returncode == 0, done.stderr
    shown = sorted(tmp_path.glob("*.png"))
    for limit, file in zip((2, 4), shown, strict=True):
        saved = preview([(IMAGES, np.arange(5))], tmp_path / "saved.png", limit=limit)
        assert np.array_equal(read_image(file), read_image(saved))


def test_without_a_path_or_a_notebook_the_error_asks_for_a_path_and_takes_no_batch(tmp_path):
    batches = iter([IMAGES])
    with pytest.raises(ValueError, match="Give it a file"):
        preview(batches)
    assert len(list(batches)) == 1
    done = run_cell(tmp_path, "TerminalInteractiveShell", "preview(loader)")
    assert "ValueError: preview has no notebook" in done.stderr
