"""Users' functions and other libraries' transforms as steps.

They get an image of their own, never the cache's or the row, and what they return is checked.
"""

import copy
import functools
import inspect
import random
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from shmring._compat import albumentations, transforms
from shmring._compat.draws import GlobalWatch
from shmring._warnings import warn_caller
from shmring.vision._arguments import Array, Rng, Size, as_array, describe, is_image
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.maps import Instances, PixelMap
from shmring.vision._canvas.targets import Boxes, Kinds, Points
from shmring.vision._steps import albumentations_targets as exchange
from shmring.vision._steps import probe
from shmring.vision._steps.caller import Caller
from shmring.vision._steps.step import Step

# What a function may ask for by name. Without boxes, only the first is offered.
_OFFERED = ("rng", "boxes", "classes")
# As a share of the image's side. Albumentations raises on a box that is any narrower.
_LEAST_SIDE = 5e-7
# A step's first calls are checked for draws from the global generators.
_WATCHED_CALLS = 32


class _Foreign(Step[Rng]):
    """Other people's code draws while it runs, so this step's draws are the generator itself.

    To treat a second image alike, first put the generator back in the state that `_draw` left.
    """

    _name: str
    _calls_to_watch = _WATCHED_CALLS

    def size_after(self, size: Size | None) -> None:
        return None

    def _draw(self, size: Size, rng: Rng) -> Rng:
        return rng

    def _apply(self, canvas: Canvas, draws: Rng) -> None:
        watch = GlobalWatch() if self._calls_to_watch > 0 else None
        with transforms.refusing_arrays(is_image):
            self._run(canvas, draws)
        if watch is None:
            return
        self._calls_to_watch -= 1
        if watch.saw_a_draw():
            self._calls_to_watch = 0
            warn_caller(
                "A global generator of random, numpy or torch was used while the transform "
                f"{self._name} ran. The sample's generator does not fix such draws, and with "
                "threads_per_worker above 1 they differ from run to run. Draw from an argument "
                "`rng`, and put another library's transform in the list of steps itself.",
                RuntimeWarning,
            )

    @abstractmethod
    def _run(self, canvas: Canvas, rng: Rng) -> None: ...

    def _refuse_seen_moves(self, kinds: Kinds) -> None:
        """For a step that is never given maps or keypoints."""
        trial = copy.copy(self)  # What it learns about the function stays with the copy.
        trial._calls_to_watch = 0

        def run(image: Array, rng: Rng) -> Array:
            trial._apply(canvas := Canvas(image), rng)
            return canvas.copy()

        if any(kind is not Boxes for kind in kinds) and probe.is_seen_to_move(run):
            raise TypeError(
                f"The transform {self._name} moves pixels, and would leave the masks, depth or "
                "keypoints behind. Use a geometric step of shmring.vision or Albumentations."
            )


class Function(_Foreign):
    """Calls `function(image)`, adding whichever of `rng`, `boxes` and `classes` it names."""

    def __init__(self, function: Callable[..., Any], kinds: Kinds) -> None:
        self.function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        try:
            parameters = list(inspect.signature(function).parameters.values())[1:]
        except TypeError, ValueError:
            parameters = []
        offered = _OFFERED if Boxes in kinds else _OFFERED[:1]
        self._wanted = [p.name for p in parameters if p.name in offered]
        if "boxes" in self._wanted and len(kinds) > 1:
            raise TypeError(
                f"The transform {self._name} takes boxes, but cannot move their masks or "
                "keypoints. Use geometric steps of shmring.vision or Albumentations."
            )
        for p in parameters:
            variadic = p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if p.name not in offered and p.default is p.empty and not variadic:
                raise TypeError(
                    f"The transform {self._name} needs an argument {p.name!r}. After the image, "
                    f"a function may ask by name for: {', '.join(offered)}."
                )
        self._refuse_seen_moves(kinds)

    @functools.cached_property
    def _call(self) -> Caller:
        return Caller(self.function)

    def _run(self, canvas: Canvas, rng: Rng) -> None:
        offered: dict[str, Any] = {"rng": rng}
        boxes = canvas.target(Boxes)
        if boxes is not None:
            offered["boxes"] = boxes.rows[:, :4].astype(np.float32)
            offered["classes"] = boxes.rows[:, 4].astype(np.int64)
        arguments = {name: offered[name] for name in self._wanted}
        if boxes is None or "boxes" not in self._wanted:
            _run_in_place(canvas, lambda: self._call(canvas, rng, arguments), self._name)
            return
        result = self.function(canvas.copy(), **arguments)
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise TypeError(
                f"The transform {self._name} takes boxes, so it must return (image, boxes) or "
                f"(image, boxes, classes), not {describe(result)}."
            )
        _take_image(canvas, result[0], self._name)
        classes = result[2] if len(result) == 3 else offered["classes"]
        _take_boxes(canvas, boxes, result[1], classes, self._name)


