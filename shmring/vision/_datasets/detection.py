"""The detection dataset: images, their boxes in flat arrays, and the rows they are written to."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shmring._arguments import choice
from shmring._batch.spec import Field
from shmring.errors import BatchError
from shmring.vision._arguments import (
    Array,
    ColorLike,
    PathLike,
    Rng,
    Size,
    SizeLike,
    as_flag,
    as_number,
    as_size,
    global_rng,
)
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.maps import Instances
from shmring.vision._canvas.targets import Boxes, Points, Target
from shmring.vision._datasets.base import FileDataset, SizedIndex, subset
from shmring.vision._datasets.yolo_targets import YoloTargets, target_fields, write_targets
from shmring.vision._decode.reader import CacheLike, ReadOptions
from shmring.vision._decode.reading import MAX_PIXELS, WHITE
from shmring.vision._fields import Keypoints
from shmring.vision._labels.annotations import Annotations, read_annotations
from shmring.vision._labels.outlines import OutlineTable
from shmring.vision._labels.paths import PathTable
from shmring.vision._steps.chain import Chain
from shmring.vision._steps.geometry import GREY, Resize, cover
from shmring.vision._steps.letterbox import Letterbox
from shmring.vision._steps.mixing import Frame

Spec = dict[str, Field]

# A subclass's `__getitem__` has no argument for the size that its batch has drawn. So while
# `__getitems__` calls it, this holds the dataset and the fields of that size.
_current_batch: ContextVar[tuple[object, Spec | None]] = ContextVar("batch", default=(None, None))


class Detection(FileDataset):
    """The base of `YoloDataset` and `CocoDataset`, which differ in where the boxes come from."""

    _outlines: OutlineTable | None = None
    _points: Array | None = None  # Each box's keypoints, in shares of its image.
    _mirrored_order: Array | None = None

    @property
    def spec(self) -> Spec | Callable[[Rng], Spec]:
        """The fields, or with several sizes a function that draws those of one batch."""
        return self._specs[0] if len(self._specs) == 1 else self._draw_spec

    def fill(self, index: int, out: Any, rng: Rng) -> None:
        row = out["image"]
        frame = _Frame(self, row.shape[:2], self._antialias, crops=type(index) is SizedIndex)
        index = self._checked(index)
        canvas = self._chain.run(self._canvas(index, row), rng, frame)
        frame.fit(canvas)
        canvas.render(row)
        target = canvas.target(Boxes)
        assert target is not None
        boxes = target.rows
        out["count"] = count = len(boxes)
        self._check_boxes(index, boxes)
        if self._outlines is not None and (instances := canvas.target(Instances)):
            instances.write(out["masks"])
        if not count:
            return
        if self._points is not None and (points := canvas.target(Points)):
            out["keypoints"][:count] = points.values
        out["boxes"][:count] = boxes[:, :4]
        out["classes"][:count] = boxes[:, 4]
        if self.targets is not None:
            write_targets(self.targets, boxes, len(self.classes), out)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One sample, at the first of the sizes, so that any loader can stack them."""
        dataset, drawn = _current_batch.get()
        spec = drawn if drawn and dataset is self else self._specs[0]
        return self._sample(index, spec, global_rng())

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """A batch's samples at one drawn size. torch's DataLoader calls this."""
        rng = global_rng()
        spec = self._draw_spec(rng)
        if not self._overrides_getitem(Detection):
            return [self._sample(index, spec, rng) for index in indices]
        token = _current_batch.set((self, spec))
        try:
            return [self[index] for index in indices]
        finally:
            _current_batch.reset(token)

    def _set_steps(
        self,
        size: SizeLike | Sequence[SizeLike],
        transforms: Iterable[Any],
        targets: YoloTargets | None,
        letterbox: bool,
        fill: ColorLike,
        antialias: bool,
        masks: bool,
        keypoints: bool | Keypoints,
    ) -> None:
        if targets is not None and not isinstance(targets, YoloTargets):
            raise TypeError(f"targets must be YoloTargets(...) or None, not {targets!r}.")
        letterbox = as_flag("letterbox", letterbox, default=True)
        self.sizes, self.targets = _as_sizes(size), targets
        kinds: list[type[Target]] = [Boxes]
        if as_flag("masks", masks):
            kinds.append(Instances)
        if not isinstance(keypoints, Keypoints) and keypoints not in (True, False, None):
            raise TypeError(
                f"keypoints must be True, False or Keypoints(flip_pairs=...), not {keypoints!r}."
            )
        if keypoints:
            kinds.append(Points)
        self._chain = Chain(transforms, kinds)
        self._antialias = as_flag("antialias", antialias)
        # The last step for each size: a Letterbox or a Resize, which need no generator.
        self._fits: dict[Size, Any] = {
            size: Letterbox(size, fill=fill, antialias=antialias)
            if letterbox
            else Resize(size, antialias=antialias)
            for size in self.sizes
        }

    def _set_samples(
        self,
        found: Annotations,
        keypoints: bool | Keypoints,
        max_boxes: int | None,
        fraction: float,
        seed: int,
        options: ReadOptions,
    ) -> Array:
        """Keep a `fraction` of the images and their boxes. Returns the indices of those kept."""
        chosen = subset(len(found.paths), fraction, seed)
        paths = PathTable("/", (found.paths[index] for index in chosen))
        self._set_files(paths, options)
        self.classes = found.classes
        counts = [len(found.boxes[index]) for index in chosen]
        self._boxes = np.concatenate([found.boxes[index] for index in chosen])
        self._box_ends = np.cumsum([0, *counts], dtype=np.int64)
        if found.outlines is not None:
            self._outlines = OutlineTable([found.outlines[index] for index in chosen])
        if (poses := found.poses) is not None:
            if isinstance(keypoints, Keypoints) and keypoints.flip_pairs is not None:
                self._mirrored_order = keypoints._mirrored_order(poses.count)
            else:
                self._mirrored_order = poses.stated_order(self._chain.may_mirror)
            image_of_box = np.arange(len(found.boxes)).repeat([len(rows) for rows in found.boxes])
            self._points = poses.upright_points(self._mirrored_order)[np.isin(image_of_box, chosen)]
        self.max_boxes: int = max(1, max(counts) * self._chain.images)
        if max_boxes is not None:
            if as_number("max_boxes", max_boxes) < self.max_boxes:
                raise ValueError(
                    f"max_boxes={max_boxes} would drop boxes: a sample may have {self.max_boxes}. "
                    "Leave it out, and the padding is sized from the labels."
                )
            self.max_boxes = int(max_boxes)
        self._specs = [self._spec_at(size) for size in self.sizes]
        return chosen

    def _sample(self, index: int, spec: Spec, rng: Rng) -> dict[str, Any]:
        if type(index) is SizedIndex:
            spec = self._spec_at(index.size)
        out = {name: np.zeros(field.shape, field.dtype) for name, field in spec.items()}
        out["classes"].fill(-1)
        self.fill(index, out, rng)
        return out

    def _draw_spec(self, rng: Rng) -> Spec:
        return self._specs[int(rng.integers(len(self._specs)))]

    def _spec_at(self, size: Size) -> Spec:
        fields = {
            "image": Field((*size, 3), "uint8"),
            "boxes": Field((self.max_boxes, 4), "float32", initial=0),
            "classes": Field((self.max_boxes,), "int64", initial=-1),
            "count": Field((), "int64"),
        }
        if self._outlines is not None:
            fields["masks"] = Field(size, _mask_dtype(self.max_boxes))
        if self._points is not None:
            shape = (self.max_boxes, *self._points.shape[1:])
            fields["keypoints"] = Field(shape, "float32", initial=0)
        if self.targets is not None:
            fields |= target_fields(self.targets, size, len(self.classes), self.max_boxes)
        return fields

    def _canvas(self, index: int, row: Array | None = None) -> Canvas:
        source = self._source(index)
        height, width = size = source.shape[:2]
        start, stop = self._box_ends[index], self._box_ends[index + 1]
        targets: list[Target] = [Boxes(self._boxes[start:stop] * (width, height, width, height, 1))]
        if self._outlines is not None:
            drawn = self._outlines.draw(index, size, _mask_dtype(self.max_boxes))
            targets.append(Instances(drawn, size, int(stop - start)))
        if self._points is not None:
            pixels = self._points[start:stop] * (width, height, 1)
            targets.append(Points(pixels, self._mirrored_order))
        return Canvas(source, targets, row)

    def _check_boxes(self, index: int, boxes: Array) -> None:
        """Raise if a user's transform has made too many boxes, or a class that does not exist."""
        if len(boxes) > self.max_boxes:
            raise BatchError(
                f"The transforms gave {self.path(index)} {len(boxes)} boxes, but there is room "
                f"for {self.max_boxes}. Raise max_boxes."
            )
        labels = boxes[:, 4].tolist()
        if not all(0 <= label < len(self.classes) and label.is_integer() for label in labels):
            raise BatchError(
                f"The transforms gave {self.path(index)} the classes {labels}, but the dataset's "
                f"are 0 to {len(self.classes) - 1}. Pass classes= with all of them."
            )


