import os
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from shmring import RingLoader, vision
from shmring.vision import ImageError, LabelError, SegmentationFolder
from tests.vision.pictures import encode, filled, photograph, save

pytestmark = pytest.mark.rest

MASK = np.repeat(np.repeat(np.arange(12, dtype=np.uint8).reshape(3, 4), 16, 0), 16, 1)
GREYS = np.dstack([MASK * 20] * 3)  # A picture of the mask.
PALETTE = np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes()


def with_palette(mask, colours=256):
    picture = Image.fromarray(mask)
    picture.putpalette(PALETTE[: 3 * colours])
    return picture


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def folder_with(root, mask, name="a.png", **options):
    save(root / "images/a.jpg", GREYS)
    write(root / "masks" / name, mask)
    return SegmentationFolder(root / "images", root / "masks", **options)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def by_opencv(suffix, values):
    return cv2.imencode(suffix, values)[1].tobytes()


def agree(image, mask):
    return np.mean(np.abs(image[..., 0] - mask.astype(int) * 20) < 10) > 0.85


BLACK_AND_WHITE = Image.fromarray(MASK % 2)
BLACK_AND_WHITE.putpalette([0, 0, 0, 255, 255, 255])
TWO_PAGES = encode(MASK, "TIFF", save_all=True, append_images=[Image.fromarray(MASK)])
WIDE = MASK.astype(np.uint16) * 5000


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode(MASK, "PNG"), MASK),
        (encode(with_palette(MASK), "PNG"), MASK),
        (encode(with_palette(MASK), "PNG", transparency=0), MASK),
        (encode(with_palette(MASK, 16), "PNG"), MASK),
        (encode(with_palette(MASK % 4, 4), "PNG"), MASK % 4),
        (encode(with_palette(MASK % 2, 2), "PNG"), MASK % 2),
        (encode(MASK > 5, "PNG"), (MASK > 5).astype(np.uint8)),
        (encode(MASK, "PNG", transparency=0), MASK),
        (encode(WIDE, "PNG"), WIDE),
        (encode(np.dstack([MASK] * 3), "PNG"), MASK),
        (encode(Image.fromarray(MASK).convert("RGBA"), "PNG"), MASK),
        (encode(Image.fromarray(MASK).convert("LA"), "PNG"), MASK),
        (by_opencv(".png", np.dstack([WIDE] * 3)), WIDE),
        (encode(MASK, "TIFF", compression="tiff_lzw"), MASK),
        (encode(with_palette(MASK), "TIFF"), MASK),
        (encode(MASK > 5, "TIFF"), (MASK > 5).astype(np.uint8)),
        (encode(WIDE, "TIFF"), WIDE),
        (encode(WIDE.astype(np.int32) * -9, "TIFF"), WIDE.astype(np.int32) * -9),
        (encode(with_palette(MASK), "BMP"), MASK),
        (by_opencv(".bmp", MASK), MASK),
        (encode(BLACK_AND_WHITE, "BMP"), MASK % 2),
        (encode(MASK % 2 > 0, "BMP"), MASK % 2),
        (encode(MASK.T > 5, "PNG", exif=exif(5)), (MASK > 5).astype(np.uint8)),
        (encode(MASK, "TIFF", save_all=True, append_images=[Image.new("L", (8, 6))]), MASK),
    ],
    ids=lambda value: "",
)
def test_a_mask_gives_the_numbers_that_were_saved(tmp_path, content, expected):
    mask = filled(folder_with(tmp_path, content))[1]
    assert mask.dtype == expected.dtype and np.array_equal(mask, expected)


def test_pngsuite_reads_as_pillow_reads_it():
    folder = Path(os.environ.get("SHMRING_SAMPLES", ""), "pngsuite")
    if not folder.is_dir():
        pytest.skip("SHMRING_SAMPLES does not name a folder holding pngsuite/")
    paths = [*folder.glob("bas?0g*.png"), *folder.glob("bas?3p*.png")]
    assert len(paths) >= 9
    for path in paths:
        sample = vision.Images([(path, path)], fields={1: vision.Mask()})[0]
        assert np.array_equal(sample[1], np.asarray(Image.open(path)))


