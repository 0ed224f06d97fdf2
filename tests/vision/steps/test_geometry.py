import pickle

import cv2
import numpy as np
import pytest
from PIL import Image

from shmring.vision import (
    CenterCrop,
    CropJitter,
    HorizontalFlip,
    ImageList,
    Letterbox,
    MixUp,
    Mosaic,
    RandomAffine,
    RandomResizedCrop,
    RandomRotation,
    Resize,
    YoloDataset,
)
from shmring.vision._decode import extension
from tests.vision.pictures import difference, filled, paint_bounds, photograph, save, transformed

pytestmark = pytest.mark.rest

PHOTO = photograph(120, 180)


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    return save(tmp_path_factory.mktemp("photo") / "photo.png", PHOTO)


def settle(image):
    """Between two steps, makes each resample on its own."""
    return image


UPRIGHT = {
    "none": [],
    "flip": [HorizontalFlip()],
    "crop": [RandomResizedCrop(96, scale=(0.3, 1))],
    "resize": [Resize(150), CenterCrop((120, 170))],
    "stretch": [Resize((70, 130), antialias=True)],
    "jitter": [CropJitter(0.3), HorizontalFlip()],
    "letterbox": [Letterbox((90, 150))],
    "zoom": [RandomAffine(translate=(0.2, 0.1), scale=0.4)],
    "quarter turn": [RandomRotation((90, 90))],
    "settled": [CropJitter(), settle, HorizontalFlip(), settle, RandomResizedCrop(128, 0.7)],
}


@pytest.mark.parametrize("letterbox", [True, False])
@pytest.mark.parametrize("name", UPRIGHT)
def test_boxes_are_where_the_paint_is(painted, name, letterbox):
    dataset, seen = YoloDataset(painted, 160, UPRIGHT[name], letterbox=letterbox), 0
    for seed in range(16):
        sample = filled(dataset, seed % 8, seed)
        boxes = dict(zip(sample["classes"].tolist(), sample["boxes"], strict=True))
        for label in range(3):
            paint, box = paint_bounds(sample["image"], label), boxes.get(label)
            if paint is not None and box is not None:
                assert difference(box, paint).max() <= 1.3
                seen += 1
            elif (sliver := box if paint is None else paint) is not None:
                assert (sliver[2:] - sliver[:2]).min() < 3
    assert seen >= 10


@pytest.mark.parametrize("step", [RandomRotation(180), RandomAffine(40, 0.05, 0.2, 15)])
def test_a_turned_box_is_the_bounding_box_of_its_paint(painted, step):
    dataset = YoloDataset(painted, 320, [CenterCrop(320), step])
    for seed in range(16):
        sample = filled(dataset, seed % 8, seed)
        for label in range(sample["count"]):
            assert (
                difference(sample["boxes"][label], paint_bounds(sample["image"], label)).max() < 2
            )


@pytest.mark.parametrize(
    "steps",
    [
        [Mosaic()],
        [HorizontalFlip(), Mosaic(), RandomAffine(scale=0.3, translate=0.1)],
        [Letterbox((96, 128)), settle, Mosaic(), Mosaic()],
        [Mosaic(fill=0), MixUp(1, alpha=1e4)],
        [MixUp(1, alpha=1e4)],
    ],
)
def test_mixed_boxes_cover_their_paint_and_little_else(painted, steps):
    dataset = YoloDataset(painted, (96, 128), steps, fill=0)
    level = 100 if isinstance(steps[-1], MixUp) else 140
    counts = []
    for seed in range(16):
        sample = filled(dataset, seed % 8, seed)
        counts.append(count := sample["count"])
        boxed = np.zeros((96, 128, 3), np.uint8)
        for box, label in zip(sample["boxes"][:count], sample["classes"], strict=False):
            x1, y1, x2, y2 = box.round().astype(int)
            boxed[y1:y2, x1:x2, label] = 1
        wrong = (boxed != (sample["image"] > level)).astype(np.uint8)
        assert not cv2.erode(wrong, np.ones((3, 3), np.uint8), borderValue=(0, 0, 0)).any()
    assert max(counts) > 3


FUSED = {
    "validation": [Resize(100), CenterCrop(80), HorizontalFlip(1)],
    "crop, turn": [RandomResizedCrop(96), RandomRotation(40), HorizontalFlip()],
    "two fills": [RandomRotation(30, fill=(255, 0, 0)), RandomAffine(30, 0.2, fill=(0, 0, 255))],
    "turn, pad": [CenterCrop((60, 100)), RandomRotation(30, fill=0), Letterbox(120)],
    "jitter": [CropJitter(0.3, fill=255), CropJitter(0.3, fill=0), Letterbox(160)],
}


@pytest.mark.parametrize("name", FUSED)
def test_adjacent_steps_resample_once_and_show_what_they_would_one_by_one(photo, monkeypatch, name):
    monkeypatch.setattr(extension, "in_use", False)  # So that OpenCV's calls can be counted.
    calls = []
    for function in ("resize", "warpAffine"):
        real = getattr(cv2, function)
        monkeypatch.setattr(cv2, function, lambda *a, f=real, **k: calls.append(f) or f(*a, **k))
    fused = ImageList([(photo, 0)], FUSED[name])
    apart = ImageList([(photo, 0)], [part for step in FUSED[name] for part in (settle, step)])
    for seed in range(6):
        expected = filled(apart, seed=seed)[0]
        calls.clear()
        error = difference(filled(fused, seed=seed)[0], expected)
        assert len(calls) == 1
        assert not cv2.erode((error > 12).astype(np.uint8), np.ones((3, 3)), borderValue=0).any()
        assert np.median(error) <= 2