class YoloDataset(Detection):
    """Images and boxes from a darknet list, a one-line list, or a folder of images and labels.

    A sample is a dict: `image`, `boxes` (xyxy in pixels, padded with 0), `classes` (padded with
    -1) and `count`. After `transforms` the image is letterboxed to `size`, a side or a tuple
    (height, width). From a list of sizes, each batch draws one. `label_format` says whether a
    row of more than four coordinates is a "polygon", or a "pose": a box and its keypoints.

    `masks=True` adds `masks`, a map in which 0 is background and n is the nth box. `keypoints=True`
    adds `keypoints`, as x, y and visibility for each box. Pass `Keypoints(flip_pairs=...)` instead
    of True if the labels do not say which points trade places in a flip.
    """

    def __init__(
        self,
        source: PathLike,
        size: SizeLike | Sequence[SizeLike],
        transforms: Iterable[Any] = (),
        *,
        classes: int | PathLike | Sequence[str] | None = None,
        masks: bool = False,
        keypoints: bool | Keypoints = False,
        targets: YoloTargets | None = None,
        letterbox: bool = True,
        fill: ColorLike = GREY,
        antialias: bool = False,
        max_boxes: int | None = None,
        root: PathLike | None = None,
        label_format: Literal["polygon", "pose"] | None = None,
        fraction: float = 1.0,
        seed: int = 0,
        cache: CacheLike = False,
        cache_bytes: int | None = None,
        max_side: int | None = None,
        reduce: bool = False,
        background: ColorLike = WHITE,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self._set_steps(size, transforms, targets, letterbox, fill, antialias, masks, keypoints)
        options = ReadOptions(cache, cache_bytes, max_side, reduce, background, max_pixels)
        choice("label_format", label_format, (None, "polygon", "pose"))
        if keypoints and (masks or label_format == "polygon"):
            raise ValueError(
                "A YOLO row holds a polygon or keypoints, never both, so keypoints cannot go with "
                'masks=True or label_format="polygon". CocoDataset reads both from one file.'
            )
        found = read_annotations(source, classes, root, label_format, masks, bool(keypoints))
        self._set_samples(found, keypoints, max_boxes, fraction, seed, options)


@dataclass
class _Frame(Frame):
    dataset: Detection
    size: Size
    antialias: bool
    crops: bool  # As `AspectBuckets` asks, in place of the dataset's own last step.

    def fit(self, canvas: Canvas) -> None:
        if self.crops:
            cover(canvas, self.size)
            return
        step = self.dataset._fits[self.size]
        step._apply(canvas, step._draw(canvas.size))

    def random_sample(self, rng: Rng) -> Canvas:
        return self.dataset._canvas(int(rng.integers(len(self.dataset))))


def _mask_dtype(max_boxes: int) -> str:
    """The smallest that holds every box's number. torch can do little with uint16."""
    return "uint8" if max_boxes < 2**8 else "int16" if max_boxes < 2**15 else "int32"


def _as_sizes(size: Any) -> list[Size]:
    is_pair = isinstance(size, tuple) and len(size) == 2 and not np.ndim(size[0])
    if is_pair or isinstance(size, str) or not isinstance(size, Iterable):
        return [as_size(size)]
    sizes = [as_size(one) for one in size]
    if not sizes:
        raise ValueError("size is an empty list. Give at least one size, such as 416.")
    return sizes
