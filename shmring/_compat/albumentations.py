"""The insides of Albumentations and AlbumentationsX: where a pipeline keeps its box settings."""

import copy
import importlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from shmring._compat.releases import Library

_FORMAT = "pascal_voc"  # x1, y1, x2, y2 in pixels.
_NEAREST = (0, 6)  # OpenCV's INTER_NEAREST and INTER_NEAREST_EXACT.
_REFLECTING_BORDERS = (2, 4)  # Its BORDER_REFLECT and BORDER_REFLECT_101.
_MIRRORING = ("HorizontalFlip", "VerticalFlip", "Transpose", "D4", "SquareSymmetry")


def _probe() -> object:
    library = importlib.import_module("albumentations")
    return _box_settings(_compose([library.HorizontalFlip()], library.BboxParams("yolo")))


LIBRARY = Library(
    "albumentations",
    private_names=(),
    otherwise="The thresholds in a pipeline's bbox_params, such as min_area, are not applied.",
    probe=_probe,
)


def is_transform(transform: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


def own_pipeline(
    transform: Any, with_boxes: bool, with_keypoints: bool = False, mask_names: Sequence[str] = ()
) -> Any:
    """A copy of a pipeline or a transform, which can be seeded and takes targets in our formats."""
    library = importlib.import_module("albumentations")
    is_trusted, transform = LIBRARY.is_trusted(), copy.deepcopy(transform)
    boxes = library.BboxParams(_FORMAT) if with_boxes else None
    is_pipeline = isinstance(transform, library.Compose)
    if is_pipeline and with_boxes and is_trusted and "bboxes" in transform.processors:
        boxes = _box_settings(transform)
    parts = transform.transforms if is_pipeline else [transform]
    options: dict[str, Any] = {"p": transform.p} if is_pipeline else {}
    if with_keypoints and any(_moving_parts(parts)):
        _require_keypoints(parts)
        options["keypoint_params"] = library.KeypointParams("xy")
    if mask_names:
        _require_nearest(parts)
        options["additional_targets"] = {name: "mask" for name in mask_names if name != "mask"}
    return _compose(parts, boxes, **options)


def refuse_reflections(pipeline: Any) -> None:
    """Albumentations repeats the objects that a reflected border shows."""
    for part in _moving_parts([pipeline]):
        if getattr(part, "border_mode", None) in _REFLECTING_BORDERS:
            raise TypeError(
                f"{type(part).__name__} reflects the image into its border, which masks of "
                "instances and keypoints cannot follow. Give it border_mode=cv2.BORDER_CONSTANT."
            )


def lambdas_without(target: str, pipeline: Any) -> Iterator[Any]:
    """The `Lambda`s that have no function for `target`, and so leave it where it is."""
    for part in _moving_parts([pipeline]):
        function = getattr(part, "custom_apply_fns", {}).get(target)
        if getattr(function, "__name__", None) == "noop":
            yield part


def moves_pixels(pipeline: Any) -> bool:
    return any(_moving_parts([pipeline]))


def may_mirror(pipeline: Any) -> bool:
    return any(type(part).__name__ in _MIRRORING for part in _moving_parts([pipeline]))


def _require_keypoints(transforms: Any) -> None:
    unimplemented = importlib.import_module("albumentations").DualTransform.apply_to_keypoints
    for part in _moving_parts(transforms):
        if type(part).apply_to_keypoints is unimplemented:
            raise TypeError(f"{type(part).__name__} cannot move keypoints. Take it out.")


def _require_nearest(transforms: Any) -> None:
    for part in _moving_parts(transforms):
        if getattr(part, "mask_interpolation", None) not in (None, *_NEAREST):
            cure = "mask_interpolation=cv2.INTER_NEAREST"
        elif getattr(part, "area_for_downscale", None) == "image_mask":
            cure = 'area_for_downscale="image"'
        else:
            continue
        name = type(part).__name__
        raise TypeError(f"{name} would blend a mask's values into new ones. Give it {cure}.")


def _moving_parts(transforms: Any) -> Iterator[Any]:
    """The single transforms, within any containers, that do more than change colours."""
    library = importlib.import_module("albumentations")
    for part in transforms:
        if isinstance(part, library.BaseCompose):
            yield from _moving_parts(part.transforms)
        elif isinstance(part, library.DualTransform):
            yield part


def _box_settings(pipeline: Any) -> Any:
    """The pipeline's `BboxParams`, changed to our box format. The user's thresholds stay."""
    settings = pipeline.processors["bboxes"].params
    changes: dict[str, Any] = {"format": _FORMAT}
    if hasattr(settings, "coord_format"):  # AlbumentationsX's names.
        changes = {"coord_format": _FORMAT, "bbox_type": "hbb"}
    for name, value in (changes | {"label_fields": None}).items():
        getattr(settings, name)  # To set one that has been renamed would do nothing, in silence.
        setattr(settings, name, value)
    return settings


def _compose(transforms: Any, boxes: Any, **options: Any) -> Any:
    compose = importlib.import_module("albumentations").Compose
    # AlbumentationsX reports each new pipeline to its makers. These are not the user's own.
    if "telemetry" in inspect.signature(compose).parameters:
        options["telemetry"] = False
    return compose(transforms, boxes, **options)
