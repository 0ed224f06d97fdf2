"""A user's list of transforms, checked once and run for each sample."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from shmring._compat import albumentations
from shmring._compat.transforms import is_from_library
from shmring.errors import BatchError
from shmring.vision._arguments import Array, Rng, Size, global_rng, is_image
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.targets import Boxes, Kinds
from shmring.vision._decode.decoded import encoded_or_pixels
from shmring.vision._decode.reading import WHITE, ImageFile
from shmring.vision._decode.source import Source
from shmring.vision._device.mix_batch import MixBatch
from shmring.vision._device.normalize import Normalize
from shmring.vision._steps.foreign import Albumentations, Function, LibraryTransform
from shmring.vision._steps.mixing import Frame, Mixer, Mosaic
from shmring.vision._steps.step import Step


class Chain:
    """Steps in order, for samples that have targets of these `kinds`.

    Samples with boxes may be mixed in any way. Others only by a mosaic, with `takes_mosaics`.
    """

    def __init__(
        self, transforms: Iterable[Any], kinds: Kinds = (), takes_mosaics: bool = False
    ) -> None:
        self._steps: list[Any] = [_as_step(transform, kinds) for transform in _as_list(transforms)]
        for step in self._steps:
            may_mix = Boxes in kinds or (takes_mosaics and isinstance(step, Mosaic))
            if isinstance(step, Mixer) and not may_mix:
                raise step._refusal()

    def size_after(self, size: Size | None) -> Size | None:
        """As `Step.size_after`, for all the steps."""
        for step in self._steps:
            size = step.size_after(size)
        return size

    @property
    def may_move_pixels(self) -> bool:
        return any(step._may_move_pixels for step in self._steps)

    @property
    def may_mirror(self) -> bool:
        return any(step._may_mirror for step in self._steps)

    @property
    def images(self) -> int:
        """The most images that one sample is made of."""
        return math.prod(step.images for step in self._steps if isinstance(step, Mixer) and step.p)

    def run(
        self, canvas: Canvas, rng: Rng, frame: Frame | None = None, stop: int | None = None
    ) -> Canvas:
        """Apply the steps before `stop`, or all. A chain with mixers needs a `frame`."""
        for position, step in enumerate(self._steps[:stop]):
            if frame is None or not isinstance(step, Mixer):
                step.apply(canvas, rng)
            elif rng.random() < step.p:
                next_partner = partial(self._partner, frame, rng, position)
                step.mix(canvas, next_partner, frame.around(canvas), rng)
        return canvas

    def _partner(self, frame: Frame, rng: Rng, stop: int) -> Canvas:
        return self.run(frame.random_sample(rng), rng, frame, stop)


class Views:
    """As the last of a dataset's steps: one image for each list of steps, from one decode."""

    def __init__(self, views: Iterable[Iterable[Any]]) -> None:
        self._chains = [Chain(steps) for steps in views]
        if not self._chains:
            raise ValueError("Views needs at least one list of steps.")