@pytest.mark.parametrize(
    ("content", "error", "problem"),
    [
        (encode(MASK[:, 1:], "PNG"), LabelError, "is 63 wide and 48 high, but its image is 64 by"),
        (encode(MASK.T, "PNG"), LabelError, "One of them is turned"),
        (encode(with_palette(MASK).convert("RGB"), "PNG"), LabelError, "coloured.*palette PNG"),
        (encode(np.dstack([0 * GREYS, MASK]), "PNG"), LabelError, "partly transparent"),
        (encode(MASK, "JPEG"), LabelError, "JPEG file, which may not hold exact values"),
        (encode(MASK * 20, "GIF"), LabelError, "GIF file, which may not hold exact values"),
        (encode(MASK, "TIFF", tiffinfo={262: 0}), LabelError, "zero is white"),
        (encode(with_palette(MASK), "PNG")[:-30], ImageError, "truncated"),
        (encode(with_palette(MASK), "PNG")[:40], ImageError, "truncated"),
        (encode(with_palette(MASK), "BMP")[:-300], ImageError, "truncated"),
        (TWO_PAGES, LabelError, "several pages"),
        (b"", ImageError, "empty"),
    ],
    ids=lambda value: "",
)
def test_a_bad_mask_is_named_with_the_cause(tmp_path, monkeypatch, content, error, problem):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(error, match=rf"a\.png .*{problem}"):
        folder_with(tmp_path, content)


def test_a_wider_mask_than_the_first_is_never_narrowed(tmp_path):
    for name, mask in (("b", WIDE), ("c", MASK.astype(np.uint16))):
        save(tmp_path / f"images/{name}.jpg", GREYS)
        save(tmp_path / f"masks/{name}.png", mask)
    dataset = folder_with(tmp_path, encode(MASK, "PNG"))
    with pytest.raises(LabelError, match=r"b\.png holds uint16 values from 0 to 55000.*dtype="):
        dataset[1]
    assert dataset[2][1].dtype == np.uint8
    dataset = folder_with(tmp_path, encode(MASK, "PNG"), dtype="int64")
    assert dataset.spec[1].dtype == np.int64 and np.array_equal(filled(dataset, 1)[1], WIDE)


def test_one_bit_among_deeper_masks_is_not_taken_for_class_one(tmp_path):
    for name, mask in (("b", MASK > 5), ("c", MASK > 99)):
        save(tmp_path / f"images/{name}.jpg", GREYS)
        save(tmp_path / f"masks/{name}.png", mask)
    dataset = folder_with(tmp_path, encode(MASK, "PNG"))
    with pytest.raises(LabelError, match=r"b\.png .* 1 or 255 is unknown"):
        dataset[1]
    assert not dataset[2][1].any()


def lay_out(root, images, masks):
    """Each mask is filled with its place in the list."""
    for name in images:
        save(root / name, photograph(8, 8))
    for number, name in enumerate(masks):
        save(root / name, np.full((8, 8), number, np.uint8))


def pairs(dataset):
    return [(Path(dataset.path(n)).name, dataset[n][1][0, 0]) for n in range(len(dataset))]


def test_voc_needs_its_list_since_most_of_its_images_have_no_mask(tmp_path):
    images = [f"JPEGImages/2007_00003{n}.jpg" for n in range(4)]
    lay_out(tmp_path, images, [f"SegmentationClass/2007_00003{n}.png" for n in (2, 3, 0)])
    folders = tmp_path / "JPEGImages", tmp_path / "SegmentationClass"
    with pytest.raises(LabelError, match=r"2007_000031\.jpg has no mask.* 1 of the 4 .*names="):
        SegmentationFolder(*folders)
    write(tmp_path / "train.txt", b"\xef\xbb\xbf2007_000032\r\n2007_000030\r\n\r\n")
    dataset = SegmentationFolder(*folders, names=tmp_path / "train.txt")
    assert pairs(dataset) == [("2007_000030.jpg", 2), ("2007_000032.jpg", 0)]
    with pytest.raises(LabelError, match="such as '2008', are not images"):
        SegmentationFolder(*folders, names=["2007_000030", "2008"])


def test_ade20k_pairs_within_each_split(tmp_path):
    names = ["training/ADE_1", "validation/ADE_1", "validation/ADE_1.b"]
    masks = [f"annotations/{name}.png" for name in names]
    lay_out(tmp_path, [f"images/{name}.jpg" for name in names], masks)
    dataset = SegmentationFolder(tmp_path / "images", f"{tmp_path}/annotations/")
    assert pairs(dataset) == [("ADE_1.jpg", 0), ("ADE_1.b.jpg", 2), ("ADE_1.jpg", 1)]


def test_cityscapes_takes_its_label_ids_and_asks_when_there_are_two_kinds(tmp_path):
    name = "train/ulm/ulm_000000_000019"
    kinds = [f"gtFine/{name}_gtFine_{kind}.png" for kind in ("color", "instanceIds", "labelIds")]
    lay_out(tmp_path, [f"leftImg8bit/{name}_leftImg8bit.png"], kinds)
    folders = tmp_path / "leftImg8bit/train", tmp_path / "gtFine/train"
    assert pairs(SegmentationFolder(*folders))[0][1] == 2
    lay_out(tmp_path, [], [f"gtFine/{name}_gtFine_labelTrainIds.png"])
    with pytest.raises(LabelError, match=r"more than one.*suffix='_gtFine_labelTrainIds\.png'"):
        SegmentationFolder(*folders)
    assert pairs(SegmentationFolder(*folders, suffix="_gtFine_labelTrainIds.png"))[0][1] == 0
    assert pairs(SegmentationFolder(*folders, suffix="_gtFine_instanceIds"))[0][1] == 1


