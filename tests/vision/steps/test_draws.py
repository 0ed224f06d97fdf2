"""A step's draws settle what it does, and a canvas's targets follow its image together."""

import random

import numpy as np
import pytest
from torchvision import transforms

from shmring import vision
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.targets import Boxes, Target
from shmring.vision._steps.chain import Chain
from shmring.vision._steps.mixing import Frame
from shmring.vision._steps.step import Step
from tests.vision.pictures import photograph

pytestmark = pytest.mark.rest

albumentations = pytest.importorskip("albumentations")

FRAMES = [photograph(60, 81, seed) for seed in range(3)]


def darken(image, rng):
    return image // np.uint8(rng.integers(1, 9))


STEPS = [
    vision.RandomResizedCrop(32),
    vision.Resize(40),
    vision.CenterCrop((70, 50)),
    vision.RandomCrop(56, 6, True),
    vision.RandomCrop(70, 2, True, padding_mode="reflect"),
    vision.HorizontalFlip(),
    vision.VerticalFlip(),
    vision.RandomAffine(10, 0.1, 0.2, 5, p=0.7),
    vision.RandomRotation(30),
    vision.CropJitter(),
    vision.Letterbox(48),
    vision.HueSaturationExposure(),
    vision.ColorJitter(0.3, 0.3, 0.3, 0.1),
    vision.GaussianBlur(),
    vision.GaussianNoise(),
    vision.Grayscale(0.5),
    vision.Solarize(),
    vision.RandomErasing(),
    vision.RandomErasing(value="random"),
    vision.RandAugment(),
    vision.TrivialAugment(),
    darken,
    transforms.ColorJitter(0.4, 0.4),
    albumentations.RandomBrightnessContrast(p=1),
]


def test_every_step_is_in_the_list():
    classes = [getattr(vision, name) for name in vision.__all__]
    steps = {cls for cls in classes if isinstance(cls, type) and issubclass(cls, Step)}
    assert steps <= {type(step) for step in STEPS}


@pytest.mark.parametrize("transform", STEPS, ids=lambda step: type(step).__name__)
def test_the_same_draws_give_each_image_what_it_would_get_alone(transform):
    (step,) = Chain([transform])._steps
    for seed in range(6):
        rng = np.random.default_rng(seed)
        draws = step._draw((60, 81), rng)
        state = rng.bit_generator.state
        for frame in FRAMES:
            rng.bit_generator.state = state  # A foreign step's draws are the generator.
            canvas, alone = Canvas(frame), np.random.default_rng(seed)
            if draws is not None:
                step._apply(canvas, draws)
            assert np.array_equal(canvas.pixels(), vision.Compose([transform])(frame, alone))
            assert rng.bit_generator.state == alone.bit_generator.state


class Numbers(Target):
    """A number for each object, with no place of its own."""

    def __init__(self, numbers):
        self.numbers = numbers

    def move(self, matrix, size, leaves_border):
        return None

    def keep(self, stays):
        self.numbers = self.numbers[stays]

    def concat(self, parts):
        self.numbers = np.concatenate([part.numbers for part, _ in parts])


class Samples(Frame):
    """Each sample has four small boxes, whose classes are also its other target's numbers."""

    size, antialias = (48, 48), False

    def fit(self, canvas):
        step = vision.Letterbox(self.size)
        step._apply(canvas, step._draw(canvas.size))

    def random_sample(self, rng):
        corners, classes = rng.uniform(0, 50, (4, 2)), rng.integers(1000, size=4)
        boxes = Boxes(np.column_stack([corners, corners + 8, classes]))
        return Canvas(FRAMES[0], [Numbers(classes), boxes])


def test_an_object_that_is_dropped_or_added_is_so_in_every_target():
    steps = [*(step for step in STEPS if isinstance(step, Step)), vision.Mosaic(), vision.MixUp()]
    counts = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        chosen = random.Random(seed).sample(steps, 3)
        canvas = Chain(chosen, [Numbers, Boxes]).run(Samples().random_sample(rng), rng, Samples())
        numbers, boxes = canvas.targets
        assert numbers.numbers.tolist() == boxes.rows[:, 4].tolist(), chosen
        counts.add(len(boxes.rows))
    assert min(counts) < 4 < max(counts)
