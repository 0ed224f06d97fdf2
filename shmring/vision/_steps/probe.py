"""Finds out whether a user's function moves pixels, which nothing about it says.

It runs with the same draws on two images that differ in one spot. If the results differ elsewhere
and not there, the function has moved that spot.
"""

from collections.abc import Callable

import cv2
import numpy as np

from shmring._engine import seeding
from shmring.vision._arguments import Array, Rng

_TRIALS = 16  # A function may act only at random.
_SIDE, _SPOT, _MARGIN = 256, 4, 1  # In pixels.
_CLEAR_CHANGE = 64  # In levels.

Run = Callable[[Array, Rng], Array]


def is_seen_to_move(run: Run) -> bool:
    try:
        return any(seeding.preserving_globals(_moves_spot, run, seed) for seed in range(_TRIALS))
    except Exception:
        return False  # It may need images of another size. A real fault shows on the first sample.


def _moves_spot(run: Run, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, (_SIDE, _SIDE, 3), np.uint8)
    top, left = rng.integers(_MARGIN, _SIDE - _SPOT - _MARGIN, 2)

    def result_with(level: int) -> Array:
        image[top : top + _SPOT, left : left + _SPOT] = level
        seeding.seed_globals("probe", seed)
        return run(image, np.random.default_rng(seed))

    dark, bright = result_with(0), result_with(255)
    if not dark.shape == bright.shape == image.shape:
        return False  # A change of size is checked on every sample.
    change = cv2.absdiff(dark, bright)
    at_spot = change[top - _MARGIN :, left - _MARGIN :][
        : _SPOT + 2 * _MARGIN, : _SPOT + 2 * _MARGIN
    ]
    if change.max() < _CLEAR_CHANGE or at_spot.max() > change.max() / 4:
        return False
    return np.array_equal(dark, result_with(0))  # Otherwise it draws from a generator of its own.
