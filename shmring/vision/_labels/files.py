"""Finding images in folders, and reading lists and label files as people save them."""

import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shmring._os.files import with_slashes
from shmring._warnings import warn_caller
from shmring.vision._decode.reading import peek_header
from shmring.vision._errors import LabelError
from shmring.vision._labels.paths import PathTable

SUFFIX = r"\.(?:jpe?g|jpe|jfif|png|webp|avif|bmp|tiff?|gif|p[bgpn]m)"
_IMAGE_NAME = re.compile(SUFFIX + "$", re.IGNORECASE)
_UNREADABLE_NAME = re.compile(r"\.(?:hei[cf]|jp2|jxl)$", re.IGNORECASE)
# A path may hold " #" too, so in a list a comment starts only after the image's suffix.
# Nor does it start at a # within a word that ends like an image, as in "clip.gif#t=1.jpg".
_COMMENTED = re.compile(
    rf"(.*?{SUFFIX}[\"']?(?:\s[^#]*?)??)(?:\s+#|#(?!\S*{SUFFIX}(?:[\s\"'#]|$))).*", re.IGNORECASE
)
_WORD_END = re.compile(r"(?<=\S)(?=[\s#]|$)")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_BLOCK_CHARACTERS = 1 << 16


@dataclass(frozen=True, slots=True)
class Line:
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"

    def error(self, problem: str) -> LabelError:
        shown = self.text if len(self.text) <= 100 else self.text[:100] + "..."
        return LabelError(f"{self}: {problem} The line is {shown!r}.")

    def to_number(self, word: str) -> float:
        try:
            number = float(word)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or "_" in word:
            cure = " Separate values by spaces, and write decimals with a point."
            raise self.error(f"{word!r} is not a number.{cure if set(word) & set(',;') else ''}")
        return number

    def to_class(self, word: str, least: int = 0) -> int:
        number = self.to_number(word)
        if number % 1 or not least <= number < 2**31:
            raise self.error(
                f"the class {word} is not a whole number from 0 up. "
                "Are the columns in another order?"
            )
        return int(number)


def read_blocks(file: str) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with its first line's number. Every line ends in a newline.

    Bytes that are not UTF-8 are kept as surrogates, so that a path with them still opens.
    """
    with open(file, "rb") as stream:
        encoding = json.detect_encoding(stream.peek(4)[:4])
        text, number = io.TextIOWrapper(stream, encoding, "surrogateescape"), 1
        try:
            while block := text.read(_BLOCK_CHARACTERS) + text.readline():
                yield number, block if block.endswith("\n") else block + "\n"
                number += block.count("\n")
        except UnicodeError as error:
            raise LabelError(f"{file} is not text, or is cut short: {error}.") from None


def lines_of(file: str, first_number: int, block: str) -> Iterator[Line]:
    """A block's lines that are not blank, stripped."""
    for number, raw in enumerate(block.split("\n"), first_number):
        if "\0" in raw:
            raise LabelError(f"{file}, line {number}: this is not text. Save the file as UTF-8.")
        # Files joined with `cat` keep each one's byte order mark.
        if stripped := raw.strip().strip("\ufeff\x1a").strip():
            yield Line(file, number, stripped)


def read_lines(file: str) -> Iterator[Line]:
    for first_number, block in read_blocks(file):
        yield from lines_of(file, first_number, block)


def without_comments(lines: Iterable[Line], folders: Sequence[str]) -> Iterator[Line]:
    """A list's entries. A # in the name of a file under one of `folders` starts no comment."""
    for line in lines:
        text = line.text
        if "#" not in text:
            yield line
            continue
        if name_end := _end_of_name_with_hash(text, folders):
            text = text[:name_end] + text[name_end:].partition("#")[0]
        elif text[0] == "#":
            continue
        elif found := _COMMENTED.fullmatch(text):
            text = found[1]
        yield Line(line.file, line.number, text.strip())


def _end_of_name_with_hash(text: str, folders: Sequence[str]) -> int | None:
    """The length of the longest start of `text` that holds a # and names a file."""
    ends = [found.start() for found in _WORD_END.finditer(text, text.index("#") + 1)]
    for end in reversed(ends):
        if any(os.path.isfile(resolve(folder, text[:end])) for folder in folders):
            return end
    return None


def resolve(folder: str, name: str) -> str:
    """The path that a list's entry means, be it quoted or written with backslashes."""
    if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'":
        name = name[1:-1]
    path = os.path.join(folder, name)
    if "\\" in name and not os.path.exists(path):
        path = os.path.join(folder, name.replace("\\", "/"))
    return with_slashes(path).replace("/./", "/").replace("/", os.sep)


def any_exists(paths: Sequence[str] | PathTable) -> bool:
    """Whether any of about fifty of the paths exists. If none does, the root is wrong."""
    sample = range(0, len(paths), max(1, len(paths) // 50))
    return any(os.path.isfile(paths[index]) for index in sample)


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name[-5:]))


def is_entry(path: str) -> bool:
    """False for a list's line that names no image, such as a title."""
    return is_image_name(path) or os.path.isfile(path)


def wrong_root_error(line: Line, path: str) -> LabelError:
    return line.error(
        f"{path} does not exist, and neither do the list's other images. "
        "Pass root=, the folder that the paths start from."
    )


def no_entry_error(line: Line, path: str) -> LabelError:
    return line.error(
        f"{path} does not exist, and is not named like an image. "
        "If this is a title or a header, start the line with #."
    )


def splits_among(names: Iterable[str]) -> list[str]:
    """The folders named like train/, val2017/, test_set/ or CVAT's obj_train_data/."""
    extras = r"^obj_|[-_]?(?:\d+|set|data|images)$"
    return sorted(name for name in names if re.sub(extras, "", name.lower()) in _SPLITS)


def read_class_names(file: str) -> list[str]:
    names = [line.text for line in read_lines(file) if not line.text.startswith("# ")]
    if not names:
        raise LabelError(f"{file} names no classes. It should have one name on each line.")
    return names


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_images(folder: str) -> list[str]:
    """Every image at any depth, in torchvision's order. Links are followed, but not in circles."""
    found = sorted(walk(folder), key=lambda file: (with_slashes(file[0]), file[1]))
    paths = [os.path.join(parent, name) for parent, name in found]
    if unreadable := [path for path in paths if _UNREADABLE_NAME.search(path)]:
        warn_caller(
            f"{len(unreadable):,} images such as {unreadable[0]} are in a format that "
            "shmring.vision does not read, and are left out. Convert them to JPEG or PNG."
        )
    return [
        path
        for path in paths
        if is_image_name(path) or (not os.path.splitext(path)[1] and peek_header(path))
    ]


def walk(folder: str, ancestors: frozenset[str] = frozenset()) -> Iterator[tuple[str, str]]:
    """The folder and the name of each file that is not hidden."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from walk(entry.path, ancestors | {real})
        elif entry.is_file() or entry.is_symlink():
            yield folder, entry.name
