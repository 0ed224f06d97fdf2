"""The transforms of torchvision, timm and Pillow: which they are, and what they take and give."""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmring._compat import draws, timm, torchvision

_LIBRARIES = ("torchvision.", "timm.", "PIL.")
_V2 = f"{torchvision.TRANSFORMS}.v2"
_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}
# These have no code for Pillow's images.
_TENSOR_ONLY = {"GaussianNoise", "RandomErasing"}
# The transforms that leave every pixel in its place, and so are safe for samples with targets.
_IN_PLACE = {
    *("ColorJitter", "GaussianBlur", "GaussianNoise", "Grayscale", "JPEG", "RGB", "Identity"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomChannelPermutation", "RandomEqualize"),
    *("RandomErasing", "RandomGrayscale", "RandomInvert", "RandomPhotometricDistort"),
    *("RandomPosterize", "RandomSolarize", "ConvertImageDtype", "MaybePILToTensor", "PILToTensor"),
    *("ToDtype", "ToImage", "ToNumpy", "ToPILImage", "ToPureTensor", "ToTensor"),
    *("autocontrast", "colorize", "equalize", "grayscale", "invert", "posterize", "solarize"),
    *("adjust_brightness", "adjust_contrast", "adjust_gamma", "adjust_hue", "adjust_saturation"),
    *("adjust_sharpness", "convert", "filter", "gaussian_blur", "point", "rgb_to_grayscale"),
    # timm's operations.
    *("AutoContrast", "Brightness", "BrightnessIncreasing", "Color", "ColorIncreasing", "Contrast"),
    *("ContrastIncreasing", "Desaturate", "Equalize", "GaussianBlurRand", "Invert", "Posterize"),
    *("PosterizeIncreasing", "PosterizeOriginal", "Sharpness", "SharpnessIncreasing", "Solarize"),
    *("SolarizeAdd", "SolarizeIncreasing"),
}


class ArrayRefusedError(TypeError):
    """A transform that has no code for arrays was given one."""


def is_from_library(transform: Any) -> bool:
    """Whether it is one of these libraries' transforms, or a torch module that holds some."""
    if isinstance(transform, type):
        return _is_filter(transform)
    return any(map(_library_name, [transform, *_parts(transform)]))


def refuse_normalize(transform: Any) -> None:
    """Raise if any part of it would give normalised values."""
    for name in map(_library_name, _parts(transform)):
        if name in ("Normalize", "normalize"):
            raise TypeError(
                f"transforms holds a {name} of torchvision's, but a step must return RGB uint8. "
                "Take out it and the conversion to float, and give the loader "
                "device_transform=shmring.vision.Normalize(mean, std)."
            )


def refuse_moves(transform: Any) -> None:
    """Raise if any part of it may move pixels, since it would not move the targets."""
    for name in map(_library_name, _parts(transform)):
        if name and name not in {"Lambda", *_CONTAINERS, *_IN_PLACE}:
            raise TypeError(
                f"The transform {name} may move pixels, and would leave the boxes, masks or "
                "keypoints behind. Use a geometric step of shmring.vision or Albumentations. With "
                "boxes alone, a function may also take `boxes` and return (image, boxes)."
            )


def takes_arrays(transform: Any) -> bool:
    """Whether it may expect an array: it starts with ToPILImage, or with a user's own code."""
    parts = list(_parts(transform))
    first = _library_name(parts[0]) if parts else None
    return first == "ToPILImage" or (first in (None, "Lambda") and not any(map(_is_v2, parts)))


def refusing_arrays(is_image: Callable[[Any], bool]) -> AbstractContextManager[None]:
    """Within the block, raise if a torchvision transform is given an array that `is_image`.

    It also sees transforms that a user's function calls.
    """

    def refuse(module: Any, inputs: Any) -> None:
        if _holds(is_image, inputs) and torchvision.lacks_code_for_arrays(
            first := next(_parts(module))
        ):
            raise ArrayRefusedError(
                f"A step gave an array to torchvision's {type(first).__name__}, which ignores "
                "arrays or fails on them. Put that transform in the list of steps, or give it "
                "PIL.Image.fromarray(image)."
            )

    return _before_each_module(refuse)


def refusing_moves() -> AbstractContextManager[None]:
    """Within the block, check each torchvision transform as it is called."""

    def refuse(module: Any, inputs: Any) -> None:
        if _comes_from(module, torchvision.TRANSFORMS):
            refuse_normalize(module)
            refuse_moves(module)

    return _before_each_module(refuse)


def drawing_from(rng: np.random.Generator) -> AbstractContextManager[None]:
    """Within the block, the libraries' draws in this thread come from `rng`."""
    _redirect_new_modules(len(sys.modules))
    return draws.drawing_from(rng)


def as_pillow(image: NDArray[Any]) -> Any:
    return importlib.import_module("PIL.Image").fromarray(image)


def call_with_pillow(
    transform: Any, image: NDArray[Any], rng: np.random.Generator, arguments: dict[str, Any]
) -> Any:
    """Run it on a Pillow image, with the libraries' draws taken from `rng`."""
    picture = as_pillow(image)
    with drawing_from(rng):
        if _is_filter(transform):
            return picture.filter(transform)
        if _library_name(next(_parts(transform), None)) in _TENSOR_ONLY:
            return transform(sys.modules["torch"].from_numpy(image).permute(2, 0, 1))
        return transform(picture, **arguments)


def redirect_draws() -> None:
    """Make the libraries obey `drawing_from`. `GlobalWatch` notices a draw that escapes."""
    torchvision.redirect_draws()
    timm.redirect_draws()


@functools.lru_cache(maxsize=1)
def _redirect_new_modules(module_count: int) -> None:
    """Cached by the number of modules, so that it runs again only after an import."""
    redirect_draws()


@contextlib.contextmanager
def _before_each_module(action: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `action` with each torch module that this thread runs, and its inputs."""
    if not sys.modules.get(torchvision.TRANSFORMS):
        yield
        return
    thread = threading.get_ident()

    def hook(module: Any, inputs: Any) -> None:
        if threading.get_ident() == thread:
            action(module, inputs)

    with sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(hook):
        yield


def _holds(is_wanted: Callable[[Any], bool], value: Any) -> bool:
    """Whether such a value is among a transform's inputs, which v2 allows to be nested."""
    if isinstance(value, dict | list | tuple):
        inner = value.values() if isinstance(value, dict) else value
        return any(_holds(is_wanted, item) for item in inner)
    return is_wanted(value)


def _parts(transform: Any) -> Iterator[Any]:
    """The single transforms within containers, in order."""
    torch = sys.modules.get("torch")
    name = _library_name(transform)
    if name in _CONTAINERS:
        inner = getattr(transform, "transforms", [])
    elif name is None and torch and isinstance(transform, torch.nn.Module):
        inner = list(transform.children())
    else:
        inner = timm.operations(transform)
    for part in inner or [transform]:
        yield from [part] if part is transform else _parts(part)


def _library_name(transform: Any) -> str | None:
    """The name that the library gives it or its base class. None if it is not a library's."""
    while isinstance(transform, functools.partial):
        transform = transform.func
    if _is_filter(transform):
        return "filter"
    for origin in _origins(transform):
        if (getattr(origin, "__module__", None) or "").startswith(_LIBRARIES):
            return timm.operation_name(transform) or str(origin.__name__)
    return None


def _origins(transform: Any) -> Sequence[Any]:
    """A function itself, or else its class and that class's bases."""
    if inspect.isroutine(transform):
        return [transform]
    return (transform if isinstance(transform, type) else type(transform)).__mro__


def _comes_from(transform: Any, package: str) -> bool:
    modules = (getattr(origin, "__module__", None) or "" for origin in _origins(transform))
    return any(name.startswith(package) for name in modules)


def _is_v2(transform: Any) -> bool:
    return _comes_from(transform, _V2) and _library_name(transform) != "Lambda"


def _is_filter(transform: Any) -> bool:
    """Pillow's fixed filters, such as `ImageFilter.SHARPEN`, are classes."""
    filters = sys.modules.get("PIL.ImageFilter")
    kind = transform if isinstance(transform, type) else type(transform)
    return filters is not None and issubclass(kind, filters.Filter)