def test_the_resampling_writes_the_row_itself(photo, monkeypatch):
    monkeypatch.setattr(extension, "in_use", False)
    results, resize = [], cv2.resize
    monkeypatch.setattr(
        cv2, "resize", lambda *a, **k: results.append(resize(*a, **k)) or results[0]
    )
    assert transformed(photo, [RandomResizedCrop(64), HorizontalFlip(1)]) is results[0]


def test_plain_steps_match_opencv_and_numpy_exactly(photo):
    assert (transformed(photo, [Resize(50)]) == cv2.resize(PHOTO, (75, 50))).all()
    assert (transformed(photo, [CenterCrop((100, 50))]) == PHOTO[10:110, 65:115]).all()
    centre = transformed(photo, [Resize(50), CenterCrop((40, 45))])
    assert difference(centre, cv2.resize(PHOTO, (75, 50))[5:45, 15:60]).max() <= 1
    assert (transformed(photo, [HorizontalFlip(1)]) == PHOTO[:, ::-1]).all()
    turned = transformed(photo, [CenterCrop(120), RandomRotation((90, 90))])
    assert (turned == np.rot90(PHOTO[:, 30:150])).all()
    padded = transformed(photo, [CenterCrop((124, 183), fill=7)])
    assert (padded == np.pad(PHOTO, ((2, 2), (1, 2), (0, 0)), constant_values=7)).all()
    boxed = transformed(photo, [Letterbox(90)])
    expected = np.pad(cv2.resize(PHOTO, (90, 60)), ((15, 15), (0, 0), (0, 0)), constant_values=128)
    assert (boxed == expected).all()


@pytest.mark.parametrize("side", [280, 180, 110, 30])
def test_antialiasing_comes_close_to_pillow(tmp_path, side):
    grain = np.random.default_rng(0).integers(-25, 25, (400, 400, 3))
    image = (photograph(400, 400) + grain).clip(0, 255).astype(np.uint8)
    path = save(tmp_path / "grain.bmp", image)
    expected = np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR))
    for crop in (0, 3):
        inner = expected[crop : side - crop, crop : side - crop]
        plain, smooth = (
            difference(
                transformed(path, [Resize(side, antialias=on), CenterCrop(len(inner))]), inner
            )
            for on in (False, True)
        )
        assert smooth.mean() < min(1.7, plain.mean() / 2)


def test_random_crops_span_their_scale_and_ratio():
    rng, step = np.random.default_rng(0), RandomResizedCrop(224)
    left, top, width, height = np.array([step._draw((375, 500), rng) for _ in range(3000)]).T
    assert left.min() == top.min() == 0
    assert (left + width).max() == 500 and (top + height).max() == 375
    area, ratio = width * height / (500 * 375), width / height
    assert 0.079 < area.min() < 0.09 and area.max() > 0.9
    assert 0.74 < ratio.min() < 0.76 and 1.32 < ratio.max() < 1.35


@pytest.mark.parametrize("shape", [(1, 1), (1, 700), (700, 2), (3, 3)])
@pytest.mark.parametrize("antialias", [False, True])
def test_every_pixel_of_the_row_is_written_for_any_image(tmp_path, shape, antialias):
    path = save(tmp_path / "odd.png", np.full((*shape, 3), 128, np.uint8))
    for steps in (
        [RandomResizedCrop(16, antialias=antialias)],
        [CropJitter(0.49), Letterbox(16, antialias=antialias)],
        [RandomAffine(180, 1, 0.9, 60, antialias=antialias), Resize((16, 16))],
        [Resize(8, antialias=antialias), CenterCrop(16, fill=128), RandomRotation(45)],
    ):
        for seed in range(8):
            assert (transformed(path, steps, seed) == 128).all()


@pytest.mark.parametrize("form", ["path", "bytes", "frame", "strided frame"])
@pytest.mark.parametrize("key", ["image", 0])
def test_preprocess_letterboxes_and_maps_boxes_back(tmp_path, form, key):
    frame = np.zeros((300, 501, 3), np.uint8)
    frame[60:210, 100:400, 0] = 255
    path = save(tmp_path / "frame.png", frame)
    strided = frame[..., ::-1].copy()[..., ::-1]
    item = {"path": path, "bytes": path.read_bytes(), "frame": frame}.get(form, strided)
    letterbox = Letterbox((200, 256))
    row = np.full(letterbox.spec["image"].shape, 255, np.uint8)
    context = pickle.loads(pickle.dumps(letterbox.preprocess(item, {key: row})))
    assert difference(context.to_original([paint_bounds(row, 0)]), [[100, 60, 400, 210]]).max() <= 2
    assert context.to_original([-5, 0, 256, 200, 0.5]).tolist() == [0, 0, 501, 300, 0.5]
    assert context.to_original([]).shape == (0, 4)


def test_preprocess_refuses_a_row_or_frame_it_cannot_take():
    with pytest.raises(ValueError, match=r"shape \(8, 8, 3\).*float32"):
        Letterbox(8).preprocess(PHOTO, [np.zeros((8, 8, 3), np.float32)])
    with pytest.raises(ValueError, match="RGB uint8"):
        Letterbox(8).preprocess(PHOTO[..., 0], [np.zeros((8, 8, 3), np.uint8)])


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Resize(0), "size"),
        (lambda: CenterCrop((3, 224, 224)), "size"),
        (lambda: Letterbox(22.5), "size"),
        (lambda: Letterbox(32, fill=300), "fill"),
        (lambda: RandomResizedCrop(8, scale=(1, 0.1)), "scale"),
        (lambda: HorizontalFlip(50), "p"),
        (lambda: RandomAffine(translate=20), "translate"),
        (lambda: RandomRotation(float("nan")), "degrees"),
        (lambda: CropJitter(0.5), "jitter"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(make, named):
    with pytest.raises(ValueError, match=f"^{named} must"):
        make()
