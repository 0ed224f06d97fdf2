import albumentations as A
import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from shmring import BatchError, vision
from tests.vision.pictures import photograph

pytestmark = pytest.mark.rest

FRAMES = np.stack([photograph(60, 80, seed) for seed in range(4)])
CROP = vision.RandomResizedCrop(32)


def shifted(image, rng):
    return np.roll(image, rng.integers(20), axis=1)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [CROP, vision.HorizontalFlip(), vision.ColorJitter(0.4, 0.4, 0.4, 0.1)],
        [vision.CropJitter(), vision.RandAugment(), vision.GaussianNoise(p=1)],
        [vision.RandomErasing(1, value="random"), shifted, A.Rotate(p=1), v2.RandomCrop(40)],
    ],
)
def test_each_frame_gets_what_one_image_would_from_the_same_generator(steps):
    compose, frames = vision.Compose(steps), FRAMES.copy()
    for seed in range(5):
        rng = np.random.default_rng(seed)
        clip, next_draw = compose(frames, rng), rng.random()
        for frame, result in zip(FRAMES, clip, strict=True):
            rng = np.random.default_rng(seed)
            assert np.array_equal(result, compose(frame, rng))
            assert rng.random() == next_draw
        out = np.zeros_like(clip)
        assert compose(frames, np.random.default_rng(seed), out) is out
        assert np.array_equal(out, clip) and np.array_equal(frames, FRAMES)
        assert not np.shares_memory(clip, frames)


def test_without_a_generator_the_frames_still_share_their_draws():
    clip = vision.Compose([CROP])(FRAMES[[0, 0, 0]])
    assert (clip == clip[0]).all()


def test_views_give_a_clip_each():
    compose = vision.Compose([vision.Views([[CROP], [vision.RandomCrop(20)]])])
    clips = compose(FRAMES, np.random.default_rng(0))
    for clip, image in zip(clips, compose(FRAMES[3], np.random.default_rng(0)), strict=True):
        assert len(clip) == 4 and np.array_equal(clip[3], image)


def test_a_tensor_may_have_its_channels_first():
    compose, tensor = vision.Compose([CROP]), torch.from_numpy(FRAMES).permute(0, 3, 1, 2)
    clips = [compose(frames, np.random.default_rng(0)) for frames in (FRAMES, tensor)]
    assert np.array_equal(*clips)


@pytest.mark.parametrize(
    ("frames", "out", "error", "problem"),
    [
        (FRAMES[:0], None, ValueError, "no frames"),
        (FRAMES / 255, None, vision.ImageError, "float64"),
        (FRAMES, np.zeros((5, 32, 32, 3), np.uint8), ValueError, "every frame"),
        (FRAMES, np.zeros((4, 30, 32, 3), np.uint8), BatchError, r"\(30, 32\)"),
    ],
)
def test_a_clip_or_an_out_that_does_not_fit_is_an_error(frames, out, error, problem):
    with pytest.raises(error, match=problem):
        vision.Compose([CROP])(frames, out=out)
