"""Which label file belongs to which image, and a warning for any that belongs to none."""

import filecmp
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from shmring._os.files import with_slashes
from shmring._warnings import warn_caller
from shmring.vision._errors import LabelError
from shmring.vision._labels.files import is_image_name, walk

IMAGE_FOLDERS = ("images", "jpegimages")
LABEL_FOLDERS = ("labels", "Labels")

_LABEL_ROW = re.compile(rb"^\W*\d\S*(?:[ \t]+[-+.\d]\S*){4}", re.MULTILINE)
_OTHER_FORMATS = (".xml", ".json")


def label_paths(image: str) -> Iterator[str]:
    """Where an image's labels may be, likeliest first: under labels/ for images/, or beside it."""
    folder, name = os.path.split(os.path.splitext(image)[0])
    folders = [*_label_folders(folder)[:2], folder, *_label_folders(folder)[2:]]
    return (os.path.join(one, name + suffix) for suffix in (".txt", ".TXT") for one in folders)


def find_label_file(image: str) -> str | None:
    file = next(filter(os.path.lexists, label_paths(image)), None)
    if file and not os.path.isfile(file):
        raise LabelError(
            f"{file} should hold the labels of {image}, but is a folder or a broken link. "
            "Restore the file, or remove it if the image is background."
        )
    return file


def holds_labels(file: str) -> bool:
    """Tells a label file from a README, a list of images or a list of classes."""
    try:
        with open(file, "rb") as stream:
            start = stream.read(4096)
    except OSError:
        return False
    # Without its zero bytes, UTF-16 reads as ASCII.
    return bool(_LABEL_ROW.search(start.replace(b"\0", b"")))


def has_label_files(folder: str) -> bool:
    """Whether this is a detection dataset: one of its first thousand images has YOLO labels."""
    files = (os.path.join(parent, name) for parent, name in walk(folder) if is_image_name(name))
    images = itertools.islice(files, 1000)
    return any(holds_labels(file) for image in images for file in label_paths(image))


def warn_of_unread_labels(
    images: Sequence[str], files: Sequence[str | None], source_folder: str | None
) -> None:
    """`files` has each image's label file, and `source_folder` is None for a list."""
    background = [image for image, file in zip(images, files, strict=True) if file is None]
    read = {os.path.splitext(image)[0]: file for image, file in zip(images, files, strict=True)}
    used = set(files)
    image_stems = functools.cache(_image_stems)
    unread = []
    for file, stem in _files_near(images, source_folder, widely=bool(background)):
        suffix = os.path.splitext(file)[1].lower()
        if file in used:
            continue
        if suffix in _OTHER_FORMATS:
            is_unread = stem in read and read[stem] is None
        elif suffix != ".txt":
            is_unread = False
        elif stem in read:
            taken = read[stem]
            is_unread = holds_labels(file) and not (taken and filecmp.cmp(file, taken, False))
        else:
            # A list may leave images out, and their labels with them.
            matters = bool(background or source_folder)
            has_image = stem in image_stems(os.path.dirname(stem))
            is_unread = matters and not has_image and holds_labels(file)
        if is_unread:
            unread.append(file)
    if not unread:
        return
    effect = ""
    if background:
        effect = (
            f"{len(background):,} images such as {background[0]} have no label file and count as "
            "background, while "
        )
    warn_caller(
        f"{effect}{len(set(unread)):,} label files such as {min(unread)} are not read. Each image "
        "takes one .txt file of its own name. Check that the names match, and that no image is "
        "missing or has two label files."
    )


@functools.lru_cache(maxsize=64)
def _label_folders(folder: str) -> list[str]:
    """The folder's path with labels/ in place of each images/ in turn, the innermost first."""
    parts = folder.split(os.sep)
    return [
        os.sep.join([*parts[:at], name, *parts[at + 1 :]])
        for at in reversed(range(len(parts)))
        if parts[at].lower() in IMAGE_FOLDERS
        for name in LABEL_FOLDERS
    ]


def _files_near(
    images: Sequence[str], source_folder: str | None, widely: bool
) -> Iterator[tuple[str, str]]:
    """Each file in the folders where labels are kept, and its image's path without a suffix.

    `widely` adds the label folders' subfolders, for when some image has no label file.
    """
    folders = {os.path.dirname(image) for image in images}
    # Whole trees are searched too, since a folder's name may be the misspelt one.
    trees = {source_folder} if source_folder else set()
    if widely:
        trees |= set(filter(None, map(_innermost_image_folder, folders)))
    for folder in sorted(folders):
        for labels in filter(os.path.isdir, [folder, *_label_folders(folder)]):
            for name in os.listdir(labels):
                if not name.startswith(".") and not is_image_name(name):
                    yield os.path.join(labels, name), _stem(folder, name)
    for tree in sorted(trees):
        for labels in filter(os.path.isdir, _label_folders(tree)):
            for parent, name in walk(labels):
                yield os.path.join(parent, name), _stem(tree + parent[len(labels) :], name)


def _innermost_image_folder(folder: str) -> str | None:
    found = re.match(r"(?i).*/(?:jpeg)?images(?=/|$)", with_slashes(folder))
    return folder[: found.end()] if found else None


def _image_stems(folder: str) -> set[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {_stem(folder, name) for name in names if is_image_name(name)}


def _stem(folder: str, name: str) -> str:
    return os.path.join(folder, os.path.splitext(name)[0])
