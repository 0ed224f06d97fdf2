"""Each step of today's recipes does what torchvision's does."""

import collections

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

from shmring import BatchError, RingLoader, vision
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.resampling import resample
from shmring.vision._steps import policies
from tests.vision.pictures import difference, encode, filled, paint_bounds, photograph, save

pytestmark = pytest.mark.rest

PHOTO = photograph(90, 121)
BICUBIC = {"interpolation": "bicubic", "antialias": True}


def ours(steps, seed=0, image=PHOTO):
    return vision.Compose(steps)(image, np.random.default_rng(seed))


def theirs(transform, image=PHOTO):
    return transform(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()


def validation(size, crop):
    steps = [vision.Resize(size, **BICUBIC), vision.CenterCrop(crop)]
    return steps, v2.Compose([v2.Resize(size, InterpolationMode.BICUBIC), v2.CenterCrop(crop)])


@pytest.mark.parametrize("shape", [(128, 128), (64, 200), (333, 101), (40, 57), (700, 900)])
def test_validation_pixels_are_torchvisions_even_on_noise(decoder, shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    steps, transform = validation(64, 56)
    assert difference(ours(steps, image=image), transform(Image.fromarray(image))).max() <= 2


def test_validation_pixels_of_real_photographs_are_torchvisions(samples):
    steps, transform = validation(235, 224)
    dataset = vision.ImageFolder(samples / "imagenet", steps)
    for index, (image, _) in enumerate(dataset):
        wanted = transform(Image.open(dataset.path(index)).convert("RGB"))
        assert difference(image, wanted).max() <= 2, dataset.path(index)


@pytest.mark.parametrize("seed", range(4))
def test_a_bicubic_random_crop_is_torchvisions_crop_and_then_its_resize(decoder, seed):
    step, picture = vision.RandomResizedCrop(48, **BICUBIC), Image.fromarray(PHOTO)
    left, top, width, height = step._draw((90, 121), np.random.default_rng(seed))
    box, mode = (top, left, height, width), InterpolationMode.BICUBIC
    wanted = np.asarray(functional.resized_crop(picture, *box, [48, 48], mode))
    flips = [vision.HorizontalFlip(1), vision.VerticalFlip(1)]
    assert np.array_equal(ours([step, *flips], seed), wanted[::-1, ::-1])


def test_bicubic_without_antialiasing_is_torchvisions_too():
    wanted = theirs(v2.Resize((50, 70), InterpolationMode.BICUBIC, antialias=False))
    found = ours([vision.Resize((50, 70), interpolation=InterpolationMode.BICUBIC)])
    assert difference(found, wanted).max() <= 1
    with pytest.raises(ValueError, match="'bilinear', 'bicubic'"):
        vision.Resize(8, interpolation="lanczos")


@pytest.mark.parametrize(
    ("step", "transform"),
    [
        (vision.VerticalFlip(1), v2.RandomVerticalFlip(1)),
        (vision.Grayscale(), v2.Grayscale(3)),
        (vision.Solarize(100, p=1), v2.RandomSolarize(100, p=1)),
        *[
            (vision.ColorJitter(hue=(turn, turn)), v2.ColorJitter(hue=(turn, turn)))
            for turn in (-0.5, -0.07, 0.3)
        ],
        (vision.ColorJitter(saturation=(1.5, 1.5)), v2.ColorJitter(saturation=(1.5, 1.5))),
    ],
)
def test_a_simple_step_is_torchvisions(step, transform):
    assert difference(ours([step]), theirs(transform)).max() <= 1


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(("padding", "needed"), [(2, False), ((1, 0, 2, 1), False), ((0, 1), True)])
def test_random_crop_gives_the_crops_that_torchvisions_gives(mode, padding, needed):
    image, arguments = PHOTO[:5, :5].copy(), ((4, 6), padding, needed, 9, mode)
    torch.manual_seed(0)
    wanted = {theirs(v2.RandomCrop(*arguments), image).tobytes() for _ in range(250)}
    assert {ours([vision.RandomCrop(*arguments)], n, image).tobytes() for n in range(250)} == wanted
    with pytest.raises(BatchError, match="pad_if_needed"):
        ours([vision.RandomCrop(6)], image=image)


def test_erased_rectangles_are_distributed_as_torchvisions():
    white = np.full((40, 60, 3), 255, np.uint8)

    def means(images):
        erased = np.array(images)[..., 0] == 0
        spans = erased.any(2), erased.any(1)
        return [erased.any((1, 2)).mean(), erased.mean(), *(span.mean() for span in spans)]

    torch.manual_seed(0)
    wanted = means([theirs(v2.RandomErasing(), white) for _ in range(3000)])
    found = means([ours([vision.RandomErasing()], seed, white) for seed in range(3000)])
    assert found == pytest.approx(wanted, rel=0.08)
    assert len(np.unique(ours([vision.RandomErasing(1, value="random")], 0, white))) > 100
    assert [1, 2, 3] in ours([vision.RandomErasing(1, value=(1, 2, 3))]).reshape(-1, 3).tolist()


POLICIES = [(vision.RandAugment, v2.RandAugment), (vision.TrivialAugment, v2.TrivialAugmentWide)]


@pytest.mark.parametrize(("our_class", "their_class"), POLICIES)
@pytest.mark.parametrize("name", policies.OPERATIONS)
def test_each_operation_is_torchvisions_at_each_strength(our_class, their_class, name):
    step, transform = our_class(), their_class()
    assert tuple(transform._AUGMENTATION_SPACE) == policies.OPERATIONS
    magnitudes, signed = transform._AUGMENTATION_SPACE[name]
    photo = PHOTO[:, :120].copy()  # Even sides, so that a quarter turn lands on whole pixels.
    magnitudes = magnitudes(31, *photo.shape[:2])

    def differs(found, amount):
        wanted = theirs(
            lambda image: transform._apply_image_or_video_transform(
                image, name, amount, transform.interpolation, transform._fill
            ),
            photo,
        )
        return (difference(found, wanted) > 2).any(axis=2)

    for level in range(31):
        for sign in (1, -1) if signed else (1,):
            step._apply(canvas := Canvas(photo), [(name, level, sign)])
            amount = 0.0 if magnitudes is None else float(magnitudes[level]) * sign
            # torchvision's amounts are float32, so a tie may round either way.
            nudges = (1,) if name == "Posterize" else (1 - 1e-5, 1 + 1e-5 * (amount != 1))
            wrong = np.all([differs(canvas.pixels(), amount * nudge) for nudge in nudges], axis=0)
            has_slanted_edges = name in ("ShearX", "ShearY", "Rotate")
            assert wrong.mean() <= (0.04 if has_slanted_edges else 0), (level, sign)


def test_the_policies_draw_evenly():
    rng = np.random.default_rng(0)
    operations = [vision.TrivialAugment()._draw((9, 9), rng)[0] for _ in range(3000)]
    for column, count in zip(zip(*operations, strict=True), (14, 31, 2), strict=True):
        shares = collections.Counter(column)
        assert len(shares) == count and min(shares.values()) > 0.65 * 3000 / count
    assert [level for _, level, _ in vision.RandAugment()._draw((9, 9), rng)] == [9, 9]


def test_a_whole_recipe_is_resampled_once_unless_a_colour_step_comes_between(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "shmring.vision._canvas.canvas.resample", lambda *given: calls.append(1) or resample(*given)
    )
    steps = [vision.RandomResizedCrop(48, **BICUBIC), vision.RandomCrop(40, 4)]
    steps += [vision.VerticalFlip(), vision.TrivialAugment(), vision.RandomErasing()]
    for seed in range(60):
        assert ours(steps, seed).shape == (40, 40, 3)
    assert len(calls) == 60


@pytest.mark.parametrize(
    "step",
    [
        vision.VerticalFlip(1),
        vision.RandomCrop(100, 20),
        vision.RandomCrop(100, 2, False, 0, "edge"),
    ],
)
def test_boxes_follow_the_new_moves(painted, step):
    dataset = vision.YoloDataset(painted, 100, [step])
    for seed in range(8):
        sample = filled(dataset, 0, seed)
        if sample["count"] and (bounds := paint_bounds(sample["image"], 0)) is not None:
            assert np.abs(sample["boxes"][0] - bounds).max() <= 2


def test_views_come_from_one_decode_with_draws_of_their_own(tmp_path, monkeypatch):
    from shmring.vision._decode.reading import ImageFile

    crop, path = (
        [vision.RandomResizedCrop(32), vision.Solarize(p=1)],
        save(tmp_path / "a.jpg", PHOTO),
    )
    views = vision.Views([crop, crop, [vision.CenterCrop(16)]])
    dataset = vision.ImageList([(path, 7)] * 2, [vision.VerticalFlip(1), views])
    normalize = vision.Normalize(0, 1, field=[0, 1])
    with RingLoader(dataset, 2, num_workers=1, device_transform=normalize) as loader:
        ((first, second, centre, labels),) = loader
    assert first.shape == second.shape == (2, 3, 32, 32) and not np.array_equal(first, second)
    assert np.array_equal(centre[1], vision.read_image(path)[::-1][37:53, 52:68])
    assert labels.tolist() == [7, 7]

    calls, window = [], ImageFile.window
    monkeypatch.setattr(ImageFile, "window", lambda *given: calls.append(1) or window(*given))
    assert len(vision.ImageList([(path, 7)], views)[0]) == 4 and len(calls) == 1
    with pytest.raises(TypeError, match="must be the last step"):
        vision.Compose([views, vision.Grayscale()])


def test_compose_takes_any_image_writes_in_place_and_spares_its_input(tmp_path):
    path, image = save(tmp_path / "a.png", PHOTO), PHOTO.copy()
    steps = vision.Compose([vision.Solarize(p=1), vision.Compose([vision.RandomCrop(20)])])
    wanted, row = steps(image, np.random.default_rng(1)), np.empty((20, 20, 3), np.uint8)
    for given in (path, encode(PHOTO, "PNG"), Image.fromarray(PHOTO), image):
        assert steps(given, np.random.default_rng(1), out=row) is row
        assert np.array_equal(row, wanted)
    assert np.array_equal(image, PHOTO)
    with pytest.raises(BatchError, match=r"out has \(19, 20\)"):
        steps(image, out=row[1:])
