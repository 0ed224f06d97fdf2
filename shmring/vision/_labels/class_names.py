"""A YOLO dataset's class names: from the argument, or from the file that its export holds."""

import glob
import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shmring._os.files import with_slashes
from shmring._warnings import warn_caller
from shmring.vision._arguments import PathLike, is_integer
from shmring.vision._errors import LabelError
from shmring.vision._labels.files import read_class_names, splits_among
from shmring.vision._labels.label_files import label_paths

# Label Studio's, darknet's and CVAT's, and two of Roboflow's.
_NAME_FILES = ("classes.txt", "*.names", "_darknet.labels", "_classes.txt")


@dataclass(frozen=True)
class PoseSettings:
    """What the data.yaml of a pose dataset says of its keypoints, unchecked."""

    file: str
    kpt_shape: object
    flip_idx: object


@dataclass(frozen=True)
class Description:
    """What a file or an argument, the `origin`, says of a dataset."""

    origin: str = ""
    names: list[str] | None = None
    pose: PoseSettings | None = None


def describe_dataset(
    classes: int | PathLike | Sequence[str] | None, home: str, image: str
) -> Description:
    """`home` is the source's folder, and `image` the path of one of its images."""
    folders = [home, os.path.dirname(next(label_paths(image)))]
    # The folder above images/, or above CVAT's obj_train_data/.
    folders += re.findall(r"(?i)^(.*)/(?:(?:jpeg)?images|obj_[^/]*_data)/", with_slashes(image))
    found = _find_yaml(folders)
    classes = _find_name_file(folders) if classes is None else classes
    if classes is None:
        return found
    if not isinstance(classes, str | os.PathLike):
        return Description("classes=", _as_names(classes), found.pose)
    file = os.path.expanduser(classes)
    if not file.lower().endswith((".yaml", ".yml")):
        return Description(file, read_class_names(file), found.pose)
    given = _read_yaml(file)
    if given.names is None:
        raise LabelError(f"{file} has no `names`. Pass classes= a count or a list of names.")
    return given


def _as_names(classes: Any) -> list[str]:
    if isinstance(classes, Sequence):
        names = [str(name) for name in classes]
    else:
        names = [str(n) for n in range(classes)] if is_integer(classes) else []
    if not names:
        raise ValueError(f"classes must be a count, a list of names or a file, not {classes!r}.")
    return names


def _find_name_file(folders: list[str]) -> str | None:
    for folder in folders:
        for pattern in _NAME_FILES:
            if len(found := glob.glob(os.path.join(glob.escape(folder), pattern))) == 1:
                return found[0]
    return None


def _find_yaml(folders: list[str]) -> Description:
    """Ultralytics' data.yaml. Roboflow puts it above train/ and valid/."""
    splits = [folder for folder in folders if splits_among([os.path.basename(folder)])]
    for folder in [*folders, *map(os.path.dirname, splits)]:
        if os.path.isfile(file := os.path.join(folder, "data.yaml")):
            try:
                return _read_yaml(file)
            except LabelError as error:
                warn_caller(f"{error} Until then, that file is ignored.")
                break
    return Description()


def _read_yaml(file: str) -> Description:
    try:
        yaml = importlib.import_module("yaml")
    except ImportError:
        raise LabelError(f"Reading {file} needs PyYAML: pip install pyyaml.") from None
    try:
        with open(file, "rb") as stream:
            # This loader keeps every value as text, so a class may be called "no" or "007".
            content = yaml.load(stream, yaml.BaseLoader)
        names = content.get("names")
        if isinstance(names, dict):
            names = [names[str(number)] for number in range(len(names))]
    except (yaml.YAMLError, AttributeError, KeyError) as error:
        raise LabelError(
            f"{file} is not YAML whose `names` are a list, or are numbered from 0 without a gap "
            f"({type(error).__name__}: {error}). Correct it."
        ) from None
    has_names = isinstance(names, list) and names
    pose = None
    if "kpt_shape" in content:
        pose = PoseSettings(file, content["kpt_shape"], content.get("flip_idx"))
    return Description(file, _as_names(names) if has_names else None, pose)