class Compose:
    """A list of steps as a function, for a dataset of your own."""

    _kinds: Kinds = ()

    def __init__(self, steps: Iterable[Any]) -> None:
        self._steps = steps = _as_list(steps)
        self._views = steps[-1]._chains if steps and isinstance(steps[-1], Views) else []
        self._chain = Chain(steps[:-1] if self._views else steps)

    def __call__(self, image: Any, rng: Rng | None = None, out: Any = None) -> Any:
        """The result for a path, encoded bytes, a Pillow image or an array. With `Views`, a list.

        `out` is the array to write, such as a row of a slot, or a list of one for each view. A
        clip, T x height x width x 3, gives a clip: each frame gets the draws that one image would.
        """
        rng = rng or global_rng()
        if getattr(image, "ndim", 0) == 4:
            return self._run_on_clip(image, rng, out)
        found = encoded_or_pixels(image, WHITE, "The image")
        source = found if isinstance(found, np.ndarray) else ImageFile(found)
        rows = None if out is None else list(out) if self._views else [out]
        if rows is not None and (len(rows) != self._view_count or not all(map(is_image, rows))):
            raise ValueError("out must be RGB uint8, height x width x 3: one for each view.")
        results = []
        for view, canvas in enumerate(self._canvases(source, rng, rows)):
            if rows is None:
                results.append(canvas.pixels())
            elif canvas.size != rows[view].shape[:2]:
                raise BatchError(
                    f"The steps give an image of {canvas.size}, but out has {rows[view].shape[:2]}."
                )
            else:
                canvas.render(rows[view])
                results.append(rows[view])
        return results if self._views else results[0]

    def _run_on_clip(self, frames: Any, rng: Rng, out: Any) -> Any:
        if not len(frames):
            raise ValueError("The clip has no frames.")
        start = rng.bit_generator.state
        if out is None:  # The first frame shows what size the result has.
            first = self(frames[0], rng)
            images = first if self._views else [first]
            clips = [np.empty((len(frames), *image.shape), np.uint8) for image in images]
            for clip, image in zip(clips, images, strict=True):
                clip[0] = image
        else:
            clips = list(out) if self._views else [out]
            if not all(np.ndim(clip) == 4 and len(clip) == len(frames) for clip in clips):
                raise ValueError(
                    f"out must be {len(frames)} x height x width x 3, to hold every frame."
                )
        for number in range(1 if out is None else 0, len(frames)):
            rng.bit_generator.state = start
            rows = [clip[number] for clip in clips]
            self(frames[number], rng, rows if self._views else rows[0])
        return clips if self._views else clips[0]

    @cached_property
    def _view_count(self) -> int:
        return len(self._views) or 1

    @property
    def _may_move_pixels(self) -> bool:
        return any(chain.may_move_pixels for chain in (self._chain, *self._views))

    def _sizes(self) -> list[Size] | None:
        """The size of each view, or None if any depends on the image."""
        shared = self._chain.size_after(None)
        sizes = [chain.size_after(shared) for chain in self._views] or [shared]
        known = [size for size in sizes if size is not None]
        return known if len(known) == len(sizes) else None

    def _canvases(
        self, source: Array | Source, rng: Rng, rows: Sequence[Array] | None = None
    ) -> list[Canvas]:
        """One for each view, with the steps applied. Steps may have written to its row."""
        if not self._views:
            return [self._chain.run(Canvas(source, (), rows[0] if rows else None), rng)]
        shared = self._chain.run(Canvas(source), rng).read_only()
        return [
            chain.run(Canvas(shared, (), rows[view] if rows else None), rng)
            for view, chain in enumerate(self._views)
        ]


class ComposeWithTargets(Compose):
    """The steps of a dataset whose samples have targets. It has no views."""

    def __init__(self, steps: Iterable[Any], kinds: Kinds, takes_mosaics: bool) -> None:
        self._steps, self._views, self._kinds = _as_list(steps), [], kinds
        self._chain = Chain(self._steps, kinds, takes_mosaics)


def _as_list(transforms: Any) -> list[Any]:
    if albumentations.is_transform(transforms) or not isinstance(transforms, Iterable):
        transforms = [] if transforms is None else [transforms]
    nested = (step._steps if isinstance(step, Compose) else [step] for step in transforms)
    return [step for steps in nested for step in steps]


def _as_step(transform: Any, kinds: Kinds) -> Step[Any] | Mixer[Any]:
    if isinstance(transform, Views):
        raise TypeError(
            "Views must be the last step, and cannot go with boxes, masks, depth or keypoints, or "
            "inside Views."
        )
    if isinstance(transform, Step | Mixer):
        return transform
    if isinstance(transform, Normalize | MixBatch):
        name = type(transform).__name__
        raise TypeError(
            f"{name} works on whole batches. Take it out of transforms, and give the loader "
            f"device_transform={name}(...)."
        )
    if is_from_library(transform):
        return LibraryTransform(transform, kinds)
    if isinstance(transform, type):
        raise TypeError(f"transforms holds the class {transform.__name__}. Add the parentheses.")
    if albumentations.is_transform(transform):
        return Albumentations(transform, kinds)
    if not callable(transform):
        raise TypeError(f"transforms must be a list of steps and functions, but has {transform!r}.")
    return Function(transform, kinds)
