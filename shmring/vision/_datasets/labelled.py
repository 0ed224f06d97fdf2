"""The base of datasets whose samples are an image, or several views of it, and its labels."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmring._batch.spec import Field
from shmring._loader.producers import TakesGenerator
from shmring.errors import BatchError, ShmringError
from shmring.vision._arguments import Array, Rng, Size, global_rng
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.maps import PixelMap
from shmring.vision._canvas.targets import Points, Target
from shmring.vision._datasets.base import ImageDataset, SizedIndex
from shmring.vision._decode.source import Source
from shmring.vision._steps.chain import Compose
from shmring.vision._steps.geometry import cover
from shmring.vision._steps.mixing import Frame

Labels = dict[Any, Any]  # By their key or position in the batch. Those that move are targets.


class Labelled(ImageDataset, TakesGenerator):
    _steps: Compose
    _first_whole = 0  # The index of the first sample that has both an image and a label.
    _is_dict = False  # Whether a batch is a dict with "image". Otherwise the images come first.
    _map_keys: Sequence[Any] = ()  # The labels that have the image's size.
    spec: Any

    def fill(self, index: int, out: Any, rng: Rng) -> None:
        rows = [out[key] for key in self._image_keys]
        canvases, labels = self._transformed(index, rng, rows)
        for row, canvas in zip(rows, canvases, strict=True):
            if canvas.size != row.shape[:2]:
                raise BatchError(
                    f"{self._name(index)} is {canvas.size} after the transforms, but "
                    f"the first image is {row.shape[:2]}. End the transforms with a step of one "
                    "size, such as CenterCrop(224), Resize((224, 224)) or Letterbox(224)."
                )
            canvas.render(row)
        for key, label in labels.items():
            if key in self._map_keys:
                label.write(out[key])
            else:
                out[key] = _result(label)

    def __getitem__(self, index: int) -> Any:
        return self._sample(index, global_rng())

    @property
    def __getitems__(self) -> Callable[[Iterable[int]], list[Any]]:
        """Exists only if a subclass has its own `__getitem__`.

        That draws from numpy's global generator, so its draws would differ from run to run on
        threads. Given this method, a loader reads a batch's samples in order on one thread.
        """
        if not self._overrides_getitem(Labelled):
            raise AttributeError("__getitems__")
        return lambda indices: [self[index] for index in indices]

    def _load(self, index: int) -> tuple[Array | Source, Labels]:
        """The sample's image before any step, and its labels."""
        raise NotImplementedError

    def _name(self, index: int) -> str:
        """The sample's image, as an error message calls it."""
        raise NotImplementedError

    @functools.cached_property
    def _image_keys(self) -> Sequence[Any]:
        return ["image"] if self._is_dict else range(self._steps._view_count)

    def _sample(self, index: int, rng: Rng) -> Any:
        canvases, labels = self._transformed(index, rng)
        images = [canvas.pixels() for canvas in canvases]
        values = {key: _result(label) for key, label in labels.items()}
        if self._is_dict:
            return {"image": images if self._steps._views else images[0], **values}
        return *images, *values.values()

    def _transformed(
        self, index: int, rng: Rng, rows: Sequence[Array] | None = None
    ) -> tuple[list[Canvas], Labels]:
        source, labels = self._load(index)
        if self._steps._kinds:
            canvas = Canvas(source, _targets(labels), rows[0] if rows else None)
            canvases = [self._steps._chain.run(canvas, rng, _OwnFrame(self, canvas.size))]
        else:
            canvases = self._steps._canvases(source, rng, rows)
        if type(index) is SizedIndex:
            for canvas in canvases:
                cover(canvas, index.size)
        return canvases, labels

    def _set_spec(self, labels: Labels) -> None:
        """`labels` are those of the first sample."""
        sizes = self._steps._sizes() or self._from_first(self._sizes_after_steps)
        keys = zip(self._image_keys, sizes, strict=True)
        fields = {key: Field((*size, 3), "uint8") for key, size in keys}
        fields |= {key: _field_for(label, sizes[0]) for key, label in labels.items()}
        self._map_keys = [key for key, label in labels.items() if isinstance(label, PixelMap)]
        self.spec = fields if self._is_dict else tuple(fields.values())

    def _spec_at(self, size: Size) -> Any:
        fields = dict(self.spec if self._is_dict else enumerate(self.spec))
        for key in (*self._image_keys, *self._map_keys):
            fields[key] = Field((*size, *fields[key].shape[2:]), fields[key].dtype)
        return fields if self._is_dict else tuple(fields.values())

    def _sizes_after_steps(self, index: int) -> list[Size]:
        canvases, _ = self._transformed(index, np.random.default_rng(0))
        return [canvas.size for canvas in canvases]

    def _from_first[T](
        self, read: Callable[[int], T], bad: tuple[type[Exception], ...] = (ShmringError, OSError)
    ) -> T:
        """`read(index)` for the first sample that raises none of `bad`, among the first hundred.

        Bad samples are left for the loader, which may have been told to skip them.
        """
        last = min(len(self), 100) - 1
        for index in range(self._first_whole, last):
            with contextlib.suppress(*bad):
                return read(index)
        return read(last)


@dataclass
class _OwnFrame(Frame):
    """For a mosaic, which here keeps the size that the sample has at that step."""

    dataset: Labelled
    size: Size
    antialias: bool = False

    def around(self, canvas: Canvas) -> Frame:
        return _OwnFrame(self.dataset, canvas.size)

    def fit(self, canvas: Canvas) -> None:
        cover(canvas, self.size)

    def random_sample(self, rng: Rng) -> Canvas:
        source, labels = self.dataset._load(int(rng.integers(len(self.dataset))))
        return Canvas(source, _targets(labels))


def _targets(labels: Labels) -> list[Target]:
    return [label for label in labels.values() if isinstance(label, Target)]


def _result(label: Any) -> Any:
    if type(label) is Points:
        return label.values.astype(np.float32)
    return label.result() if type(label) is PixelMap else label


def _field_for(label: Any, size: Size) -> Field:
    """A single integer of any width is a class, and torch's losses want those as int64."""
    if isinstance(label, PixelMap):
        return Field(size, label.dtype)
    array = np.asarray(_result(label))
    is_class = array.dtype.kind in "iu" and not array.ndim
    return Field(array.shape, np.int64 if is_class else array.dtype.newbyteorder("="))