class LibraryTransform(_Foreign):
    """Runs a transform of torchvision, timm or Pillow, with draws from the sample's generator."""

    def __init__(self, transform: Any, kinds: Kinds) -> None:
        transforms.refuse_normalize(transform)
        if kinds:
            transforms.refuse_moves(transform)
        transforms.redirect_draws()
        self.transform = transform
        self._name = getattr(transform, "__name__", type(transform).__name__)
        self._takes_arrays = transforms.takes_arrays(transform)
        self._refuse_seen_moves(kinds)

    @functools.cached_property
    def _call(self) -> Caller:
        return Caller(self.transform)

    def _run(self, canvas: Canvas, rng: Rng) -> None:
        _run_in_place(canvas, lambda: self._result(canvas, rng), self._name)

    def _result(self, canvas: Canvas, rng: Rng) -> Any:
        if not self._takes_arrays:
            return transforms.call_with_pillow(self.transform, canvas.copy(), rng, {})
        with transforms.drawing_from(rng):
            return self._call(canvas, rng, {})


class Albumentations(_Foreign):
    """Runs a pipeline, or one of its transforms, with draws from the sample's generator."""

    _name = "of Albumentations"

    def __init__(self, pipeline: Any, kinds: Kinds) -> None:
        maps = sum(issubclass(kind, PixelMap) for kind in kinds)
        mask_names = exchange.mask_names(maps) if maps or Points in kinds else []
        self.pipeline = albumentations.own_pipeline(
            pipeline, Boxes in kinds, Points in kinds, mask_names
        )
        if Points in kinds or Instances in kinds:
            albumentations.refuse_reflections(self.pipeline)
        if mask_names:
            for kind, target in ((Boxes, "bboxes"), (Points, "keypoints")):
                if kind in kinds:
                    self._refuse_lambdas_that_leave(target)
            self._refuse_lambdas_that_leave("mask")  # Masks also tell of a mirror, for keypoints.
        # A pipeline keeps its generator on itself, so each thread needs a copy.
        self._local = threading.local()

    def _refuse_lambdas_that_leave(self, target: str) -> None:
        def run(part: Any, image: Array, rng: Rng) -> Any:
            return part(image=image.copy(), force_apply=True)["image"]

        for part in albumentations.lambdas_without(target, self.pipeline):
            if probe.is_seen_to_move(functools.partial(run, part)):
                raise TypeError(
                    f"A Lambda of Albumentations moves the image's pixels, but not its {target}. "
                    f"Give it a function for that too, as {target}=."
                )

    def __getstate__(self) -> dict[str, Any]:
        return {"pipeline": self.pipeline}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.pipeline, self._local = state["pipeline"], threading.local()

    @property
    def _may_mirror(self) -> bool:
        return albumentations.may_mirror(self.pipeline)

    @functools.cached_property
    def _moves_pixels(self) -> bool:
        return albumentations.moves_pixels(self.pipeline)

    def _run(self, canvas: Canvas, rng: Rng) -> None:
        if not hasattr(self._local, "pipeline"):
            self._local.pipeline = copy.deepcopy(self.pipeline)
        pipeline, boxes = self._local.pipeline, canvas.target(Boxes)
        pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        moving = canvas.targets if self._moves_pixels else ()
        maps = [target for target in moving if isinstance(target, PixelMap)]
        points = [target for target in moving if isinstance(target, Points)]
        given = {"image": canvas.copy()}
        if boxes is not None:
            sides = (boxes.rows[:, 2:4] - boxes.rows[:, :2]) / canvas.size[::-1]
            canvas.keep((sides >= _LEAST_SIDE).all(axis=1))
            numbered = np.column_stack([boxes.rows, np.arange(len(boxes.rows))])
            given["bboxes"] = numbered.astype(np.float32)
        if maps or points:
            given |= exchange.inputs_for(maps, points, canvas.size)

        result = pipeline(**given)

        has_moved = exchange.has_moved(given, result) if maps or points else self._moves_pixels
        if has_moved:
            _take_image(canvas, result["image"], self._name)
        else:
            _run_in_place(canvas, lambda: result["image"], self._name)
        if maps or points:
            exchange.take_results(maps, points, result, canvas.size)
        if boxes is not None:
            rows = np.reshape(result["bboxes"], (-1, 6))
            if len(canvas.targets) > 1:
                canvas.keep(exchange.distinct(rows[:, 5]))
            _take_boxes(canvas, boxes, rows[:, :4], rows[:, 4], self._name)


