"""Reading a detection dataset's lists and labels. Whatever is wrong is found here, at once.

Boxes leave as rows of x1, y1, x2, y2 in shares of the upright image, clipped to it, and class.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from shmring._warnings import warn_caller
from shmring.vision._arguments import Array, PathLike
from shmring.vision._decode.reading import peek_header
from shmring.vision._errors import LabelError
from shmring.vision._labels.box_report import FAR, BoxReport
from shmring.vision._labels.class_names import describe_dataset
from shmring.vision._labels.files import (
    Line,
    any_exists,
    find_images,
    is_entry,
    no_entry_error,
    read_lines,
    resolve,
    splits_among,
    without_comments,
    wrong_root_error,
)
from shmring.vision._labels.keypoints import are_boxes_with_keypoints, has_visibility_flags
from shmring.vision._labels.label_files import (
    IMAGE_FOLDERS,
    find_label_file,
    holds_labels,
    label_paths,
    warn_of_unread_labels,
)
from shmring.vision._labels.outlines import Outlines
from shmring.vision._labels.poses import Poses
from shmring.vision._labels.yolo_poses import PoseRow, read_poses

Box = tuple[float, float, float, float, int]

# No box in shares of its image has a value this large, however far it hangs over the edge.
_NOT_A_SHARE = 2
# Without a list of classes, a larger number is a misplaced column or an identifier.
_MOST_CLASSES = 100_000
_TRAILING_BOXES = re.compile(r"(?:\s+[-+.\d][-+.\deE]*(?:\s*,\s*[^\s,/\\]+)+)+$")


@dataclass(frozen=True)
class Annotations:
    paths: list[str]
    boxes: list[Array]
    classes: list[str]
    # These are read only if they are asked for.
    outlines: list[Outlines] | None = None
    poses: Poses | None = None


def read_annotations(
    source: PathLike,
    classes: int | PathLike | Sequence[str] | None,
    root: PathLike | None,
    label_format: str | None,
    masks: bool,
    keypoints: bool,
) -> Annotations:
    source = os.path.abspath(os.path.expanduser(source))
    if os.path.isdir(source):
        folder = _image_folder(source)
        paths, inline, home = _images_in(folder, source), None, source
    else:
        paths, inline = _images_listed(source, root)
        folder, home = None, os.path.dirname(source)
    described = describe_dataset(classes, home, paths[0])
    reader = _Reader(described.names, described.origin, label_format)
    if inline and (masks or keypoints):
        raise LabelError(
            f"{source} has boxes on its lines, and so no masks or keypoints. For those, pass a "
            "list of images that have label files."
        )
    reader.outlines, reader.pose_rows = [] if masks else None, [] if keypoints else None
    if inline:
        boxes = [reader.inline(*entry, path) for entry, path in zip(inline, paths, strict=True)]
        _warn_of_label_files(paths, boxes)
    else:
        files = [find_label_file(path) for path in paths]
        if not label_format and (keypoints or described.pose or _have_keypoints(files)):
            reader.label_format = "pose"
        boxes = [reader.label_file(file) for file in files]
    if reader.report.are_most(len(reader.far)):
        raise LabelError(
            f"{reader.far[0]} {len(reader.far):,} of the {reader.report.boxes:,} boxes are like it."
        )
    if not any(map(len, boxes)):
        raise LabelError(
            f"No labels were found for any of the {len(paths):,} images of {source}. "
            f"Those of {paths[0]} should be in {next(label_paths(paths[0]))}, "
            f"as lines of `class x_centre y_centre width height`.{reader.report.summary()}"
        )
    poses = None
    if reader.pose_rows is not None:
        poses = read_poses(source, reader.pose_rows, described.pose, label_format)
    if not inline:
        warn_of_unread_labels(paths, files, folder)
    reader.report.warn(source)
    highest = max(int(rows[:, 4].max()) for rows in boxes if len(rows))
    names = reader.names or [str(n) for n in range(highest + 1)]
    return Annotations(paths, boxes, names, reader.outlines, poses)


@dataclass
class _Reader:
    """Turns lines into boxes. `origin` says where the class `names` came from."""

    names: list[str] | None
    origin: str
    # What the values after a row's first four are. None leaves it to their visibility flags.
    label_format: str | None = None
    report: BoxReport = field(default_factory=BoxReport)
    far: list[LabelError] = field(default_factory=list)  # For each box far past its image.
    # If they are wanted: the outlines of each label file, and the row of each box.
    outlines: list[Outlines] | None = None
    pose_rows: list[PoseRow] | None = None

    def label_file(self, file: str | None) -> Array:
        boxes: list[Box] = []
        if self.outlines is not None:
            self.outlines.append(Outlines())
        for line in read_lines(file) if file else ():
            if not (words := line.text.partition("#")[0].split()):
                continue
            values = _values_after_class(line, words)
            shape = values[:4] if self._is_pose(values) else values
            if not (kept := self._kept(line, self._normalised(line, words, shape))):
                continue
            if self.outlines is not None:
                _check_is_polygon(line, shape, values)
                self.outlines[-1].add_polygon(len(boxes), shape)
            if self.pose_rows is not None:
                self.pose_rows.append((line, np.array(values)))
            boxes += kept
        return np.array(boxes, np.float64).reshape(-1, 5)

    def inline(self, line: Line, text: str, path: str) -> Array:
        """The boxes after a path. An unreadable image is left for the loader to report."""
        header = peek_header(path) if text else None
        boxes = []
        for word in re.sub(r"\s*,\s*", ",", text).split():
            parts = word.split(",")
            if len(parts) != 5:
                raise line.error(f"{word} has {len(parts)} values, not x1,y1,x2,y2,class.")
            x1, y1, x2, y2 = corners = [line.to_number(part) for part in parts[:4]]
            label = self._class(line, parts[4])
            if x2 < x1 or y2 < y1:
                raise line.error(f"{word} ends before it starts. Is it x,y,width,height?")
            if max(corners) <= 1 + FAR and any(value % 1 for value in corners):
                raise line.error(f"{word} looks normalised, but this form takes pixels.")
            height, width = header.upright_size if header else (max(y2, 1), max(x2, 1))
            box = (x1 / width, y1 / height, x2 / width, y2 / height)
            if max(x2 - 1 - width * (1 + FAR), y2 - 1 - height * (1 + FAR)) > 0:
                self._note_far(
                    max(box),
                    line.error(
                        f"{word} reaches past the image, which is {width} wide and {height} high. "
                        "Was the image resized or turned after it was labelled?"
                    ),
                )
            boxes += self._kept(line, (*box, label))
        return np.array(boxes, np.float64).reshape(-1, 5)

    def _is_pose(self, values: list[float]) -> bool:
        is_pose = self.label_format == "pose" if self.label_format else has_visibility_flags(values)
        return is_pose and len(values) > 5

    def _normalised(self, line: Line, words: list[str], values: list[float]) -> Box:
        """The box of a row, whose `values` are a centre and a size, or a polygon's points."""
        if len(values) < 4 or len(values) % 2:
            cause = " Is the last a confidence, as in saved predictions?" * (len(values) == 5)
            raise line.error(
                f"{len(words)} values are neither `class x_centre y_centre width height` nor a "
                f"class and a polygon's points.{cause}"
            )
        label, least, most = self._class(line, words[0]), min(values), max(values)
        if len(values) == 4 and min(values[2:]) < 0:
            raise line.error(f"the width or height {min(values[2:]):g} is negative.")
        if most > 1 + FAR:
            cause = "these look like pixel coordinates. Divide them by the image's width and height"
            self._note_far(most, line.error(f"{most:g} is past 1, so {cause}."))
        elif least < -FAR:
            problem = f"{least:g} is negative, but coordinates run from 0 to 1."
            self._note_far(1 - least, line.error(problem))
        if len(values) > 4:
            xs, ys = values[::2], values[1::2]
            return min(xs), min(ys), max(xs), max(ys), label
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2, label

    def _note_far(self, reach: float, error: LabelError) -> None:
        """Count a box that lies far past its image, or raise if it is too far to be in shares.

        `reach` is its distance from the image's opposite edge, in shares of the image.
        """
        if reach >= _NOT_A_SHARE:
            raise error
        self.far.append(error)

    def _class(self, line: Line, word: str) -> int:
        label = line.to_class(word)
        if self.names is not None and label >= len(self.names):
            raise line.error(
                f"class {label} is out of range: {self.origin} gives {len(self.names)} classes, "
                f"0 to {len(self.names) - 1}. Are they counted from 1, or from another list?"
            )
        if self.names is None and label >= _MOST_CLASSES:
            raise line.error(f"class {label} is implausibly high. If it is meant, pass classes=.")
        return label

    def _kept(self, line: Line, box: Box) -> list[Box]:
        clipped = self.report.clip(box[:4], line)
        return [(*clipped, box[4])] if clipped else []


