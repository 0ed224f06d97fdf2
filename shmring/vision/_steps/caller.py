"""Calls a user's function with the form of image that it was written for: an array, or Pillow's.

Nothing says which that is, so the first calls try an array, and then Pillow if that fails. Once the
form is known, each image is passed once, and an error is simply raised. Each worker finds the form
at a different sample, so a sample's result must not depend on whether it is known yet.
"""

import contextlib
import enum
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from shmring._compat import transforms
from shmring._compat.draws import SavedDraws
from shmring.vision._arguments import Array, Rng, is_image
from shmring.vision._canvas.canvas import Canvas

# A function that acts at random may return many arrays untouched before it first needs Pillow.
# After this many, it is taken to want arrays.
_MOST_UNCHANGED = 1000
_WRONG_TYPE = (AttributeError, TypeError)


class _Form(enum.Enum):
    ARRAY = enum.auto()
    # The draws of torchvision and timm come from the sample's generator.
    PILLOW = enum.auto()
    # Their draws are not redirected. This is for a function that has drawn, or returned an array
    # untouched, while it was tried on arrays: it must go on drawing as it did then.
    PILLOW_WITH_OWN_DRAWS = enum.auto()


class Caller:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._form: _Form | None = None
        self._unchanged = 0  # How many arrays it has returned untouched.

    def __call__(self, canvas: Canvas, rng: Rng, arguments: dict[str, Any]) -> Any:
        def call(form: _Form, image: Array) -> Any:
            if form is _Form.ARRAY:
                return self._function(image, **arguments)
            # Transforms inside a function cannot be checked until the function calls them.
            with transforms.refusing_moves() if canvas.targets else contextlib.nullcontext():
                if form is _Form.PILLOW:
                    return transforms.call_with_pillow(self._function, image, rng, arguments)
                return self._function(transforms.as_pillow(image), **arguments)

        if self._form is not None:
            return call(self._form, canvas.copy())
        draws = SavedDraws(rng)
        try:
            result = call(_Form.ARRAY, canvas.copy())
        except (*_WRONG_TYPE, ValueError) as error:
            return self._decide(error, call, canvas.copy(), draws)
        self._unchanged += 1
        is_unchanged = is_image(result) and np.array_equal(result, canvas.copy())
        if not is_unchanged or self._unchanged >= _MOST_UNCHANGED:
            self._form = _Form.ARRAY
        return result

    def _decide(
        self, error: Exception, call: Callable[[_Form, Array], Any], image: Array, draws: SavedDraws
    ) -> Any:
        """The function has failed on an array. Find its form, and return its result or raise."""
        drew = draws.have_moved()
        pillow = _Form.PILLOW_WITH_OWN_DRAWS if drew or self._unchanged else _Form.PILLOW
        has_pillow = importlib.util.find_spec("PIL") is not None
        if has_pillow and _asks_for_pillow(error):
            self._form = pillow
            draws.restore()
            return call(pillow, image)
        # If it works on other arrays, the error is about this image and not about its form.
        if not has_pillow or (self._unchanged and not drew) or _works_on_noise(call, image, draws):
            self._form = _Form.ARRAY
            raise error
        draws.restore()
        try:
            result = call(pillow, image)
        except Exception as second:
            # It fails on both. A TypeError or AttributeError points to the form that is wrong.
            if isinstance(error, _WRONG_TYPE) and not isinstance(second, _WRONG_TYPE):
                self._form = pillow
                raise
            self._form = _Form.ARRAY
            raise error  # noqa: B904 (the second is its context, not its cause)
        self._form = pillow
        return result


def _asks_for_pillow(error: Exception) -> bool:
    """Whether the function used a method of Pillow's on an array, or gave it to torchvision."""
    if isinstance(error, AttributeError) and isinstance(error.obj, np.ndarray):
        return hasattr(transforms.as_pillow(np.zeros((1, 1, 3), np.uint8)), error.name or "")
    return isinstance(error, transforms.ArrayRefusedError)


def _works_on_noise(call: Callable[[_Form, Array], Any], image: Array, draws: SavedDraws) -> bool:
    draws.restore()
    try:
        call(_Form.ARRAY, np.random.default_rng(0).integers(0, 256, image.shape, np.uint8))
    except Exception:
        return False
    return True
