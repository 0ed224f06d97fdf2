"""Finds what can be drawn in a batch, and brings it to the host one sample at a time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmring._batch import tree
from shmring.vision._arguments import Array
from shmring.vision._fields import Depth, Keypoints, Mask


@dataclass
class Sample:
    """An image, and whichever of the rest its batch has."""

    image: Array  # RGB uint8.
    label: Array | None = None
    boxes: Array | None = None  # Without the padding.
    box_classes: Any = None
    instances: Array | None = None  # 0 is background, and n the nth box.
    maps: list[tuple[Mask | Depth, Array]] = field(default_factory=list)
    keypoints: list[Array] = field(default_factory=list)  # For each object, K x 3.
    texts: list[str] = field(default_factory=list)


def samples_of(batch: Any, dataset: Any, limit: int) -> list[Sample]:
    """The batch's first `limit` samples. A dataset of ours knows what its fields hold."""
    reader = getattr(dataset, "_field_reader", None)
    stated = reader.fields if reader else {}
    if tree.items(batch) is None:
        batch = (batch,)
    content, keys = dict(tree.items(batch) or ()), _usual_keys(batch)
    pictures = _pictures(content[keys.pop("image")][:limit])
    kinds = {key: kind for key, kind in stated.items() if key in content}
    # A wrapper such as torch's Subset hides those, but a label of the image's size is a map.
    labels = content.get(keys.get("label"))
    if getattr(labels, "shape", ())[1:] == pictures.shape[1:3]:
        kinds.setdefault(keys["label"], Depth() if _has_floats(labels) else Mask())
    if "keypoints" in content:
        kinds.setdefault("keypoints", Keypoints())
    # Each field is drawn once: a target as its kind, whatever its name, and the rest by name.
    targets = [key for key, kind in kinds.items() if isinstance(kind, Mask | Depth | Keypoints)]
    keys = {name: key for name, key in keys.items() if key not in targets}
    kinds = {key: kind for key, kind in kinds.items() if key not in keys.values()}

    samples = []
    for row, picture in enumerate(pictures):
        sample = _sample(picture, {name: content[key][row] for name, key in keys.items()})
        for key, kind in kinds.items():
            _add(sample, kind, content[key], row)
        samples.append(sample)
    return samples


def _usual_keys(batch: Any) -> dict[str, Any]:
    """For each name that our own datasets use, the key or index that this batch has it under."""
    if isinstance(batch, tuple | list):
        if len(batch) > 2 and getattr(batch[1], "ndim", 0) == 4:  # Several views, then the label.
            return {"image": 0, "label": len(batch) - 1}
        return dict(zip(("image", "label"), range(len(batch)), strict=False))
    spellings = {
        "image": ("image", "images", "img", "pixel_values"),
        "label": ("label", "labels"),
        "boxes": ("boxes",),
        "classes": ("classes", "labels"),
        "count": ("count",),
    }
    found = {name: key for name, keys in spellings.items() for key in keys[::-1] if key in batch}
    if "image" not in found:
        raise ValueError(f"The batch has no field 'image' to show, only {list(batch)}.")
    if getattr(batch.get("masks"), "ndim", 0) == 3 and not _has_floats(batch["masks"]):
        found["masks"] = "masks"
    return found


def _sample(image: Array, named: dict[str, Any]) -> Sample:
    sample = Sample(image, box_classes=named.get("classes"))
    if "label" in named:
        sample.label = on_host(named["label"])
    if "boxes" in named:
        sample.boxes = on_host(named["boxes"]).reshape(-1, 4)[: int(named.get("count", 2**31))]
    if "masks" in named:
        sample.instances = on_host(named["masks"])
    return sample


def _add(sample: Sample, kind: Any, values: Any, row: int) -> None:
    """Add one row of a field, unless it has a form that cannot be drawn, as tokens have."""
    shape = tuple(getattr(values, "shape", ()))
    if isinstance(kind, Mask | Depth):
        if len(shape) == 3:
            sample.maps.append((kind, on_host(values[row])))
    elif isinstance(kind, Keypoints):
        if len(shape) in (3, 4) and shape[-1] == 3:
            points = on_host(values[row])
            sample.keypoints.extend(points if points.ndim == 3 else [points])
    elif len(shape) == 1:
        sample.texts.append(_as_text(on_host(values[row]).item()))
    elif isinstance(values, tuple | list) and all(isinstance(v, str | bytes) for v in values):
        sample.texts.extend(map(_as_text, values[row : row + 1]))


def _has_floats(values: Any) -> bool:
    return "float" in str(values.dtype)


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def on_host(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    elif hasattr(value, "__cuda_array_interface__"):
        value = value.get()
    return np.asarray(value)


def _pictures(field: Any) -> Array:
    """A batch of images as RGB uint8, channels last."""
    images = on_host(field)
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.shape[3:] not in ((1,), (3,)) or not images.size or images.dtype.kind not in "biuf":
        raise ValueError(
            f"preview shows batches of grey or RGB images, not {images.dtype} of shape {shape}."
        )
    if images.dtype != np.uint8:
        images = np.nan_to_num(images.astype(np.float32), posinf=0, neginf=0)
        low, high = (extreme(images, axis=(0, 1, 2)) for extreme in (np.min, np.max))
        if low.min() >= 0:  # No mean was subtracted, so the channels share one scale.
            low, high = 0, max(1, high.max())
        images = ((images - low) * (255 / np.maximum(high - low, 1e-12))).round().astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(images, (*images.shape[:3], 3)))
