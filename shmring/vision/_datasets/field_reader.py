"""From the parts of a sample to targets that lie exactly over its upright image."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmring._arguments import choice
from shmring._batch import lossless
from shmring._batch.spec import Field
from shmring.vision._arguments import Array, Size
from shmring.vision._canvas.maps import PixelMap
from shmring.vision._canvas.resampling import Matrix, compose
from shmring.vision._canvas.targets import Points, Target
from shmring.vision._decode.source import REVERSED, FullSize
from shmring.vision._decode.values import read_values
from shmring.vision._errors import LabelError
from shmring.vision._fields import Depth, Keypoints, Mask
from shmring.vision._labels.text import parse_label


class FieldReader:
    """`fields` and `orientation` are the arguments of `Images`."""

    def __init__(self, fields: Mapping[Any, Any], orientation: str | None, max_pixels: int) -> None:
        if not isinstance(fields, Mapping):
            raise TypeError(f'fields must be a dict, as in {{"png": Mask()}}, not {fields!r:.80}.')
        choice("orientation", orientation, (None, "upright", "stored"))
        self.fields, self._orientation, self._max_pixels = dict(fields), orientation, max_pixels
        self.kinds: list[type[Target]] = []
        for key, field in fields.items():
            if field in (Mask, Depth, Keypoints):
                raise TypeError(f"fields holds the class {field.__name__}. Add the parentheses.")
            if isinstance(field, Mask | Depth | Keypoints):
                self.kinds.append(Points if isinstance(field, Keypoints) else PixelMap)
            elif field is not None and not callable(field):
                raise TypeError(
                    f"fields[{key!r}] must be Mask(), Depth(), Keypoints(), a function or None, "
                    f"not {field!r:.80}."
                )
        # Each target as the first sample had it, which was read while the dataset was made.
        self._firsts: dict[Any, Field] = {}

    @property
    def has_only_targets(self) -> bool:
        return 0 < len(self.kinds) == len(self.fields)

    def read(self, key: Any, value: Any, name: str, image: FullSize | None, size: Size) -> Any:
        """The field of an `image` that is now of `size`. Only a target needs the image."""
        field = self.fields[key]
        if not isinstance(field, Mask | Depth | Keypoints):
            return value if field is None else field(value)
        assert image is not None
        target: Target
        if isinstance(field, Keypoints):
            points = _as_keypoints(value, name)
            self._check_shape(key, points, name)
            turn = self._turn(image, name)
            target = Points(points, field._mirrored_order(points.shape[-2]))
        else:
            values, is_upright = read_values(value, name, self._max_pixels)
            turn = 1 if is_upright else self._turn(image, name, values.shape)
            _check_size(values.shape, image.size[::-1] if turn > 4 else image.size, name)
            target = PixelMap(self._in_dtype(key, values, name), values.shape, field.fill)
        target.move(_onto(image.size, turn, size), size, leaves_border=False)
        return target

    def _turn(self, image: FullSize, name: str, map_size: tuple[int, ...] | None = None) -> int:
        """The EXIF orientation that a label needs: the image's, if drawn on its stored pixels."""
        if image.orientation == 1 or self._orientation == "upright":
            return 1
        if self._orientation == "stored":
            return image.orientation
        if map_size and image.orientation > 4 and image.size[0] != image.size[1]:
            return 1 if map_size == image.size else image.orientation
        raise LabelError(
            f"{name} belongs to an image with the EXIF orientation {image.orientation}, and does "
            'not show which way round it was drawn. Pass orientation="upright" if that was on the '
            'image as a browser shows it, or "stored" if on its pixels without the turn.'
        )

    def _in_dtype(self, key: Any, values: Array, name: str) -> Array:
        field = self.fields[key]
        first = self._firsts.setdefault(key, Field((), values.dtype)).dtype
        if (values.dtype.kind == "b") != (first.kind == "b") and values.any():
            # ImageMagick and PNG optimisers save a file of just 0 and 255 with one bit.
            raise LabelError(
                f"Of {name} and the dataset's first, only one has a single bit for each pixel, so "
                "whether its ones stand for 1 or 255 is unknown. Save them all with 8 bits."
            )
        if values.dtype == bool:
            values = values.astype(np.uint8)
        dtype = field._dtype_for(np.dtype(np.uint8) if first.kind == "b" else first)
        converted = lossless.convert(values, dtype)
        if converted is None:
            raise LabelError(
                f"{name} holds {values.dtype} values from {values.min()} to {values.max()}, which "
                f"the batch's {dtype} cannot hold. {field._cure_for_dtype}"
            )
        return converted

    def _check_shape(self, key: Any, points: Array, name: str) -> None:
        first = self._firsts.setdefault(key, Field(points.shape, points.dtype)).shape
        # With other fields, a `collate_fn` may pad them.
        if points.shape != first and self.has_only_targets:
            raise LabelError(
                f"{name} has keypoints of shape {points.shape}, but the first sample's have "
                f"{first}. Pad them with zeros in the source, or use CocoDataset."
            )


def _check_size(found: tuple[int, ...], wanted: tuple[int, ...], name: str) -> None:
    if found != wanted:
        cure = "Is it this image's? If only the image was resized, resize this by the nearest pixel"
        if found == wanted[::-1]:
            cure = "One of them is turned. Check orientation=, or save both the same way round"
        raise LabelError(
            f"{name} is {found[1]} wide and {found[0]} high, but its image is {wanted[1]} by "
            f"{wanted[0]}. {cure}."
        )


def _onto(full: Size, turn: int, size: Size) -> Matrix:
    """Turn a label upright, and shrink it as `max_side` has shrunk its image from `full` size."""
    (height, width), (x_reversed, y_reversed) = full, REVERSED[turn]
    matrix: Matrix = (0, 1, 0, 1, 0, 0) if turn > 4 else (1, 0, 0, 0, 1, 0)
    if x_reversed:
        matrix = compose((-1, 0, width, 0, 1, 0), matrix)
    if y_reversed:
        matrix = compose((1, 0, 0, 0, -1, height), matrix)
    return compose((size[1] / width, 0, 0, 0, size[0] / height, 0), matrix)


def _as_keypoints(value: Any, name: str) -> Array:
    points = np.empty((0, 0))
    with contextlib.suppress(ValueError, TypeError, EOFError):
        parsed = parse_label(value) if isinstance(value, bytes | str) else value
        points = np.asarray(parsed, np.float64)
    if points.ndim == 1 and not len(points) % 3:  # COCO's flat list.
        points = points.reshape(-1, 3)
    if points.ndim > 1 and points.shape[-1] == 2:
        points = np.concatenate([points, np.ones_like(points[..., :1])], axis=-1)
    if points.ndim < 2 or points.shape[-1] != 3 or not points.size or (points[..., 2] > 2).any():
        raise LabelError(
            f"{name} is {value!r:.80}, but keypoints are rows of x, y and a visibility from 0 "
            "to 2, or of x and y, with zeros for a missing one. Convert them in the source."
        )
    points = np.where(np.isfinite(points).all(axis=-1, keepdims=True), points, 0)
    places = points[points[..., 2] > 0, :2]
    if len(places) > 1 and 0 <= places.min() <= places.max() <= 1 and (places % 1).any():
        raise LabelError(
            f"{name} has every keypoint between 0 and 1, so they look normalised. Multiply x by "
            "the image's width and y by its height, in the source."
        )
    return points
