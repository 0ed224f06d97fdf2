"""Images and labels from any indexed dataset."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from shmring._arguments import position
from shmring._batch import tensors
from shmring._loader.options import kind_of
from shmring._warnings import warn_caller
from shmring.vision._arguments import Array, ColorLike
from shmring.vision._canvas.targets import Points
from shmring.vision._datasets.field_reader import FieldReader
from shmring.vision._datasets.labelled import Labelled, Labels
from shmring.vision._decode.decoded import encoded_or_pixels, exif_orientation
from shmring.vision._decode.reader import CacheLike, Reader, ReadOptions
from shmring.vision._decode.reading import MAX_PIXELS, WHITE
from shmring.vision._decode.source import FullSize, Source
from shmring.vision._errors import LabelError
from shmring.vision._fields import Depth, Mask
from shmring.vision._labels.text import parse_label
from shmring.vision._steps.chain import Compose, ComposeWithTargets


class Images(Labelled):
    """The images of `source`, whose samples have one at `image` and its label at `label`.

    An image is encoded bytes, a path, a Pillow image or an array. A label is a number, an array of
    fixed shape, or either as text. With `label=None` every label is 0. Of several keys, as in
    `image="jpg;png"`, the first that a sample has is taken.

    With `fields` in place of a label, a sample is a dict of "image" and those keys. Each key has a
    `Mask`, `Depth` or `Keypoints`, a function that converts the value, or None to leave it as it
    is. `orientation` says whether the first three were drawn on the "upright" image or on its
    pixels as "stored".
    """

    _field_reader: FieldReader | None = None

    def __init__(
        self,
        source: Any,
        transforms: Iterable[Any] = (),
        image: Any = 0,
        label: Any = 1,
        *,
        fields: Mapping[Any, Any] | None = None,
        orientation: Literal["upright", "stored"] | None = None,
        cache: CacheLike = False,
        cache_bytes: int | None = None,
        max_side: int | None = None,
        reduce: bool = False,
        background: ColorLike = WHITE,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        is_indexed = kind_of(source) != "iterable" and hasattr(source, "__getitem__")
        if not is_indexed or not hasattr(source, "__len__") or not len(source):
            raise TypeError(
                f"source ({type(source).__name__}) must be indexed, and have a length above 0. "
                "For tar shards, use shmring.data.TarShards."
            )
        self._image, self._label = image, label
        self._set_steps(transforms, fields, orientation, max_pixels)
        has_targets = bool(self._steps._kinds)
        self._samples = _undecoded(source, image, any_mode=has_targets)
        if has_targets and orientation != "upright":
            _refuse_hidden_turns(self._samples, image)
        for key, field in (fields or {}).items():
            if isinstance(field, Mask | Depth):
                self._samples = _undecoded(self._samples, key)
        options = ReadOptions(cache, cache_bytes, max_side, reduce, background, max_pixels)
        # The source's own decode may fail in any way on a sample that lacks a part.
        self._first_whole, label = self._from_first(self._check_parts, bad=(Exception,))
        self._reader = Reader(
            options, len(source), lambda: self._from_first(self._identity), fixed_files=False
        )
        if self._field_reader is None:
            self._set_spec({self._steps._view_count: label})
            if np.ndim(label) > 1 and (self._steps._may_move_pixels or max_side):
                self._warn_of_mask(label.shape)
            return
        _, labels = self._from_first(self._load)
        # Other values may have any type or length. Without a spec, a loader collates them.
        if self._field_reader.has_only_targets:
            self._set_spec(labels)

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def set_epoch(self) -> Any:
        """The source's `set_epoch`. If that has none, neither does this dataset."""
        return self._samples.set_epoch

    def _set_steps(
        self, transforms: Iterable[Any], fields: Any, orientation: str | None, max_pixels: int
    ) -> None:
        if fields is None:
            if orientation is not None:
                raise ValueError(
                    "orientation= is about the masks and keypoints of fields=. Leave it out."
                )
            self._steps = Compose(transforms)
            return
        reader = FieldReader(fields, orientation, max_pixels)
        if self._label not in (1, None):
            raise ValueError(
                f"label= cannot go with fields=. Add {self._label!r} to the fields, with None or "
                "a function such as int."
            )
        if "image" in fields:
            raise ValueError('fields cannot have the key "image". Name the image with image=.')
        self._field_reader, self._label, self._is_dict = reader, None, True
        if reader.kinds:
            has_only_maps = reader.has_only_targets and Points not in reader.kinds
            self._steps = ComposeWithTargets(transforms, reader.kinds, has_only_maps)
        else:
            self._steps = Compose(transforms)

    def _load(self, index: int) -> tuple[Array | Source, Labels]:
        index = position(index, len(self._samples), "images")
        sample = self._samples[index]
        name, value = self._name(index, sample), self._part(sample, index, "image", self._image)
        label = self._label_of(sample, index)
        image = encoded_or_pixels(value, self._reader.background, name)
        source: Array | Source
        if isinstance(image, np.ndarray):
            source = self._reader.fit(image)
        else:
            source = self._reader.read(index, image, name)
        if (reader := self._field_reader) is None:
            return source, {self._steps._view_count: label}
        full = self._size_of(value, image, name, source) if reader.kinds else None
        labels = {}
        for key in reader.fields:
            part = self._part(sample, index, "fields", key)
            name = f"Field {key!r} of {_sample_name(index, sample)}"
            labels[key] = reader.read(key, part, name, full, source.shape[:2])
        return source, labels

    def _name(self, index: int, sample: Any = None) -> str:
        return f"The image of {_sample_name(index, sample)}"

    def _check_parts(self, index: int) -> tuple[int, Any]:
        """Raise if the sample lacks one. Returns its index and its label."""
        sample = self._samples[index]
        self._part(sample, index, "image", self._image)
        for key in self._field_reader.fields if self._field_reader else ():
            self._part(sample, index, "fields", key)
        return index, self._label_of(sample, index)

    def _identity(self, index: int) -> bytes:
        """What tells this source from others in a cache folder: it has no name, so an image."""
        value = self._part(self._samples[index], index, "image", self._image)
        image = encoded_or_pixels(value, WHITE, self._name(index))
        return image.encode(errors="replace") if isinstance(image, str) else bytes(image)

    def _warn_of_mask(self, shape: tuple[int, ...]) -> None:
        """Warn if two adjacent sides of the label are the image's, before or after the steps."""
        sizes = [self._from_first(self._full_size).size, *(v.shape[:2] for v in self.spec[:-1])]
        # In either order, since EXIF may have turned the image.
        if any(sorted(sides) in map(sorted, sizes) for sides in itertools.pairwise(shape)):
            warn_caller(
                f"The labels have the shape {shape}, which has the image's size, as a mask or a "
                "depth map does. They will not move with the image when the transforms crop, flip "
                f"or resize it. In place of label=, pass fields={{{self._label!r}: Mask()}}, or "
                "the same with Depth()."
            )

    def _full_size(self, index: int) -> FullSize:
        sample = self._samples[index]
        name, value = self._name(index, sample), self._part(sample, index, "image", self._image)
        return self._size_of(value, encoded_or_pixels(value, WHITE, name), name)

    def _size_of(
        self, value: Any, image: str | bytes | Array, name: str, opened: object = None
    ) -> FullSize:
        """`image` is what `encoded_or_pixels` has made of the sample's `value`."""
        if isinstance(image, np.ndarray):
            return FullSize(image.shape[:2], exif_orientation(value))
        return self._reader.full_size(image, name, opened)

    def _part(self, sample: Any, index: int, argument: str, key: Any) -> Any:
        """What `key`, which the user gave in that `argument`, names in the sample."""
        if key is None:
            return sample
        if isinstance(sample, Mapping | tuple | list) or hasattr(sample, "keys"):
            for option in [key, *key.split(";")] if isinstance(key, str) else [key]:
                try:
                    return sample[option]
                except LookupError, TypeError:
                    continue
        has = f"has the keys {list(sample)}" if isinstance(sample, Mapping) else ""
        raise LabelError(
            f"{argument}={key!r} finds nothing in {_sample_name(index, sample)}, which "
            f"{has or f'is a {type(sample).__name__}'}. Name the parts with image= and label=, and "
            'alternatives as in "jpg;png". image=None takes the whole sample, and label=None no '
            'label. A loader passes over incomplete samples with on_error="skip".'
        )

    def _label_of(self, sample: Any, index: int) -> Any:
        if self._label is None:
            return 0
        given = label = self._part(sample, index, "label", self._label)
        # Every feature of a TFRecord is a list, the image too. One of one value is that value.
        is_feature = type(self._part(sample, index, "image", self._image)) is list
        if is_feature and np.shape(label) == (1,):
            label = label[0]
        if isinstance(label, bytes | str):
            with contextlib.suppress(ValueError, EOFError):
                label = parse_label(label)
        if type(label) in (int, float):
            return np.float32(label) if type(label) is float else label
        array = tensors.to_numpy(label)[0] if tensors.is_tensor(label) else np.asarray(label)
        if array.dtype.kind not in "biuf":
            raise LabelError(
                f"The label of sample {index} is {given!r:.80}, not a number or an array of them. "
                "Turn it into one in the source, as with its decode. For a mask or a caption, pass "
                f"fields={{{self._label!r}: Mask()}} or {{{self._label!r}: None}}."
            )
        is_python_floats = array.dtype.kind == "f" and isinstance(label, list | tuple)
        return array.astype(np.float32) if is_python_floats else array


def _sample_name(index: int, sample: Any) -> str:
    key = f" ({sample['__key__']})" if type(sample) is dict and "__key__" in sample else ""
    return f"sample {index}{key}"


def _undecoded(source: Any, key: Any, any_mode: bool = False) -> Any:
    """A Hugging Face dataset would decode each whole image with Pillow, unless told otherwise."""
    if not _decodes_images(source, key) or source.format["type"] is not None:
        return source
    feature = source.features[key]
    if feature.mode and not any_mode:
        return source
    return source.cast_column(key, type(feature)(decode=False))


def _decodes_images(source: Any, key: Any) -> bool:
    """Whether it is a Hugging Face dataset that decodes this column."""
    feature = source.features.get(key) if hasattr(source, "cast_column") else None
    return type(feature).__name__ == "Image" and getattr(feature, "decode", False)


def _refuse_hidden_turns(source: Any, key: Any) -> None:
    if _decodes_images(source, key) or _decodes_images(getattr(source, "dataset", None), key):
        raise ValueError(
            "Hugging Face turns a decoded image upright without its masks and keypoints, and keeps "
            "no record of it. Pass the table with no format or transform, and use its select() "
            'for a part. If the labels were drawn on upright images, pass orientation="upright".'
        )