def test_a_mask_may_have_its_images_whole_name_but_never_serves_two(tmp_path):
    lay_out(tmp_path, ["images/a_leftImg8bit.png"], ["masks/a_leftImg8bit.png"])
    assert len(SegmentationFolder(tmp_path / "images", tmp_path / "masks")) == 1
    lay_out(tmp_path, ["images/a_leftImg8bit.jpg"], [])
    with pytest.raises(LabelError, match="would share a mask"):
        SegmentationFolder(tmp_path / "images", tmp_path / "masks")


@pytest.mark.parametrize(("mask", "suffix"), [("a_mask.png", "_mask"), ("a.png", ".png")])
def test_images_and_masks_may_share_a_folder(tmp_path, mask, suffix):
    lay_out(tmp_path, ["a.jpg"], [mask])
    with pytest.raises(LabelError, match="suffix="):
        SegmentationFolder(tmp_path, tmp_path)
    assert pairs(SegmentationFolder(tmp_path, tmp_path, suffix=suffix)) == [("a.jpg", 0)]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn_on", ["upright", "stored", "stored, and tagged"])
@pytest.mark.parametrize("options", [{}, {"cache": True}, {"max_side": 32}])
def test_an_exif_turn_never_parts_an_image_from_its_mask(tmp_path, orientation, drawn_on, options):
    path = save(tmp_path / "images/a.jpg", GREYS, exif=exif(orientation), quality=98)
    upright = (np.asarray(ImageOps.exif_transpose(Image.open(path)))[..., 0] + 10) // 20
    tags = {"exif": exif(orientation)} if "tagged" in drawn_on else {}
    save(tmp_path / "masks/a.png", upright if drawn_on == "upright" else MASK, **tags)
    if orientation in (2, 3, 4) and not tags:  # The sizes do not show how it was drawn.
        with pytest.raises(LabelError, match=r"a\.png .* Pass orientation="):
            SegmentationFolder(tmp_path / "images", tmp_path / "masks", **options)
        options = {**options, "orientation": drawn_on}
    dataset = SegmentationFolder(tmp_path / "images", tmp_path / "masks", **options)
    for image, mask in (dataset[0], dataset[0]):
        assert agree(image, mask)
        assert "max_side" in options or np.array_equal(mask, upright)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("segmentation")
    for index in range(10):
        mask = np.roll(MASK, 7 * index, 1).repeat(4 + index % 3, 0).repeat(5, 1)
        save(root / f"images/{index}.jpg", np.dstack([mask * 20] * 3), quality=95)
        write(root / f"masks/{index}.png", encode(with_palette(mask), "PNG"))
    return root / "images", root / "masks"


STEPS = [vision.RandomResizedCrop(48, (0.4, 1)), vision.HorizontalFlip()]


def epoch(dataset, **options):
    with RingLoader(dataset, 4, shuffle=True, seed=1, **options) as loader:
        return [np.concatenate(field) for field in zip(*loader, strict=True)]


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2, "threads_per_worker": 2}, {"num_workers": 1, "start_method": "spawn"}],
)
def test_batches_agree_and_are_the_same_with_any_workers(folders, options):
    dataset = SegmentationFolder(*folders, STEPS, reduce=True, cache=True)
    images, masks = epoch(dataset, **options)
    assert masks.shape == (10, 48, 48) and all(map(agree, images, masks, strict=True))
    again = epoch(pickle.loads(pickle.dumps(dataset)), num_workers=0)
    assert np.array_equal(images, again[0]) and np.array_equal(masks, again[1])


def test_torchs_loader_takes_it_too_and_so_does_a_mosaic(folders):
    dataset = SegmentationFolder(
        *folders, [vision.Mosaic(scale=1, fill=0), *STEPS], 0, fraction=0.5
    )
    ((images, masks),) = torch.utils.data.DataLoader(dataset, 8)
    assert len(masks) == 5 and agree(images.numpy(), masks.numpy())


def test_a_loader_skips_a_bad_mask_even_if_it_is_the_first(tmp_path):
    lay_out(tmp_path, ["images/a.jpg", "images/b.jpg"], ["masks/a.png", "masks/b.png"])
    save(tmp_path / "masks/a.png", MASK)
    dataset = SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    assert epoch(dataset, num_workers=1, on_error="skip")[1].tolist() == [[[1] * 8] * 8]
