"""Which mask belongs to which image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from shmring._os.files import with_slashes
from shmring.vision._arguments import PathLike
from shmring.vision._errors import LabelError
from shmring.vision._labels.files import find_images, is_image_name, read_lines, walk

# Cityscapes ends an image's name with the first, and its masks of classes with the second.
_IMAGE_SUFFIX = "_leftImg8bit"
_MASK_SUFFIX = f"(?:{_IMAGE_SUFFIX}|_gt(?:Fine|Coarse)_label(?:Train)?Ids)?"


def find_pairs(
    images: str, masks: str, names: Iterable[str] | PathLike | None, suffix: str | None
) -> list[tuple[str, str]]:
    """Each image's path and its mask's. The arguments are `SegmentationFolder`'s."""
    masks_of = _masks_by_name(masks, suffix)
    every_mask = {path for paths in masks_of.values() for path in paths}
    # The two may share a folder.
    named = [
        (_name_of(path, images), path) for path in find_images(images) if path not in every_mask
    ]
    if not named:
        raise LabelError(
            f"{images} holds no images. If they share a folder with their masks, say how a mask's "
            'name ends, as with suffix="_mask" or suffix=".png".'
        )
    if names is not None:
        named = _only_listed(named, names, images)
    if missing := [path for name, path in named if name not in masks_of]:
        wanted = _name_of(missing[0], images) + (suffix or "")
        raise LabelError(
            f"{missing[0]} has no mask named {wanted} in {masks}. "
            f"{len(missing):,} of the {len(named):,} images have none. If only some are labelled, "
            "list those in names=, such as VOC's ImageSets/Segmentation/train.txt. If a mask's "
            'name has an ending of its own, pass it, as in suffix="_mask".'
        )
    image_of = dict(named)
    for name, path in named:
        if image_of[name] != path:
            raise LabelError(
                f"{path} and {image_of[name]} would share a mask. Rename or remove one."
            )
        if len(masks_of[name]) > 1:
            first, second = sorted(map(os.path.basename, masks_of[name]))[:2]
            ending = second[len(name.rpartition("/")[2]) :]
            raise LabelError(
                f"{path} has more than one mask: {first} and {second}. Choose one kind, as with "
                f"suffix={ending!r}."
            )
    return [(path, masks_of[name][0]) for name, path in named]


def _masks_by_name(folder: str, suffix: str | None) -> dict[str, list[str]]:
    if suffix is not None and not isinstance(suffix, str):
        raise TypeError(f'suffix must be text, such as "_mask", not {suffix!r}.')
    ending = _MASK_SUFFIX if suffix is None else re.escape(suffix)
    pattern, found = re.compile(rf"(.+?){ending}(?:\.\w+)?", re.DOTALL), defaultdict(list)
    for parent, file in walk(folder):
        path = os.path.join(parent, file)
        is_candidate = is_image_name(file) or file.lower().endswith(".npy")
        if is_candidate and (match := pattern.fullmatch(_within(path, folder))):
            found[match[1]].append(path)
    return found


def _only_listed(
    named: list[tuple[str, str]], names: Iterable[str] | PathLike, folder: str
) -> list[tuple[str, str]]:
    if isinstance(names, str | os.PathLike):
        names = [line.text for line in read_lines(os.path.expanduser(names))]
    wanted = {with_slashes(str(name)).removesuffix(_IMAGE_SUFFIX) for name in names}
    if not wanted:
        raise LabelError("names= lists no images. Leave it out to take them all.")
    if unknown := sorted(wanted.difference(name for name, _ in named)):
        raise LabelError(
            f"{len(unknown):,} of the names, such as {unknown[0]!r}, are not images in {folder}. "
            f"Give each without its extension, as in {named[0][0]!r}."
        )
    return [(name, path) for name, path in named if name in wanted]


def _name_of(image: str, folder: str) -> str:
    return os.path.splitext(_within(image, folder))[0].removesuffix(_IMAGE_SUFFIX)


def _within(path: str, folder: str) -> str:
    return with_slashes(path[len(os.path.join(folder, "")) :])
