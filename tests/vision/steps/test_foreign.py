import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shmring._compat.albumentations import LIBRARY
from shmring.errors import BatchError
from shmring.vision import HorizontalFlip, ImageFolder, Mosaic, Normalize, Resize, YoloDataset
from tests.vision.pictures import difference, filled, paint_bounds

pytestmark = pytest.mark.rest

SMALL = Resize((32, 32))


@pytest.fixture
def albumentations():
    return pytest.importorskip("albumentations")


def test_a_function_gets_the_image_and_may_ask_for_the_generator(folder):
    plain = filled(ImageFolder(folder, [SMALL]))[0]
    dataset = ImageFolder(folder, [SMALL, lambda image: 255 - image[:20, ::-1]])
    assert (filled(dataset)[0] == 255 - plain[:20, ::-1]).all()
    dataset = ImageFolder(folder, [SMALL, lambda image, rng: np.full_like(image, rng.integers(99))])
    assert (filled(dataset, seed=5)[0] == np.random.default_rng(5).integers(99)).all()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda image: image / 255, "float64 array.*Normalize"),
        (lambda image: None, "NoneType"),
        (lambda image, label: image, "needs an argument 'label'"),
        (Normalize(), "device_transform"),
        (HorizontalFlip, "parentheses"),
        (Mosaic(), "YoloDataset only"),
        (224, "224"),
    ],
)
def test_a_wrong_transform_is_refused_at_construction(folder, transform, message):
    with pytest.raises(TypeError, match=message):
        ImageFolder(folder, [SMALL, transform])


def test_a_function_may_move_and_drop_boxes(painted):
    def transpose(image, boxes, classes):
        return image.transpose(1, 0, 2), boxes[1:, [1, 0, 3, 2]], classes[1:]

    sample = filled(YoloDataset(painted, 160, [transpose]), 2)
    assert sample["classes"].tolist() == [1, 2, -1]
    assert difference(sample["boxes"][0], paint_bounds(sample["image"], 1)).max() <= 1


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda image: image[10:], ValueError, "left its boxes"),
        (lambda image, boxes: image, TypeError, r"return \(image, boxes\)"),
        (lambda image, boxes: (image, boxes[:0]), ValueError, "add or remove"),
        (lambda image, boxes: (image, boxes[:, [2, 1, 0, 3]]), ValueError, "swap"),
        (lambda image, boxes: (image, boxes.repeat(4, 0), [0] * 4), BatchError, "max_boxes"),
        (lambda image, boxes: (image, boxes, [3]), BatchError, "0 to 2"),
    ],
)
def test_a_function_cannot_lose_boxes_in_silence(painted, function, error, message):
    with pytest.raises(error, match=message):
        filled(YoloDataset(painted, 64, [function]))


def test_albumentations_draws_from_the_samples_generator(folder, albumentations):
    steps = [albumentations.RandomCrop(40, 48), albumentations.RandomBrightnessContrast(p=1)]
    dataset = ImageFolder(folder, [albumentations.Compose(steps, seed=1), HorizontalFlip()])
    images = [filled(dataset, seed=seed)[0].tobytes() for seed in range(40)]
    assert dataset.spec[0].shape == (40, 48, 3) and len(set(images)) == 40
    copy = pickle.loads(pickle.dumps(dataset))
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda seed: filled(copy, seed=seed)[0].tobytes(), range(40))) == images
        )


@pytest.mark.parametrize("form", ["bare", "compose", "own boxes"])
def test_albumentations_moves_the_boxes(painted, tmp_path, albumentations, form):
    step = albumentations.D4(p=1)
    own = albumentations.BboxParams("yolo", label_fields=["names"])
    if form != "bare":
        step = albumentations.Compose([step], bbox_params=own if form == "own boxes" else None)
    dataset = YoloDataset(painted, 160, [step])
    for seed in range(8):
        sample = filled(dataset, 2, seed)
        assert sample["classes"].tolist() == [0, 1, 2]
        for label, box in enumerate(sample["boxes"]):
            assert difference(box, paint_bounds(sample["image"], label)).max() <= 1
    assert (getattr(own, "coord_format", None) or own.format) == "yolo"
    emptied = YoloDataset(painted, 64, [lambda image, boxes: (image, [], []), step])
    assert filled(emptied)["count"] == 0


def test_albumentations_is_spared_a_box_without_width(painted, albumentations):
    def add_sliver(image, boxes, classes):
        return image, [*boxes.tolist(), [90, 10, 90 + 1e-7, 20]], [*classes, 0]

    dataset = YoloDataset(painted, 64, [add_sliver, albumentations.HorizontalFlip(p=1)])
    assert filled(dataset)["count"] == 1


def test_albumentations_thresholds_apply_unless_its_internals_have_changed(
    painted, albumentations, monkeypatch
):
    settings = albumentations.BboxParams("yolo", min_area=1e6)
    step = albumentations.Compose([albumentations.HorizontalFlip(p=1)], bbox_params=settings)
    assert LIBRARY.is_trusted() and filled(YoloDataset(painted, 64, [step]))["count"] == 0
    monkeypatch.setattr(LIBRARY, "incompatibility", "a renamed attribute")
    with pytest.warns(RuntimeWarning, match="know albumentations.*are not applied") as caught:
        samples = [filled(YoloDataset(painted, 160, [step])) for _ in range(2)]
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert difference(samples[1]["boxes"][0], paint_bounds(samples[1]["image"], 0)).max() <= 1
