"""What the commands share: their result, their kinds of argument, and naming a dataset."""

import argparse
import functools
import importlib
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from shmring.vision._labels.label_files import has_label_files

SOURCE_HELP = """SOURCE is a folder of images, with or without a subfolder per class, which gets a
random crop and a flip; a folder with YOLO labels, which gets a flip and a
letterbox; or MODULE:FACTORY or FILE.py:FACTORY. The factory is a dataset, or a
function or class that returns one when called without arguments."""


class UsageError(Exception):
    """The arguments name something that cannot be used."""


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any]
    text: str
    ok: bool = True


def whole_number(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above zero, not {text!r}")
    return value


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if count := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 4GiB, not {text!r}")


def output_file(text: str) -> Path:
    """Refused now, and not after the work that the file was to hold."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; name a file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{str(path.parent)!r} is not a folder you can write to")
    return path


def add_source(parser: argparse.ArgumentParser, batch_size: int) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an image folder, or MODULE:FACTORY")
    parser.add_argument(
        "-b",
        "--batch-size",
        type=whole_number,
        default=batch_size,
        metavar="N",
        help="samples in a batch (default: %(default)s)",
    )
    parser.add_argument(
        "--size",
        type=whole_number,
        default=224,
        metavar="PIXELS",
        help="the side of an image folder's samples (default: %(default)s)",
    )


def load_source(source: str, size: int) -> Any:
    if (folder := Path(source).expanduser()).is_dir():
        vision = import_vision()
        try:
            if _has_yolo_labels(folder):
                return vision.YoloDataset(folder, size, [vision.HorizontalFlip()])
            crop_and_flip = [vision.RandomResizedCrop(size), vision.HorizontalFlip()]
            classes = any(path.is_dir() and path.name[0] != "." for path in folder.iterdir())
            return vision.ImageFolder(folder, crop_and_flip, labelled=classes)
        except (OSError, ValueError) as error:
            raise UsageError(str(error)) from error

    where, _, name = source.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{source!r} is neither a folder nor of the form MODULE:FACTORY.")
    module = _import(where)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{where} has nothing called {name!r}.") from None
    dataset = found() if callable(found) and not _is_dataset(found) else found
    if not _is_dataset(dataset):
        raise UsageError(
            f"{source} gave {type(dataset).__name__}, which is not a dataset. "
            "It needs spec and fill, __getitem__, or __iter__."
        )
    return dataset


def import_vision() -> Any:
    try:
        return importlib.import_module("shmring.vision")
    except ImportError as error:
        raise UsageError(str(error)) from error


def _has_yolo_labels(folder: Path) -> bool:
    return has_label_files(os.path.abspath(folder))


def _import(where: str) -> Any:
    folder, name = Path.cwd(), where
    if where.endswith(".py"):
        if not (file := Path(where).expanduser().resolve()).is_file():
            raise UsageError(f"There is no file {where}.")
        folder, name = file.parent, file.stem
    elif not all(part.isidentifier() for part in where.split(".")):
        raise UsageError(f"{where!r} is neither a module's name nor a .py file.")
    # Through sys.path, so that its own imports work, and spawned workers find it too.
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r} in {folder} or installed.") from None
    if where.endswith(".py") and Path(getattr(module, "__file__", None) or "") != file:
        raise UsageError(f"{where} has the name of the loaded module {name!r}. Rename the file.")
    return module


def _is_dataset(value: Any) -> bool:
    methods = ("fill", "__getitem__", "__iter__")
    return not isinstance(value, type | str) and any(hasattr(value, name) for name in methods)
