"""Transforms of torchvision, timm and Pillow in a list of steps."""

import functools
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from timm.data import auto_augment, create_transform
from torchvision import transforms as v1
from torchvision.transforms import v2

from shmring import RingLoader
from shmring._compat import timm, torchvision
from shmring.vision import ImageFolder, Resize, YoloDataset
from tests.vision.pictures import filled

pytestmark = pytest.mark.rest

SMALL = Resize((32, 32))
FLIP = v2.RandomVerticalFlip(1)
KEPT = {"train": (FLIP,)}


def through_a_helper(image):
    return FLIP(image)


class Holder:
    def __init__(self):
        self.transform = v2.Compose([FLIP])

    def __call__(self, image):
        return self.transform(image)


@pytest.mark.parametrize(
    "step",
    [
        FLIP,
        v1.RandomVerticalFlip(1),
        v2.Compose([v2.ToImage(), FLIP]),
        v1.Compose([v1.ToPILImage(), v1.RandomVerticalFlip(1), np.array]),
        v1.Compose([v1.ToTensor(), v1.RandomVerticalFlip(1), v1.ToPILImage()]),
        v1.Lambda(lambda image: image[::-1]),
        v2.Lambda(ImageOps.flip),
        torch.nn.Sequential(FLIP),
        v2.functional.vertical_flip,
        ImageOps.flip,
        functools.partial(Image.Image.transpose, method=Image.Transpose.FLIP_TOP_BOTTOM),
        lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM),
        lambda image: FLIP(image),
        lambda image: v2.Compose([v2.RandomVerticalFlip(1)])(image),
        lambda image: through_a_helper(image),
        lambda image: KEPT["train"][0](image),
        lambda image: FLIP({"image": image})["image"],
        lambda image: np.asarray(FLIP(image)),
        lambda image: v2.Compose([v2.ToImage(), FLIP])(image),
        functools.partial(lambda image, transform: transform(image), transform=FLIP),
        Holder(),
    ],
)
def test_every_way_to_write_a_flip_flips(folder, step):
    plain = filled(ImageFolder(folder, [SMALL]))[0]
    assert (filled(ImageFolder(folder, [SMALL, step]))[0] == plain[::-1]).all()


@pytest.mark.parametrize(
    ("step", "in_pillow"),
    [
        (ImageFilter.SHARPEN, lambda image: image.filter(ImageFilter.SHARPEN)),
        (ImageFilter.GaussianBlur(2), lambda image: image.filter(ImageFilter.GaussianBlur(2))),
        (v2.Grayscale(), lambda image: image.convert("L").convert("RGB")),
        (v1.RandomInvert(1), ImageOps.invert),
    ],
)
def test_a_colour_step_gives_pillows_pixels_and_keeps_the_boxes(folder, painted, step, in_pillow):
    plain = Image.fromarray(filled(ImageFolder(folder, [SMALL]))[0])
    assert (filled(ImageFolder(folder, [SMALL, step]))[0] == np.asarray(in_pillow(plain))).all()
    boxes = filled(YoloDataset(painted, 64))["boxes"]
    assert (filled(YoloDataset(painted, 64, [step]))["boxes"] == boxes).all()


RANDOM_STEPS = [
    v2.RandomResizedCrop(32),
    v2.AugMix(mixture_width=1, chain_depth=1),
    v2.GaussianNoise(),
    v1.RandomErasing(1),
    v1.RandomChoice([v1.Pad(0), v1.RandomInvert(1), v1.Grayscale()]),
    auto_augment.rand_augment_transform("rand-m9-mstd0.5", {}),
    auto_augment.augment_and_mix_transform("augmix-m5", {}),
    create_transform(32, is_training=True, auto_augment="rand-m9", use_prefetcher=True),
    lambda image: v1.RandomInvert()(v1.RandomHorizontalFlip()(image)),
    lambda image: v2.RandomApply([v2.RandomRotation(40)])(image),
]


def global_states():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("step", RANDOM_STEPS, ids=lambda step: type(step).__name__)
def test_draws_follow_the_sample_and_leave_the_global_generators_alone(folder, step):
    before = global_states()
    dataset = ImageFolder(folder, [SMALL, step])
    images = [filled(dataset, seed=seed)[0].tobytes() for seed in [*range(8), *range(8)]]
    assert images[:8] == images[8:] and len(set(images)) > 2
    assert global_states() == before


def test_outside_a_step_timm_still_follows_the_global_seed(folder):
    step = RANDOM_STEPS[5]
    picture = Image.fromarray(filled(ImageFolder(folder, [SMALL, step]))[0])

    def run(seed):
        random.seed(seed)
        np.random.seed(seed)
        return [step(picture).tobytes() for _ in range(5)]

    assert run(0) == run(0) != run(1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_workers_and_threads_give_what_one_process_does(folder):
    dataset = ImageFolder(folder, [SMALL, *RANDOM_STEPS])

    def epoch(**options):
        with RingLoader(dataset, 3, seed=0, **options) as loader:
            return np.concatenate([images for images, _ in loader])

    assert (epoch(num_workers=0) == epoch(num_workers=2, threads_per_worker=4)).all()


@pytest.mark.parametrize(
    "step",
    [
        v1.ToTensor(),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
        v2.Normalize([0.5] * 3, [0.5] * 3),
        create_transform(32),
    ],
)
def test_floats_are_refused_with_the_cure(folder, step):
    with pytest.raises(TypeError, match=r"device_transform=.*Normalize"):
        ImageFolder(folder, [SMALL, step])


@pytest.mark.parametrize(
    "step",
    [
        v1.RandomApply([v1.ColorJitter(), v1.RandomRotation(9)]),
        v2.TrivialAugmentWide(),
        ImageOps.mirror,
        RANDOM_STEPS[5],
        lambda image: FLIP(v2.Grayscale(3)(image)),
        lambda image: v1.RandomVerticalFlip(1)(image),
        Holder(),
    ],
)
def test_a_step_that_would_leave_the_boxes_behind_is_refused(painted, step):
    with pytest.raises(TypeError, match="leave the boxes, masks or keypoints behind"):
        filled(YoloDataset(painted, 64, [step]))


@pytest.mark.parametrize(
    "step",
    [
        lambda image: FLIP(image[:, ::-1]),
        lambda image, boxes: (FLIP(image), boxes),
        v2.Compose([v2.Grayscale(3), np.array, v2.RandomInvert(1)]),
    ],
)
def test_a_v2_transform_never_ignores_an_array_in_silence(painted, step):
    with pytest.raises(TypeError) as caught:
        filled(YoloDataset(painted, 64, [step]))
    assert "gave an array to torchvision's Random" in f"{caught.value} {caught.value.__context__}"


@pytest.mark.parametrize("module", [timm, torchvision])
def test_the_installed_release_has_what_we_use(module):
    assert module.LIBRARY.is_trusted()
