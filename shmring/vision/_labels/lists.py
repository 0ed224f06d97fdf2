"""Lists of `path label`, read a block at a time so that millions of lines fit in memory."""

import itertools
import os
import re
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmring.vision._arguments import Array, is_integer
from shmring.vision._errors import LabelError
from shmring.vision._labels.files import (
    SUFFIX,
    Line,
    any_exists,
    is_entry,
    lines_of,
    no_entry_error,
    read_blocks,
    read_lines,
    resolve,
    without_comments,
    wrong_root_error,
)
from shmring.vision._labels.paths import PathTable

# The lines of most lists, which can be read many at once. All others are read one by one.
_PLAIN_LINE = re.compile(
    rf"""
    ^("?) (?:\./)? ([^\s\#"'\0\ufeff\x1a] [^\n\#]* (?i:{SUFFIX})) \1  # The path, perhaps quoted.
    [ \t]+ (-1|[0-9]{{1,9}})                                          # The label.
    (?:[ \t]+\#[ ].*|[ \t]*)$                                    # Perhaps a comment.
    """,
    re.MULTILINE | re.VERBOSE,
)
_NUMBER = re.compile(r"[-+.,\deE]+")
_PAIRS_AT_ONCE = 10_000


def read_entries(file: str, folder: str) -> tuple[PathTable, Array]:
    """The paths and labels of a list."""
    paths, labels = PathTable(folder), array("q")
    no_entry: LabelError | None = None
    for first_number, text in read_blocks(file):
        if plain := _plain_entries(text, folder):
            paths.extend([name for _, name, _ in plain])
            labels.extend([int(label) for _, _, label in plain])
            continue
        block = []
        for line in without_comments(lines_of(file, first_number, text), [folder]):
            path, label = _entry(line, folder)
            if no_entry is None and not is_entry(path):
                no_entry = no_entry_error(line, path)
            block.append(path)
            labels.append(label)
        paths.extend(block)
    if not labels:
        raise LabelError(f"{file} lists no images. Each line should be `path label`.")
    if not any_exists(paths):
        raise wrong_root_error(next(without_comments(read_lines(file), [folder])), paths[0])
    if no_entry:
        raise no_entry
    return paths, np.frombuffer(labels, np.int64)


def take_pairs(pairs: Iterable[Any], folder: str) -> tuple[PathTable, Array]:
    """The paths and labels of a program's own pairs."""
    paths, labels = PathTable(folder), array("q")
    remaining = iter(pairs)
    while block := list(itertools.islice(remaining, _PAIRS_AT_ONCE)):
        for pair in block:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not is_integer(pair[1]):
                raise LabelError(f"Entry {len(labels)} is {pair!r}, not (path, integer label).")
            labels.append(pair[1])
        paths.extend([os.fspath(path) for path, _ in block])
    if not labels:
        raise LabelError("ImageList was given no (path, label) pairs.")
    return paths, np.frombuffer(labels, np.int64)


def _plain_entries(text: str, folder: str) -> list[tuple[str, str, str]] | None:
    """Each line's quote, path and label, or None if any line is not plain."""
    if "\\" in text:
        first = _PLAIN_LINE.search(text)
        # As in `resolve`, a backslash separates folders unless it is part of a file's name.
        if not first or "\\" not in first[2] or os.path.exists(os.path.join(folder, first[2])):
            return None
        text = text.replace("\\", "/")
    if "\0" in text or "/./" in text or ".//" in text:
        return None
    entries = _PLAIN_LINE.findall(text)
    lines = text.split("\n")
    return entries if len(entries) == len(lines) - lines.count("") else None


def _entry(line: Line, folder: str) -> tuple[str, int]:
    *name, label = line.text.rsplit(None, 1)
    if not name or not _NUMBER.fullmatch(label):
        raise line.error(
            "expected a path, a space and the class's number. "
            "If this is a title or a header, start the line with #."
        )
    # -1 is the usual mark of an image without a label.
    return resolve(folder, name[0]), line.to_class(label, least=-1)