def _values_after_class(line: Line, words: list[str]) -> list[float]:
    if words[0][0].isalpha():
        raise line.error(
            f"a row starts with the class's number, not {words[0]!r}. "
            "If this is a title or a header, start the line with #."
        )
    return [line.to_number(word) for word in words][1:]


def _check_is_polygon(line: Line, shape: list[float], values: list[float]) -> None:
    """`shape` is the part of a row's `values` that its box was made from."""
    if len(shape) < len(values):
        raise line.error(
            "masks=True needs a polygon, but this is read as a box and its keypoints. "
            'If the rows are polygons, pass label_format="polygon".'
        )
    if len(shape) == 4:
        raise line.error(
            "masks=True needs a polygon, but this is a box. Outline the object, or remove the row."
        )


def _have_keypoints(label_files: list[str | None]) -> bool:
    """Whether a spread of the files holds poses. Bad rows are skipped here, and raise later."""
    files, rows = [file for file in label_files if file], []
    for file in files[:: max(1, len(files) // 200)]:
        for line in read_lines(file):
            with contextlib.suppress(ValueError):
                row = [float(word) for word in line.text.partition("#")[0].split()[1:]]
                if len(row) > 4 and len(row) % 2 == 0 and not has_visibility_flags(row):
                    rows.append(row)
    if not are_boxes_with_keypoints(rows):
        return False
    warn_caller(
        f"The rows of {files[0]} and the other label files look like a box and its keypoints, so "
        'the box is read and the keypoints are not. Say so with label_format="pose", or if they '
        'are polygons, pass label_format="polygon".'
    )
    return True


def _warn_of_label_files(paths: list[str], boxes: list[Array]) -> None:
    """In a list with boxes on its lines, a line without any is background."""
    background = (path for path, rows in zip(paths, boxes, strict=True) if not len(rows))
    if files := [file for file in map(find_label_file, background) if file and holds_labels(file)]:
        warn_caller(
            f"{len(files):,} label files such as {files[0]} are not read, because the list has "
            "boxes on its lines. Their images count as background. Use one form for all images."
        )


def _image_folder(source: str) -> str:
    inner = [name for name in sorted(os.listdir(source)) if name.lower() in IMAGE_FOLDERS]
    return os.path.join(source, inner[0]) if inner else source


def _images_in(folder: str, source: str) -> list[str]:
    paths = find_images(folder)
    if not paths:
        raise LabelError(f"{folder} holds no images. Expected images/ and labels/ in {source}.")
    splits = splits_among(os.listdir(folder))
    if len(splits) > 1:
        warn_caller(
            f"{folder} holds the splits {', '.join(splits)}, and this dataset takes them all. "
            f"For one, pass its folder, as in {os.path.join(folder, splits[0])}."
        )
    return paths


def _images_listed(
    file: str, root: PathLike | None
) -> tuple[list[str], list[tuple[Line, str]] | None]:
    """The paths, and in the one-line form each one's line and the text of its boxes."""
    if file.lower().endswith((".yaml", ".yml", ".json", ".data", ".xml")):
        raise LabelError(f"{file} is not a list of images. Pass the list or folder that it names.")
    home = os.path.dirname(file)
    # darknet's own lists start from where darknet runs, usually the folder above them.
    folders = [home, os.path.dirname(home), os.getcwd()]
    if root is not None:
        folders = [os.path.abspath(os.path.expanduser(root))]
    lines = list(without_comments(read_lines(file), folders))
    if not lines:
        raise LabelError(f"{file} lists no images.")
    names, texts = [], []
    for line in lines:
        found = _TRAILING_BOXES.search(line.text) if "," in line.text else None
        if found and found[0].count(",") < 3:
            found = None  # a name such as "street 1,2.jpg"
        names.append(line.text[: found.start()] if found else line.text)
        texts.append(found[0] if found else "")
    options = [[resolve(folder, name) for name in names] for folder in folders]
    # CVAT's lists start with a folder data/ that its export does not hold.
    options.append([resolve(folders[0], name.removeprefix("data/")) for name in names])
    paths = next(filter(any_exists, options), options[0])
    if not any_exists(paths):
        raise wrong_root_error(lines[0], paths[0])
    for line, path in zip(lines, paths, strict=True):
        if not is_entry(path):
            raise no_entry_error(line, path)
    return paths, list(zip(lines, texts, strict=True)) if any(texts) else None
