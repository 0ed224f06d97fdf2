"""MixUp and CutMix of a whole batch, on whichever device it is."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmring._arguments import integer
from shmring._batch import tensors, tree
from shmring._warnings import warn_caller
from shmring.vision._arguments import FieldName, Rng, as_number


class MixBatch:
    """A `device_transform`, after `Normalize`, that mixes each image with the one before it.

    With probability `p` a batch gets MixUp or CutMix, either equally often. `mixup` and `cutmix`
    are their alphas, and 0 turns one off. Labels always become float32 shares of the `classes`.
    A clip is mixed alike in all its frames. Masks, depth and keypoints cannot be mixed.
    """

    def __init__(
        self,
        classes: int,
        mixup: float = 0.2,
        cutmix: float = 1.0,
        *,
        p: float = 1,
        field: FieldName = None,
        label: FieldName = None,
    ) -> None:
        self.classes = integer("classes", classes, 1)
        self.mixup, self.cutmix = as_number("mixup", mixup), as_number("cutmix", cutmix)
        self.p, self.field, self.label = as_number("p", p, 0, 1), field, label

    def __call__(self, batch: Any, rng: Rng) -> Any:
        if (fields := tree.items(batch)) is None:
            raise TypeError(f"MixBatch takes images and labels, not a {type(batch).__name__}.")
        image_key = tree.key_of(batch, self.field, ("image", 0), "MixBatch(field=...)")
        images = batch[image_key]
        if images.ndim not in (4, 5) or "float" not in str(images.dtype):
            raise TypeError(
                "MixBatch takes float images of shape (N, C, H, W) or clips of (N, T, C, H, W), "
                f"not {images.dtype} of shape {tuple(images.shape)}. Put it after Normalize."
            )
        label_key = tree.key_of(batch, self.label, ("label", 1), "MixBatch(label=...)")
        labels = self._shares(batch[label_key])
        _warn_of_targets(fields, images)
        if rng.random() < self.p and (self.mixup or self.cutmix):
            cuts = not self.mixup or (self.cutmix > 0 and rng.random() < 0.5)
            images, kept = self._cut(images, rng) if cuts else self._blend(images, rng)
            labels = _blended(labels, kept)
        return tree.replaced(batch, {image_key: images, label_key: labels})

    def _blend(self, images: Any, rng: Rng) -> tuple[Any, float]:
        kept = float(rng.beta(self.mixup, self.mixup))
        return _blended(images, kept), kept

    def _cut(self, images: Any, rng: Rng) -> tuple[Any, float]:
        """Returns the images, and the share of each that is its own."""
        reach = math.sqrt(1 - rng.beta(self.cutmix, self.cutmix)) / 2
        spans = []
        for side in images.shape[-2:]:
            centre, half = int(rng.integers(side)), int(reach * side)
            spans.append(slice(max(0, centre - half), min(side, centre + half)))
        rows, columns = spans
        mixed = images.clone() if tensors.is_tensor(images) else images.copy(order="K")
        mixed[1:, ..., rows, columns] = images[:-1, ..., rows, columns]
        mixed[:1, ..., rows, columns] = images[-1:, ..., rows, columns]
        area = (rows.stop - rows.start) * (columns.stop - columns.start)
        return mixed, 1 - area / math.prod(images.shape[-2:])

    def _shares(self, labels: Any) -> Any:
        is_tensor = tensors.is_tensor(labels)
        if tuple(labels.shape[1:]) == (self.classes,):
            return labels.float() if is_tensor else labels.astype(np.float32)
        if labels.ndim != 1 or "int" not in str(labels.dtype):
            raise TypeError(
                f"MixBatch takes a class's number or {self.classes} shares as a label, not "
                f"{labels.dtype} of shape {tuple(labels.shape[1:])}."
            )
        # On a GPU this waits for the stream. A wrong label in `one_hot` would end the CUDA context.
        least, most = int(labels.min()), int(labels.max())
        if not 0 <= least <= most < self.classes:
            raise ValueError(
                f"The batch has labels from {least} to {most}, but MixBatch was told of "
                f"{self.classes} classes, 0 to {self.classes - 1}."
            )
        if is_tensor:
            return sys.modules["torch"].nn.functional.one_hot(labels.long(), self.classes).float()
        library = np if isinstance(labels, np.ndarray) else sys.modules["cupy"]
        return (labels[:, None] == library.arange(self.classes)).astype(np.float32)


def _warn_of_targets(fields: Iterable[tuple[Any, Any]], images: Any) -> None:
    """Warn if a field describes places in its image, and will no longer match it."""
    one_value_per_pixel = (len(images), *images.shape[-2:])
    for key, field in fields:
        is_map = tuple(getattr(field, "shape", ())) == one_value_per_pixel
        if is_map or key == "keypoints":
            warn_caller(
                f"Field {key!r} holds {'masks or depth' if is_map else 'keypoints'}, which will "
                "not match the mixed images: MixBatch mixes only a label for the whole image. "
                "Leave out MixBatch, or that field."
            )


def _blended(rows: Any, kept: float) -> Any:
    """Each row's own share, and the rest from the row before it."""
    mixed = rows * kept
    mixed[1:] += rows[:-1] * (1 - kept)
    mixed[:1] += rows[-1:] * (1 - kept)
    return mixed
