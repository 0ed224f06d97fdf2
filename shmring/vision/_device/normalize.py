"""From uint8 NHWC to float NCHW, on whichever device the batch is."""

import math
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from shmring._arguments import choice
from shmring._batch import tree
from shmring.vision._arguments import Array, FieldName, as_flag

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_LEVELS = np.arange(256.0).reshape(1, 256, 1)
_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Normalize:
    """A `device_transform` that gives `(images / 255 - mean) / std` as NCHW.

    `mean` and `std` default to ImageNet's. With `per_image=True` each image gets mean 0 and
    deviation 1 over all its values. The images are the batch itself, a tuple's first field, a
    dict's "image", or `field`, which may be a list of several. They may be numpy, torch or CuPy
    arrays, and stay so. The result is contiguous, or with `channels_last` lies in memory as NHWC.

    Clips of N x T x H x W x 3 become N x T x 3 x H x W. Each frame counts as an image.
    """

    channels_last = False  # For pickles from before it was an argument.

    def __init__(
        self,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        *,
        per_image: bool = False,
        dtype: Any = "float32",
        field: FieldName | Sequence[FieldName] = None,
        channels_last: bool = False,
    ) -> None:
        per_image = as_flag("per_image", per_image)
        if per_image and (mean is not None or std is not None):
            raise ValueError("per_image=True computes mean and std itself. Leave both out.")
        if (mean is None) != (std is None):
            raise ValueError("Give both mean and std, or neither for ImageNet's.")
        self.mean = _per_channel("mean", _IMAGENET_MEAN if mean is None else mean)
        self.std = _per_channel("std", _IMAGENET_STD if std is None else std)
        if (self.std <= 0).any():
            raise ValueError(f"std must be positive, not {std!r}.")
        if (self.mean > 1).any() or (self.std > 2).any():
            raise ValueError(
                f"mean={mean!r} and std={std!r} look like grey levels, but they apply to values "
                "from 0 to 1. Divide both by 255."
            )
        self.per_image, self.field = per_image, field
        self.channels_last = as_flag("channels_last", channels_last)
        name = str(dtype).removeprefix("torch.")
        self.dtype = name if name in _DTYPES else np.dtype(dtype).name
        choice("dtype", self.dtype, _DTYPES)
        self._exact = "float64" if self.dtype == "float64" else "float32"
        self._terms = np.stack([1 / (255 * self.std), -self.mean / self.std])
        self._on_device: dict[Any, Any] = {}
        self._spare: deque[Array] = deque(maxlen=2 * len(self._names()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_on_device": {}, "_spare": deque(maxlen=self._spare.maxlen)}

    def __call__(self, batch: Any) -> Any:
        if tree.items(batch) is None:
            return self._convert(batch)
        keys = [
            tree.key_of(batch, name, ("image", 0), "Normalize(field=...)") for name in self._names()
        ]
        return tree.replaced(batch, {key: self._convert(batch[key]) for key in keys})

    def _names(self) -> Sequence[Any]:
        return self.field if isinstance(self.field, list | tuple | range) else [self.field]

    def _convert(self, images: Any) -> Any:
        shape, dtype = tuple(getattr(images, "shape", ())), getattr(images, "dtype", None)
        is_rgb = len(shape) in (4, 5) and shape[-1] == 3
        if not is_rgb or str(dtype).removeprefix("torch.") != "uint8":
            raise TypeError(
                "Normalize takes uint8 images of shape (N, H, W, 3) or clips of (N, T, H, W, 3), "
                f"not {type(images).__name__} of dtype {dtype} and shape {shape}."
            )
        if len(shape) == 5:
            count, length, height, width, _ = shape
            frames = self._convert(images.reshape(count * length, height, width, 3))
            return frames.reshape(count, length, 3, height, width)
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and isinstance(images, torch.Tensor):
            if images.device.type != "cpu":
                return self._with_torch(torch, images)
            return torch.from_numpy(self._on_host(images.numpy())).to(getattr(torch, self.dtype))
        if self.dtype == "bfloat16":
            raise TypeError('Only torch has bfloat16. Give the loader output="torch".')
        if cupy and isinstance(images, cupy.ndarray):
            with images.device:
                return self._with_arrays(cupy, images)
        return self._on_host(images).astype(self.dtype, copy=False)

    def _on_host(self, images: Array) -> Array:
        """One image at a time, so that its planes are still in the CPU's cache for each pass."""
        if self._exact == "float64":  # OpenCV would compute in float32
            return np.asarray(self._with_arrays(np, images))
        count, height, width, _ = images.shape
        shape = images.shape if self.channels_last else (count, 3, height, width)
        result = self._allocate(shape)
        planes = list(np.empty((3, height, width), np.uint8))
        scales, shifts = self._terms.tolist()
        for image, target in zip(images, result, strict=True):
            if self.per_image:
                flat = image.reshape(height, -1)
                mean, std = (value.item() for value in cv2.meanStdDev(flat))
                std = max(std, image.size**-0.5)
                scales, shifts = [1 / std] * 3, [-mean / std] * 3
            if self.channels_last:
                cv2.LUT(image, (_LEVELS * scales + shifts).astype(np.float32), dst=target)
                continue
            for channel, plane in enumerate(cv2.split(image, planes)):
                scale, shift = scales[channel], shifts[channel]
                cv2.addWeighted(plane, scale, plane, 0, shift, target[channel], cv2.CV_32F)
        return result.transpose(0, 3, 1, 2) if self.channels_last else result

    def _allocate(self, shape: tuple[int, ...]) -> Array:
        """Memory for a result. Fresh pages cost more than the conversion, so it is reused.

        Every view of a result keeps `root` alive, so the memory is free once `root` has died.
        """
        count = math.prod(shape)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(count, self._exact)
        if memory.size < count:
            memory = np.empty(count, self._exact)
        root = np.frombuffer(memory.data, self._exact, count)
        weakref.finalize(root, self._spare.append, memory)
        return root.reshape(shape)

    def _with_torch(self, torch: Any, images: Any) -> Any:
        exact, planar = getattr(torch, self._exact), images.permute(0, 3, 1, 2)
        shape = images.shape if self.channels_last else planar.shape
        result = torch.empty(shape, dtype=exact, device=images.device)
        result = (result.permute(0, 3, 1, 2) if self.channels_last else result).copy_(planar)
        if self.per_image:
            std, mean = torch.std_mean(result, dim=(1, 2, 3), correction=0, keepdim=True)
            result.sub_(mean).div_(std.clamp_(min=math.prod(images.shape[1:]) ** -0.5))
        else:
            if images.device not in self._on_device:
                terms = torch.tensor(self._terms.reshape(2, 3, 1, 1), dtype=exact)
                self._on_device[images.device] = terms.to(images.device)
            scale, shift = self._on_device[images.device]
            torch.addcmul(shift, result, scale, out=result)
        return result.to(getattr(torch, self.dtype))

    def _with_arrays(self, library: Any, images: Any) -> Any:
        """`library` is CuPy or numpy."""
        if self.channels_last:
            result = images.astype(self._exact, order="C").transpose(0, 3, 1, 2)
        else:
            result = images.transpose(0, 3, 1, 2).astype(self._exact, order="C")
        if self.per_image:
            result -= result.mean(axis=(1, 2, 3), keepdims=True)
            std = result.std(axis=(1, 2, 3), keepdims=True)
            result /= library.maximum(std, math.prod(images.shape[1:]) ** -0.5)
        else:
            # Scalars travel as kernel arguments: no upload for another stream to wait for.
            for channel, (scale, shift) in enumerate(self._terms.T.tolist()):
                plane = result[:, channel]
                plane *= scale
                plane += shift
        return result.astype(self.dtype, copy=False)


def _per_channel(name: str, value: Any) -> Array:
    values = np.array(value, np.float64).ravel()
    if values.size not in (1, 3) or not np.isfinite(values).all():
        raise ValueError(f"{name} must be one number or three, not {value!r}.")
    return np.resize(values, 3)