def _run_in_place(canvas: Canvas, run: Callable[[], Any], name: str) -> None:
    """Run a transform that knows nothing of targets, and raise if it is seen to move pixels."""
    size, has_only_boxes = canvas.size, all(isinstance(one, Boxes) for one in canvas.targets)
    before = None if has_only_boxes else canvas.pixels()
    _take_image(canvas, run(), name)
    if before is not None and (canvas.size != size or _is_rearranged(before, canvas.read_only())):
        raise ValueError(
            f"The transform {name} moved the image's pixels, but left its masks, depth or "
            "keypoints. Use a geometric step of shmring.vision or Albumentations. The latter's "
            "Lambda needs a function for the mask too."
        )
    if canvas.targets and canvas.size != size:
        raise ValueError(
            f"The transform {name} changed the image from {size} to {canvas.size} "
            "but left its boxes. Take an argument `boxes`, and return (image, boxes)."
        )


def _is_rearranged(before: Array, after: Array) -> bool:
    """Whether the same colours now lie in other places, as after a flip, a turn or a roll."""
    if cv2.sumElems(before) != cv2.sumElems(after) or np.array_equal(before, after):
        return False
    old, new = (image.reshape(-1, 3) @ (1, 2**8, 2**16) for image in (before, after))
    # In a drawing, two colours may just trade places. Then each old colour has one new colour.
    is_recoloured = len(np.unique(old * 2**24 + new)) == len(np.unique(old))
    return not is_recoloured and np.array_equal(np.sort(old), np.sort(new))


def _take_image(canvas: Canvas, image: Any, name: str) -> None:
    image = as_array(image)
    if not is_image(image):
        raise TypeError(
            f"The transform {name} returned {describe(image)}, but a step must return RGB uint8, "
            "height x width x 3. Convert to float with device_transform=Normalize(...)."
        )
    canvas.replace(np.ascontiguousarray(image), owned=False)


def _take_boxes(canvas: Canvas, boxes: Boxes, returned: Any, classes: Any, name: str) -> None:
    """Replace the canvas's `boxes` by those that a transform has `returned`.

    It may have added, dropped or reordered boxes. Any other targets must already be in that order.
    """
    corners: Array = np.asarray(returned, np.float64) if len(returned) else np.empty((0, 4))
    if corners.shape != (len(classes), 4):
        raise ValueError(
            f"The transform {name} returned boxes of shape {corners.shape} for {len(classes)} "
            "classes. To add or remove boxes, return (image, boxes, classes)."
        )
    if not np.isfinite(corners).all() or (corners[:, 2:] < corners[:, :2]).any():
        raise ValueError(
            f"The transform {name} returned a box that is not x1, y1, x2, y2 with x1 <= x2 and "
            f"y1 <= y2: {corners.tolist()}. After a flip, swap the two sides."
        )
    boxes.rows = np.column_stack([corners, classes])
    canvas.keep(boxes.clip(canvas.size))
