"""Datasets of (image, label): a folder per class, or a list."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shmring._warnings import warn_caller
from shmring.vision._arguments import Array, ColorLike, PathLike, as_flag
from shmring.vision._datasets.base import FileDataset, subset
from shmring.vision._datasets.labelled import Labelled, Labels
from shmring.vision._decode.reader import CacheLike, ReadOptions
from shmring.vision._decode.reading import MAX_PIXELS, WHITE
from shmring.vision._decode.source import Source
from shmring.vision._errors import LabelError
from shmring.vision._labels.files import find_images, is_hidden, read_class_names, splits_among
from shmring.vision._labels.lists import read_entries, take_pairs
from shmring.vision._labels.paths import PathTable
from shmring.vision._steps.chain import Compose


class _Classification(Labelled, FileDataset):
    def __init__(
        self,
        paths: PathTable,
        labels: Array,
        transforms: Iterable[Any],
        chosen: Array,
        options: ReadOptions,
    ) -> None:
        self._steps = Compose(transforms)
        paths.keep(chosen)
        self._set_files(paths, options)
        self.labels: Array = labels[chosen] if len(chosen) < len(labels) else labels
        self._set_spec({self._steps._view_count: 0})

    @functools.cached_property
    def targets(self) -> Array:
        """`labels`, under torchvision's name."""
        return self.labels

    def _convert_first_release(self) -> None:
        super()._convert_first_release()
        self._steps = Compose(vars(self).pop("_chain")._steps)

    def _load(self, index: int) -> tuple[Array | Source, Labels]:
        index = self._checked(index)
        return self._source(index), {self._steps._view_count: int(self.labels[index])}

    def _name(self, index: int) -> str:
        return f"{self.path(index)} (sample {self._checked(index)})"


class ImageFolder(_Classification):
    """The images under `root`, each labelled by the folder of `root` that it lies in.

    Classes are numbered in torchvision's order, or in that of `classes`, a list of names or a file
    of them. With `labelled=False`, every image under `root` is taken, with the label 0.
    """

    def __init__(
        self,
        root: PathLike,
        transforms: Iterable[Any] = (),
        *,
        labelled: bool = True,
        classes: Iterable[str] | PathLike | None = None,
        fraction: float = 1.0,
        seed: int = 0,
        cache: CacheLike = False,
        cache_bytes: int | None = None,
        max_side: int | None = None,
        reduce: bool = False,
        background: ColorLike = WHITE,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        labelled = as_flag("labelled", labelled, default=True)
        if classes is not None and not labelled:
            raise ValueError("classes= names folders that labelled=False ignores. Leave one out.")
        root = os.path.abspath(os.path.expanduser(root))
        with os.scandir(root) as entries:
            names = sorted(e.name for e in entries if e.is_dir() and not is_hidden(e.name))
        folders = {name: os.path.join(root, name) for name in names}
        if not labelled:
            folders = {os.path.basename(root): root}
        self.classes = list(folders) if classes is None else _as_classes(classes, root, names)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        paths, counts = PathTable(root), {}
        for name, folder in folders.items():
            images = find_images(folder)
            paths.extend(images)
            counts[name] = len(images)
        if not paths:
            raise LabelError(
                f"{root} has no class folders with images in them. ImageFolder reads "
                "root/CLASS/image.jpg; for images without classes, pass labelled=False."
                if labelled
                else f"{root} holds no images."
            )
        if classes is None and len(splits := splits_among(folders)) > 1:
            warn_caller(
                f"{root} holds the splits {', '.join(splits)}, and ImageFolder takes them for "
                f"classes. Pass one split's folder, such as {folders[splits[0]]}. If they are "
                "classes, name them in classes=."
            )
        if classes is None and (empty := [name for name, count in counts.items() if not count]):
            warn_caller(
                f"{len(empty)} of the folders in {root}, such as {empty[0]!r}, hold no images "
                "but count as classes. Remove those that are not."
            )
        labels = np.repeat([self.class_to_idx[name] for name in counts], list(counts.values()))
        chosen = subset(len(paths), fraction, seed)
        options = ReadOptions(cache, cache_bytes, max_side, reduce, background, max_pixels)
        super().__init__(paths, labels, transforms, chosen, options)


class ImageList(_Classification):
    """The images of a file with lines of `path label`, or of a sequence of such pairs.

    Paths may hold spaces. They start from `root`, by default the file's folder.
    """

    def __init__(
        self,
        file: PathLike | Iterable[tuple[PathLike, int]],
        transforms: Iterable[Any] = (),
        root: PathLike | None = None,
        *,
        fraction: float = 1.0,
        seed: int = 0,
        cache: CacheLike = False,
        cache_bytes: int | None = None,
        max_side: int | None = None,
        reduce: bool = False,
        background: ColorLike = WHITE,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        folder = None if root is None else os.path.abspath(os.path.expanduser(root))
        if isinstance(file, str | os.PathLike):
            file = os.path.abspath(os.path.expanduser(file))
            paths, labels = read_entries(file, folder or os.path.dirname(file))
        else:
            paths, labels = take_pairs(file, folder or os.getcwd())
        chosen = subset(len(paths), fraction, seed)
        options = ReadOptions(cache, cache_bytes, max_side, reduce, background, max_pixels)
        super().__init__(paths, labels, transforms, chosen, options)


def _as_classes(classes: Any, root: str, folders: Sequence[str]) -> list[str]:
    if isinstance(classes, str | os.PathLike):
        classes = read_class_names(os.path.expanduser(classes))
    # A set has no order, and a mapping's numbers would be ignored.
    if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset | Mapping):
        raise TypeError(
            f"classes must be a list of folder names or a file of them, not {classes!r:.80}."
        )
    names = [str(name) for name in classes]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes names {repeated[0]!r} twice, so it has no one number.")
    if unknown := sorted(set(folders) - set(names)):
        raise LabelError(
            f"{len(unknown)} of the folders in {root}, such as {unknown[0]!r}, are not among the "
            f"{len(names)} names in classes=. Add them there, or move them away."
        )
    return names
