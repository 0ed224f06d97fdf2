"""Whether a user's function gets an array or a Pillow image is decided once."""

import itertools
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from shmring._engine import seeding
from shmring.vision import Compose
from tests.vision.pictures import photograph

pytestmark = pytest.mark.rest

PHOTO, BLACK = photograph(8, 12), np.zeros((8, 12, 3), np.uint8)


def recorded(function):
    """The steps, and the type of each image that the function has been given."""
    calls = []

    def step(image):
        calls.append(type(image))
        return function(image)

    return Compose([step]), calls


def needs_pillow(image):
    if not isinstance(image, Image.Image):
        raise TypeError("Give me a Pillow image.")
    return ImageOps.flip(image)


def by_size(image):
    width, height = image.size
    if not image.getbbox():
        raise ValueError("black")
    return image.transform((width, height), Image.Transform.EXTENT, (0, height, width, 0))


def by_method(image):
    if not image.getbbox():
        raise ValueError("black")
    return ImageOps.flip(image)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (by_method, 1),
        (by_size, 2),
        (needs_pillow, 2),
        (lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM), 2),
    ],
)
def test_once_decided_a_function_runs_once_for_each_image(function, arrays):
    steps, calls = recorded(function)
    assert all(np.array_equal(steps(PHOTO), PHOTO[::-1]) for _ in range(5))
    assert calls == [np.ndarray] * arrays + [Image.Image] * 5


@pytest.mark.parametrize("kind", [ValueError, TypeError, AttributeError, KeyError])
@pytest.mark.parametrize("good_first", [False, True])
def test_an_array_functions_own_error_arrives(kind, good_first):
    def refuse_black(image):
        if isinstance(image, np.ndarray) and not image.any():
            raise kind("black")
        return image

    steps, calls = recorded(refuse_black)
    if good_first:
        steps(PHOTO)
    for _ in range(3):
        with pytest.raises(kind, match="black"):
            steps(BLACK)
    assert np.array_equal(steps(PHOTO), PHOTO) and set(calls) == {np.ndarray} and len(calls) <= 5


@pytest.mark.parametrize("function", [by_method, by_size])
def test_a_pillow_functions_own_error_arrives(function):
    steps, calls = recorded(function)
    for _ in range(2):
        with pytest.raises(ValueError, match="black"):
            steps(BLACK)
    assert np.array_equal(steps(PHOTO), PHOTO[::-1]) and calls.count(Image.Image) == 3


@pytest.mark.parametrize("has_pillow", [True, False])
def test_a_function_that_fails_on_both_gives_its_error_for_the_array(has_pillow, monkeypatch):
    if not has_pillow:
        monkeypatch.setitem(sys.modules, "PIL", None)
    steps, calls = recorded(lambda image: image.reshape(5))
    for _ in range(2):
        calls.clear()
        with pytest.raises(ValueError, match="cannot reshape"):
            steps(PHOTO)
    assert calls == [np.ndarray]


DRAWS = {
    "rng": lambda rng: rng.random(),
    "random": lambda rng: random.random(),
    "numpy": lambda rng: np.random.random(),
    "torch": lambda rng: torch.rand(1).item(),
}


@pytest.mark.filterwarnings("ignore:A global generator")
@pytest.mark.parametrize("source", DRAWS)
@pytest.mark.parametrize("flip", [by_method, needs_pillow])
def test_a_sample_is_the_same_before_and_after_the_decision(source, flip):
    def sometimes(image, rng):
        return flip(image) if DRAWS[source](rng) < 0.5 else image

    def sample(steps, seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        return steps(PHOTO, rng).tobytes(), [draw(rng) for draw in DRAWS.values()]

    kept = Compose([sometimes])
    samples = [sample(kept, seed) for seed in range(12)]
    assert samples == [sample(Compose([sometimes]), seed) for seed in range(12)]
    assert {image for image, _ in samples} == {PHOTO.tobytes(), PHOTO[::-1].tobytes()}


def test_the_decision_goes_with_a_pickle():
    steps = Compose([by_size])
    steps(PHOTO)
    assert np.array_equal(pickle.loads(pickle.dumps(steps))(PHOTO), PHOTO[::-1])


@pytest.mark.parametrize("source", DRAWS)
def test_a_draw_from_a_global_generator_is_warned_of_once(source, recwarn):
    steps = Compose([lambda image, rng: np.full_like(image, 255 * DRAWS[source](rng))])
    for _ in range(3):
        steps(PHOTO)
    told = ["A global generator" in str(warning.message) for warning in recwarn]
    assert told == ([] if source == "rng" else [True])


@pytest.mark.filterwarnings("error")
def test_a_loader_that_seeds_on_another_thread_changes_nothing():
    def seeded_meanwhile(image):
        seeding.seed_globals(next(batches))
        return by_method(image)

    def draw_after(step):
        Compose([step])(PHOTO, rng := np.random.default_rng(0))
        return rng.random()

    batches = itertools.count()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(draw_after, seeded_meanwhile).result() == draw_after(by_method)
