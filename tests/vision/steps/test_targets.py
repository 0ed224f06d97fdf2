"""Masks, depth and keypoints follow their image through every step."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageFilter, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

from shmring import vision
from shmring.vision import Depth, Images, Keypoints, Mask
from tests.vision.pictures import filled

pytestmark = pytest.mark.rest

HEIGHT, WIDTH, FILL = 96, 120, 255
YS, XS = np.mgrid[:HEIGHT, :WIDTH]
CLASSES = np.array([0, 3, 7, 100, 200, 254], np.uint8)
MASK = CLASSES[(YS // 32 * 2 + XS // 30) % 6]
COLOURS = np.zeros((256, 3), np.uint8)
COLOURS[CLASSES] = [
    (250, 9, 9),
    (9, 250, 9),
    (9, 9, 250),
    (250, 250, 9),
    (9, 250, 250),
    (99, 9, 99),
]
PAINTED = COLOURS[MASK]
# Each pixel of these two says where it came from.
RAMP = np.dstack([XS * 2 + 1, YS * 2 + 1, np.full_like(XS, 200)]).astype(np.uint8)
PLACES = (1 + YS * WIDTH + XS).astype(np.uint16)
# Seen upright, the first three go clockwise, and the first is left of the second.
JOINTS = np.array([(50, 40, 2), (70, 40, 1), (60, 55, 2), (4, 90, 2), (30, 30, 0)], float)
FIELDS = {"mask": Mask(FILL), "depth": Depth(), "joints": Keypoints([(0, 1)])}
EXACT = cv2.INTER_NEAREST_EXACT


def dataset(steps, image=PAINTED, fields=FIELDS, **parts):
    sample = {"jpg": image, "mask": MASK, "depth": PLACES, "joints": JOINTS, **parts}
    return Images([sample], steps, "jpg", fields=fields)


def run(steps, image=PAINTED, seed=0, **options):
    return dataset(steps, image, **options)._sample(0, np.random.default_rng(seed))


def away_from_edges(mask, radius):
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.erode(mask, kernel) == cv2.dilate(mask, kernel)


def unchanged(image):
    return image


MOVES = [
    vision.RandomResizedCrop((88, 100), (0.6, 1)),
    vision.RandomResizedCrop(90, (0.6, 1), antialias=True, interpolation="bicubic"),
    vision.Resize((77, 131)),
    vision.Resize(85, antialias=True),
    vision.CenterCrop((80, 140)),
    vision.RandomCrop(90, 8, pad_if_needed=True),
    vision.Letterbox((120, 110)),
    vision.HorizontalFlip(),
    vision.VerticalFlip(),
    vision.RandomRotation(180),
    vision.RandomRotation((90, 90)),
    vision.RandomAffine(20, 0.1, 0.2, 15),
    vision.CropJitter(0.15),
    unchanged,  # It makes the canvas resample the image, as a colour step does.
    A.HorizontalFlip(),
    A.Compose([A.D4(), A.Affine(rotate=(-30, 30), p=1, fill=128, fill_mask=3)]),
    A.RandomCrop(84, 84, pad_if_needed=True),
]
OTHERS = [
    vision.RandAugment(3, 12),
    vision.TrivialAugment(interpolation="bilinear"),
    vision.ColorJitter(0.2, 0.2),
    vision.Solarize(),
    v2.RandomInvert(),
    A.RandomBrightnessContrast(),
    *(vision.RandomCrop(90, 12, True, padding_mode=mode) for mode in ("edge", "symmetric")),
]
SEEDS = st.integers(0, 2**32)
QUICK = settings(max_examples=250, deadline=None, derandomize=True, database=None)


@QUICK
@given(st.lists(st.sampled_from(MOVES), max_size=4), SEEDS)
def test_a_picture_painted_from_its_mask_agrees_with_it_after_any_moves(steps, seed):
    sample = run(steps, seed=seed)
    image, mask, depth = sample["image"], sample["mask"], sample["depth"]
    assert set(np.unique(mask)) <= {*CLASSES, FILL}
    assert np.array_equal(mask == FILL, depth == 0)
    assert np.array_equal(mask[depth > 0], MASK.flat[depth[depth > 0] - 1])
    sure = away_from_edges(mask, 4)
    sure[[0, 1, -2, -1]] = sure[:, [0, 1, -2, -1]] = False  # An edge may lie just outside.
    shown = sure & (mask != FILL)
    assert np.abs(image[shown].astype(int) - COLOURS[mask[shown]]).max(initial=0) <= 40
    assert np.ptp(image[sure & (mask == FILL)], axis=1).max(initial=0) <= 40  # Borders are grey.


@QUICK
@given(st.lists(st.sampled_from(MOVES), max_size=4), SEEDS)
def test_depth_and_keypoints_lie_on_the_pixels_that_they_came_with(steps, seed):
    sample = run(steps, RAMP, seed)
    image, depth, joints = sample["image"], sample["depth"].astype(int), sample["joints"]
    sure = away_from_edges((depth > 0).astype(np.uint8), 4) & (image[..., 2] == 200) & (depth > 0)
    origins = np.stack(np.divmod(depth[sure] - 1, WIDTH)[::-1], axis=1) + 0.5
    errors = image[sure][:, :2] / 2 - origins
    assert np.abs(errors.mean(axis=0)).max() < 0.4 * max(1, len(steps))
    assert np.abs(errors).max() < 1 + 0.6 * len(steps)

    assert not joints[4].any() and not joints[joints[:, 2] == 0].any()
    for x, y, visibility in joints[joints[:, 2] > 0]:
        pixel = min(int(y), len(depth) - 1), min(int(x), depth.shape[1] - 1)
        if sure[pixel]:
            distances = np.abs(JOINTS[:, :2] - image[pixel][:2] / 2).max(axis=1)
            assert distances.min() < 2 and JOINTS[distances.argmin(), 2] == visibility
    if joints[:3, 2].all():  # Left stays left: with its pair swapped, a mirror goes clockwise too.
        assert np.linalg.det(joints[1:3, :2] - joints[0, :2]) > 0


@QUICK
@given(st.lists(st.sampled_from(OTHERS + MOVES[6:10]), max_size=3), SEEDS)
def test_each_class_keeps_one_colour_through_policies_colour_steps_and_padding(steps, seed):
    fields = {"mask": Mask(FILL)}
    sample = run(steps, seed=seed, fields=fields)
    image, mask = sample["image"], sample["mask"]
    sure = away_from_edges(mask, 5)
    sure[:3] = sure[-3:] = sure[:, :3] = sure[:, -3:] = False
    for number in CLASSES:
        assert len(np.unique(image[sure & (mask == number)], axis=0)) <= 1


def test_targets_change_neither_the_image_nor_the_draws():
    for seed in range(20):
        steps = [MOVES[(seed * 5 + n * 3) % len(MOVES)] for n in range(3)] + OTHERS[:3]
        plain = vision.Compose(steps)(PAINTED, np.random.default_rng(seed))
        assert np.array_equal(run(steps, seed=seed)["image"], plain)


def test_colour_steps_leave_the_targets_alone():
    steps = [vision.RandomErasing(1), vision.GaussianBlur(p=1), vision.GaussianNoise(p=1)]
    sample = run([*steps, vision.Grayscale(), A.CLAHE(p=1), v2.ColorJitter(0.5), unchanged])
    assert np.array_equal(sample["mask"], MASK) and np.array_equal(sample["depth"], PLACES)
    assert np.array_equal(sample["joints"][:4], JOINTS[:4])


def test_a_map_is_resampled_once():
    steps = [vision.Resize((12, 15)), vision.Grayscale(), vision.Resize((HEIGHT, WIDTH))]
    assert np.array_equal(run(steps)["depth"], PLACES)


NOISE = np.random.default_rng(0).integers(0, 250, (HEIGHT, WIDTH), np.uint8)


def torchvisions(transform):
    return transform(tv_tensors.Mask(torch.from_numpy(NOISE))).numpy()


def exactly(size):
    def resize(mask):
        mode = v2.InterpolationMode.NEAREST_EXACT
        return v2.functional.resize_image(mask[None], size, mode)[0]

    return resize


@pytest.mark.parametrize(
    ("step", "theirs", "albumentation"),
    [
        (vision.HorizontalFlip(1), v2.RandomHorizontalFlip(1), A.HorizontalFlip(p=1)),
        (vision.VerticalFlip(1), v2.RandomVerticalFlip(1), A.VerticalFlip(p=1)),
        (vision.CenterCrop((50, 60)), v2.CenterCrop((50, 60)), A.CenterCrop(50, 60)),
        (vision.Resize((32, 40)), exactly([32, 40]), A.Resize(32, 40, mask_interpolation=EXACT)),
        (vision.Resize((128, 160)), exactly([128, 160]), None),
        (
            vision.CenterCrop((100, 130)),
            v2.Pad((5, 2), FILL),
            A.PadIfNeeded(100, 130, fill_mask=FILL),
        ),
        (
            vision.RandomCrop((106, 130), 5, padding_mode="reflect"),
            v2.Pad(5, padding_mode="reflect"),
            A.Pad(5, border_mode=cv2.BORDER_REFLECT_101),
        ),
        (
            vision.RandomRotation((25, 25)),
            v2.RandomRotation((25, 25), fill=FILL),
            A.Rotate((25, 25), fill_mask=FILL, p=1),
        ),
    ],
)
def test_a_mask_equals_torchvisions_and_albumentations(step, theirs, albumentation):
    ours = run([step], mask=NOISE)["mask"]
    # Each library draws a slanted border in its own way, and rounds a few centres otherwise.
    share = 0.99 if isinstance(step, vision.RandomAffine) else 1
    assert np.mean(ours == torchvisions(theirs)) >= share
    if albumentation is not None:
        assert np.mean(ours == albumentation(image=PAINTED, mask=NOISE)["mask"]) >= share


@pytest.mark.parametrize(
    ("step", "albumentation"),
    [
        (vision.HorizontalFlip(1), A.HorizontalFlip(p=1)),
        (vision.VerticalFlip(1), A.VerticalFlip(p=1)),
        (vision.CenterCrop((50, 60)), A.CenterCrop(50, 60)),
        (vision.RandomRotation((40, 40)), A.Rotate((40, 40), p=1)),
        (
            vision.RandomRotation((180, 180)),
            A.Compose([A.HorizontalFlip(p=1), A.VerticalFlip(p=1)]),
        ),
    ],
)
def test_keypoints_equal_albumentations(step, albumentation):
    assert np.allclose(run([step])["joints"], run([albumentation])["joints"], atol=1e-3)


def test_keypoints_equal_torchvisions_which_count_from_a_pixels_centre():
    theirs = tv_tensors.KeyPoints(JOINTS[:3, :2] - 0.5, canvas_size=(HEIGHT, WIDTH))
    theirs = v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((50, 60))])(theirs)
    ours = run([vision.HorizontalFlip(1), vision.CenterCrop((50, 60))])["joints"]
    assert np.allclose(ours[[1, 0, 2], :2], theirs.numpy() + 0.5)


def test_a_flip_swaps_pairs_with_their_visibility():
    joints = run([vision.HorizontalFlip(1)])["joints"]
    assert joints.tolist() == [[50, 40, 1], [70, 40, 2], [60, 55, 2], [116, 90, 2], [0, 0, 0]]


@pytest.mark.parametrize(
    "steps",
    [
        [vision.CenterCrop(60), vision.CenterCrop(200)],
        [A.Compose([A.CenterCrop(60, 60), A.PadIfNeeded(200, 200)])],
    ],
)
def test_a_keypoint_that_was_cropped_away_stays_missing(steps):
    assert run(steps)["joints"][:, 2].tolist() == [2, 1, 2, 0, 0]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "f2", "i4", "u4", "f4", "i8", "f8"])
@pytest.mark.parametrize("step", [MOVES[0], MOVES[11], MOVES[15]], ids=["crop", "affine", "A"])
def test_depth_keeps_its_values_and_dtype(dtype, step):
    is_float = np.dtype(dtype).kind == "f"
    largest = np.finfo(dtype).max if is_float else min(np.iinfo(dtype).max, 2**53 - 1)
    levels = np.array([0, 1, largest, *([np.nan, np.inf, 0.1] if is_float else [])], dtype)
    depth = np.asfortranarray(levels[NOISE % len(levels)])
    expected = np.append(0, depth).astype(dtype)[run([step])["depth"]]
    result = filled(dataset([step], depth=depth))["depth"]
    assert result.dtype == dtype
    # OpenCV's code for each depth may round a centre to the other side.
    assert np.mean((result == expected) | (result != result) & (expected != expected)) > 0.995
    assert np.isin(result[result == result], levels).all()


def test_each_map_has_its_own_fill():
    fields = {"mask": Mask(-100), "depth": Depth(np.nan)}
    for step in (vision.CenterCrop(140), A.PadIfNeeded(140, 140, fill_mask=1)):
        sample = run([step], fields=fields, depth=PLACES.astype(np.float32))
        in_border = ~sample["image"].any(axis=2)
        assert sample["mask"].dtype == np.int16 and in_border.sum() == 140**2 - HEIGHT * WIDTH
        assert np.array_equal(sample["mask"] == -100, in_border)
        assert np.array_equal(np.isnan(sample["depth"]), in_border)


@pytest.mark.parametrize(
    "transform",
    [
        A.ElasticTransform(alpha=200, sigma=12, p=1),
        A.GridDistortion(p=1),
        A.OpticalDistortion(p=1),
        A.Perspective(p=1),
        A.RandomGridShuffle(p=1),
        A.RandomRotate90(p=1),
        A.SafeRotate(p=1),
        A.CoarseDropout(fill_mask=0, hole_height_range=(20, 30), hole_width_range=(20, 30), p=1),
        A.CropNonEmptyMaskIfExists(60, 60),
        A.RandomResizedCrop((80, 80), scale=(0.5, 1)),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_albumentations_other_moves_carry_every_target(transform):
    for seed in range(3):
        sample = run([transform, A.HorizontalFlip(p=seed % 2)], seed=seed)
        image, mask, joints = sample["image"], sample["mask"], sample["joints"]
        shown = away_from_edges(mask, 3) & (mask != FILL)
        assert np.mean(np.abs(image[shown].astype(int) - COLOURS[mask[shown]]) <= 40) > 0.99
        if joints[0, 2]:
            assert joints[0, 2] == JOINTS[seed % 2, 2]


@pytest.mark.parametrize(
    "last", [A.ElasticTransform(p=1), A.GridDistortion(p=1), A.CenterCrop(9, 9)]
)
def test_keypoints_survive_and_swap_through_a_strong_downscale(last):
    image, joints = np.zeros((1200, 1200, 3), np.uint8), [(560, 600, 2), (640, 600, 1)]
    steps = [A.Compose([A.HorizontalFlip(p=1), A.Resize(64, 64), last])]
    sample = run(steps, image, fields={"joints": FIELDS["joints"]}, joints=joints)
    assert sample["joints"][:, 2].tolist() == [1, 2]


def mirrored(values, **_):
    return values[:, ::-1]


def mirrored_if_a_sample(values, **_):
    return mirrored(values) if len(values) == HEIGHT else values


def tilted(values, **_):
    return cv2.warpAffine(values, cv2.getRotationMatrix2D((60, 48), 5, 1), values.shape[1::-1])


def renumbered(values, **_):
    return values // 2


def test_a_lambda_of_albumentations_may_move_a_mask_but_not_renumber_or_forget_it():
    fields = {"mask": Mask()}
    sample = run([A.Lambda(image=mirrored, mask=mirrored)], fields=fields)
    assert np.array_equal(sample["mask"], MASK[:, ::-1])
    with pytest.raises(ValueError, match="may only move"):
        run([A.Lambda(mask=renumbered)], fields=fields)
    with pytest.raises(TypeError, match="as mask="):
        dataset([A.OneOf([A.Lambda(image=tilted, p=0.1)], p=0.1)], fields=fields)
    with pytest.raises(TypeError, match="as keypoints="):
        dataset([A.Lambda(image=mirrored, mask=mirrored)])
    with pytest.raises(ValueError, match="a function for the mask too"):
        run([A.Lambda(image=mirrored_if_a_sample)], fields=fields)
    assert np.array_equal(run([A.Lambda(image=renumbered)])["mask"], MASK)


@pytest.mark.parametrize("size", [(1, 1), (2, 40_000)])
def test_the_smallest_and_the_longest_maps_follow_too(size):
    sample = np.zeros((*size, 3), np.uint8), np.full(size, 7, np.uint8)
    steps = [vision.Mosaic(), vision.CenterCrop(9), vision.RandomRotation(30)]
    assert set(np.unique(Images([sample], steps, fields={1: Mask()})[0][1])) <= {7, FILL}


def test_a_mosaic_lays_out_the_masks_with_their_images():
    steps = [vision.HorizontalFlip(), vision.Mosaic(), vision.RandomRotation(10), vision.Resize(90)]
    samples = [(PAINTED, MASK), (PAINTED[:70, ::-1], MASK[:70, ::-1])]
    images = Images(samples, steps, fields={1: Mask()})
    for seed in range(10):
        sample = filled(images, seed=seed)
        image, mask = sample["image"], sample[1]
        sure = away_from_edges(mask, 3)
        sure[:3] = sure[-3:] = sure[:, :3] = sure[:, -3:] = False
        expected = np.where(mask[..., None] == FILL, 128, COLOURS[mask])
        assert np.abs(image[sure].astype(int) - expected[sure]).max() <= 40


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (v2.RandomHorizontalFlip(), "may move pixels"),
        (v2.Compose([v2.ColorJitter(), v2.RandomApply([v2.RandomRotation(5)])]), "may move pixels"),
        (ImageOps.mirror, "may move pixels"),
        (vision.MixUp(), "cannot do with these labels"),
        (vision.Mosaic(), "cannot do with these labels"),
        (vision.Views([[], []]), "cannot go with boxes, masks"),
        (lambda image, mask: (image, mask), "needs an argument 'mask'"),
        (A.OneOf([A.Rotate(mask_interpolation=cv2.INTER_LINEAR)]), "would blend"),
        (A.Compose([A.Rotate()], mask_interpolation=cv2.INTER_CUBIC), "would blend"),
        (A.Resize(9, 9, area_for_downscale="image_mask"), "would blend"),
        (A.Rotate(border_mode=cv2.BORDER_REFLECT_101), "reflects the image"),
        (A.Compose([A.OverlayElements()]), "cannot move keypoints"),
    ],
)
def test_a_step_that_cannot_carry_the_targets_is_refused_at_construction(step, problem):
    with pytest.raises(TypeError, match=problem):
        dataset([step])


def turned(image, rng):
    matrix = cv2.getRotationMatrix2D((60, 48), rng.uniform(-5, 5), 1)
    return cv2.warpAffine(image, matrix, image.shape[1::-1])


@pytest.mark.parametrize(
    "function",
    [
        lambda image: image[:, ::-1] // 2,
        lambda image: image[::-1] if np.random.rand() < 0.3 else image,
        lambda image: np.roll(image, 6, axis=0),
        lambda image: cv2.resize(image[10:-10, 10:-10], image.shape[1::-1]),
        lambda picture: picture.rotate(10),
        lambda picture: v2.RandomHorizontalFlip()(picture),
        turned,
        v2.Compose([v2.Lambda(lambda image: np.asarray(image)[::-1] // 2)]),
    ],
)
def test_a_function_that_moves_pixels_is_refused_at_construction(function):
    state = np.random.get_state()[1].copy()
    with pytest.raises(TypeError, match="moves pixels"):
        dataset([function, vision.CenterCrop(50)])
    assert np.array_equal(np.random.get_state()[1], state)


def cutout(image, rng):
    top, left = rng.integers(0, 100, 2)
    image[top : top + 150, left : left + 150] = 0
    return image


@pytest.mark.parametrize(
    "function",
    [
        cutout,
        lambda image: cutout(image, np.random.default_rng()),
        lambda image, rng: cutout(cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX), rng),
        lambda image, rng: image ^ rng.integers(0, 256, image.shape, np.uint8),
        lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [1, 10])[1], cv2.IMREAD_COLOR),
        lambda image: cv2.resize(cv2.resize(image, (30, 30)), image.shape[1::-1]),
        lambda image: cv2.medianBlur(image, 7),
        lambda image: cv2.dilate(image, np.ones((5, 5))),
        lambda image: np.dstack([cv2.Canny(image, 100, 200)] * 3),
        lambda image: image[..., ::-1],
        lambda image: image + np.zeros((HEIGHT, WIDTH, 3), np.uint8),
        lambda picture: ImageOps.solarize(picture.filter(ImageFilter.GaussianBlur(2))),
        v2.Compose([v2.RandomEqualize(1), v2.RandomPosterize(1, 1), v2.JPEG(20)]),
    ],
)
def test_a_function_that_leaves_pixels_in_place_is_taken(function):
    assert np.array_equal(run([function])["mask"], MASK)


@pytest.mark.parametrize("move", [lambda image: image[:, ::-1], lambda image: image[5:]])
def test_a_flip_or_a_resize_that_only_a_sample_shows_is_an_error(move):
    with pytest.raises(ValueError, match="left its masks"):
        run([lambda image: move(image) if len(image) == HEIGHT else image])
