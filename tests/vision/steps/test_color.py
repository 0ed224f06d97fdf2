import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from shmring.vision import (
    ColorJitter,
    GaussianBlur,
    GaussianNoise,
    HorizontalFlip,
    HueSaturationExposure,
    ImageList,
)
from tests.vision.pictures import difference, filled, photograph, save, transformed

pytestmark = pytest.mark.rest

PHOTO = photograph(60, 80)


@pytest.mark.parametrize("name", ["brightness", "contrast", "color", "sharpness"])
@pytest.mark.parametrize("factor", [0.3, 1.8])
def test_jitter_matches_pillow(tmp_path, name, factor):
    image = transformed(save(tmp_path / "a.png", PHOTO), [ColorJitter(**{name: (factor, factor)})])
    expected = getattr(ImageEnhance, name.title())(Image.fromarray(PHOTO)).enhance(factor)
    assert difference(image, expected)[1:-1, 1:-1].max() <= 2
    assert difference(image, PHOTO).mean() > 1


def test_hue_saturation_and_exposure_span_darknets_ranges(tmp_path):
    path = save(tmp_path / "red.png", np.full((2, 2, 3), (150, 75, 75), np.uint8))
    dataset = ImageList([(path, 0)], [HueSaturationExposure()])
    pixels = [filled(dataset, seed=seed)[0][0, 0] / 255 for seed in range(300)]
    hue, saturation, value = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in pixels]).T
    for values, ends in (
        ((hue + 0.5) % 1 - 0.5, (-0.1, 0.1)),
        (saturation, (0.5 / 1.5, 0.5 * 1.5)),
        (value * 255 / 150, (1 / 1.5, 1.5)),
    ):
        assert (values.min(), values.max()) == pytest.approx(ends, abs=0.02)


def test_blur_spreads_a_line_by_sigma(tmp_path):
    line = np.zeros((5, 41, 3), np.uint8)
    line[:, 20] = 255
    profile = transformed(save(tmp_path / "a.png", line), [GaussianBlur(2, p=1)])[2, :, 0]
    assert np.average((np.arange(41) - 20) ** 2, weights=profile) == pytest.approx(4, abs=0.3)


def test_noise_has_its_deviation_and_does_not_wrap(tmp_path):
    image = np.full((100, 100, 3), (0, 100, 255), np.uint8)
    noisy = transformed(save(tmp_path / "a.png", image), [GaussianNoise(8, p=1)])
    assert (noisy[..., 1].mean(), noisy[..., 1].std()) == pytest.approx((100, 8), abs=0.3)
    assert difference(noisy, image).max() < 50


def test_steps_that_are_off_change_nothing(tmp_path):
    steps = [HueSaturationExposure(p=0), ColorJitter(), GaussianBlur(p=0), GaussianNoise(p=0)]
    assert (transformed(save(tmp_path / "a.png", PHOTO), steps) == PHOTO).all()


def test_a_move_after_a_colour_step_reads_the_row_it_writes(tmp_path):
    steps = [ColorJitter((0.5, 0.5)), HorizontalFlip(1), ColorJitter((2, 2))]
    assert (
        difference(transformed(save(tmp_path / "a.png", PHOTO), steps), PHOTO[:, ::-1]).max() <= 1
    )
