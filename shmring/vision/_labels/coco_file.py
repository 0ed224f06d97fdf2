"""Reading COCO's JSON, also as CVAT, Label Studio and Roboflow write it."""

import json
import math
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np

from shmring.vision._arguments import Array, Size
from shmring.vision._decode.reading import peek_header
from shmring.vision._decode.source import REVERSED
from shmring.vision._errors import LabelError
from shmring.vision._labels.annotations import Annotations
from shmring.vision._labels.box_report import FAR, BoxReport, Corners
from shmring.vision._labels.coco_shapes import read_keypoints, read_segmentation
from shmring.vision._labels.files import any_exists, resolve
from shmring.vision._labels.outlines import Outlines
from shmring.vision._labels.poses import Poses, Skeleton


@dataclass
class _Image:
    path: str
    stated_size: Size | None
    # Once it has a box: the size that boxes are measured in, and the EXIF turn that they need.
    size: Size = (0, 0)
    orientation: int = 1
    boxes: list[tuple[float, ...]] = field(default_factory=list)
    # If they are wanted: the boxes' outlines, and each one's keypoints.
    outlines: Outlines | None = None
    points: list[Array] = field(default_factory=list)

    @property
    def upright_size(self) -> Size:
        return (self.size[1], self.size[0]) if self.orientation > 4 else self.size


class CocoFile:
    """A file's checked content. The arguments after `folder` are `CocoDataset`'s."""

    def __init__(
        self,
        path: str,
        folder: str,
        crowds: bool | None,
        orientation: str | None,
        masks: bool,
        keypoints: bool,
    ) -> None:
        self._path, self._entry = path, "the top level"
        self._crowds, self._orientation = crowds, orientation
        self._wants_masks, self._wants_keypoints = masks, keypoints
        self._skeletons: dict[Any, Skeleton] = {}  # For each category that has keypoints.
        self._report = BoxReport()
        self._far: list[LabelError] = []  # One for each box that lies far past its image.
        self._could_be_corners = True
        with open(path, "rb") as stream:
            try:
                content = json.load(stream)
            except ValueError as error:
                raise LabelError(f"{path} is not JSON, or is cut short: {error}.") from None
        try:
            self._read(content, folder)
        except LabelError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"has no {error}" if isinstance(error, KeyError) else f"is wrong ({error})"
            raise self._error(f"{problem}. Is this COCO's format, with images and boxes?") from None
        self._check()
        self._report.warn(path)

    def _read(self, content: Any, folder: str) -> None:
        listed, annotations, categories = (
            content[key] for key in ("images", "annotations", "categories")
        )
        info = content.get("info")
        self._is_label_studios = (
            isinstance(info, dict) and info.get("contributor") == "Label Studio"
        )
        names = self._read_categories(categories)
        self.category_ids = sorted(names)
        classes = {category: number for number, category in enumerate(self.category_ids)}
        images = self._read_images(listed, folder)
        self._categories = {category["id"]: category for category in categories}
        for number, annotation in enumerate(annotations):
            self._entry = f"annotations[{number}]"
            for key, known in (("image_id", images), ("category_id", classes)):
                if annotation[key] not in known:
                    raise self._error(
                        f"has {key} {annotation[key]!r}, which the file does not list."
                    )
            image = images[annotation["image_id"]]
            if self._is_wanted(annotation) and (box := self._box(annotation, image)):
                if self._wants_masks or self._wants_keypoints:
                    self._read_shapes(annotation, image)
                image.boxes.append((*box, classes[annotation["category_id"]]))
        self.image_ids = list(images)
        self.sizes = [image.upright_size for image in images.values()]
        self.annotations = Annotations(
            [image.path for image in images.values()],
            [np.array(image.boxes, np.float64).reshape(-1, 5) for image in images.values()],
            [names[key] for key in self.category_ids],
            [one.outlines or Outlines() for one in images.values()] if self._wants_masks else None,
            self._poses(list(images.values())) if self._wants_keypoints else None,
        )

    def _read_shapes(self, annotation: Any, image: _Image) -> None:
        """The outline and the keypoints of the image's next box."""
        size = self._measured_in(annotation, image)
        if self._wants_masks:
            image.outlines = image.outlines or Outlines(size, image.orientation)
            read_segmentation(annotation, len(image.boxes), image.outlines, self._error)
        if self._wants_keypoints:
            category = self._categories[annotation["category_id"]]
            points = read_keypoints(annotation, size, self._skeletons, category, self._error)
            image.points.append(points)

    def _poses(self, images: list[_Image]) -> Poses:
        if not self._skeletons:
            raise LabelError(
                f"{self._path} has no keypoints. Leave out keypoints=True, or pass a file such as "
                f"person_keypoints_train2017.json.{self._report.summary()}"
            )
        points = [rows for image in images for rows in image.points]
        orientations = [image.orientation for image in images for _ in image.points]
        return Poses(self._path, points, list(self._skeletons.values()), orientations)

    def _read_categories(self, categories: Any) -> dict[Any, str]:
        names: dict[Any, str] = {}
        for number, category in enumerate(categories):
            self._entry = f"categories[{number}]"
            if category.get("name") is None:
                raise self._error("has no 'name'. Give each category one.")
            if names.setdefault(category["id"], name := str(category["name"])) != name:
                raise self._error(f"repeats the id {category['id']!r}. Give each category its own.")
        return names

    def _read_images(self, listed: Any, folder: str) -> dict[Any, _Image]:
        images: dict[Any, _Image] = {}
        for number, entry in enumerate(listed):
            self._entry = f"images[{number}]"
            if entry["id"] in images:
                raise self._error(f"repeats the id {entry['id']!r}. Give each image its own.")
            sides = entry.get("height"), entry.get("width")
            size = None if None in sides else (int(sides[0]), int(sides[1]))
            images[entry["id"]] = _Image(resolve(folder, entry["file_name"]), size)
        if self._is_label_studios and not any_exists([image.path for image in images.values()]):
            _find_by_name(list(images.values()), folder)
        return images

    def _is_wanted(self, annotation: Any) -> bool:
        if not int(annotation.get("iscrowd") or 0):
            return True
        if self._crowds is not None:
            return self._crowds
        # CVAT marks every mask as a crowd, and gives every shape this attribute.
        is_cvats = "occluded" in _attributes(annotation)
        self._report.note(
            "masks that CVAT marks with iscrowd are kept as objects (crowds=True says so, and "
            "crowds=False leaves them out)"
            if is_cvats
            else "regions with iscrowd are left out (crowds=False says so; if they are single "
            "objects, as exported masks often are, pass crowds=True)",
            self._entry,
        )
        return is_cvats

    def _examine(self, image: _Image) -> None:
        """Settle which pixels the image's boxes are measured in. COCO's format does not say."""
        stated = image.stated_size
        trusts_file = stated and self._orientation == "upright" and not self._is_label_studios
        # An unreadable image is left for the loader to report.
        header = None if trusts_file else peek_header(image.path)
        image.size = stated or (header.upright_size if header else (0, 0))
        if min(image.size) < 1:
            raise self._error(
                f"is in {image.path}, which has no size. Give its width and height in pixels."
            )
        if header is None:
            return
        stored, upright = (header.height, header.width), header.upright_size
        if self._orientation == "stored":
            image.size, image.orientation = stated or stored, header.orientation
        elif self._is_label_studios and stated == stored:
            image.size = upright  # Label Studio shows an image upright, but states its stored size.
        # If the turn swaps the sides, the stated size shows which way the image was labelled.
        # `CocoDataset` checks that size against the pixels.
        is_known = self._orientation or self._is_label_studios or (stated and stored != upright)
        if header.orientation > 1 and not is_known:
            self._report.note(
                "images have an EXIF orientation, and their boxes are taken to be drawn on the "
                'upright image (orientation="upright" says so; if they were drawn on the pixels as '
                'stored, which Pillow shows, pass orientation="stored")',
                image.path,
            )

    def _box(self, annotation: Any, image: _Image) -> Corners | None:
        """Its corners in shares of the upright image, or None if it has no area there."""
        bbox = annotation["bbox"]
        x, y, across, down = values = [float(value) for value in bbox]
        if not all(map(math.isfinite, values)) or min(across, down) < 0:
            raise self._error(f"has the bbox {bbox}, which is not x, y, width, height.")
        if max(values) <= 1 and any(value % 1 for value in values) and min(across, down) > 0:
            raise self._error(f"has the bbox {bbox}, which looks normalised. COCO's are in pixels.")
        if image.size == (0, 0):
            self._examine(image)
        height, width = self._measured_in(annotation, image)

        widest, highest = width * (1 + FAR) + 1, height * (1 + FAR) + 1
        self._could_be_corners &= x <= across <= widest and y <= down <= highest
        if x + across > widest or y + down > highest:
            problem = f"has the bbox {bbox}, which reaches past its image of {width} by {height}."
            self._far.append(self._error(problem))
        # CVAT writes a turned box as it was before the turn. An outline's box is already turned.
        if not annotation.get("segmentation") and (degrees := _rotation(annotation)):
            cos, sin = (abs(ratio(math.radians(degrees))) for ratio in (math.cos, math.sin))
            wide, high = across * cos + down * sin, across * sin + down * cos
            x, y, across, down = x + (across - wide) / 2, y + (down - high) / 2, wide, high
        corners = x / width, y / height, (x + across) / width, (y + down) / height
        return self._report.clip(_turned_upright(corners, image.orientation), self._entry)

    def _measured_in(self, annotation: Any, image: _Image) -> Size:
        # Label Studio scales a polygon by the size that it states, and a box by the one it showed.
        is_as_stated = self._is_label_studios and annotation.get("segmentation")
        return image.stated_size if is_as_stated and image.stated_size else image.size

    def _check(self) -> None:
        """Raise for mistakes that show only in the file as a whole."""
        far, boxes = len(self._far), self._report.boxes
        if self._could_be_corners and far > boxes / 4:
            raise LabelError(
                f"{self._far[0]} Is it x1, y1, x2, y2? COCO's are x, y, width, height."
            )
        if self._could_be_corners and far:
            self._report.remark = (
                "\nEvery bbox would fit its image as x1, y1, x2, y2. Check that they are "
                "x, y, width, height, as they are read."
            )
        if self._report.are_most(far):
            raise LabelError(
                f"{self._far[0]} So do {far:,} of the {boxes:,} boxes. Were they drawn on images "
                "of another size than the file states?"
            )
        if not any(map(len, self.annotations.boxes)):
            raise LabelError(
                f"{self._path} has no boxes. Pass a file of instances.{self._report.summary()}"
            )
        if not any_exists(self.annotations.paths):
            raise LabelError(
                f"{self.annotations.paths[0]} does not exist, and neither do the other images of "
                f"{self._path}. Pass the folder that their file_name starts from."
            )

    def _error(self, problem: str) -> LabelError:
        return LabelError(f"{self._path}: {self._entry} {problem}")


def _find_by_name(images: list[_Image], folder: str) -> None:
    """Look for each file's name in `folder`: Label Studio may give addresses on its server."""
    names = [re.split(r"[/\\=]", unquote(image.path))[-1] for image in images]
    if len(set(names)) == len({image.path for image in images}):
        for image, name in zip(images, names, strict=True):
            image.path = os.path.join(folder, name)


def _attributes(annotation: Any) -> dict[str, Any]:
    """The attributes that CVAT gives a shape. Other datasets keep a list under this key."""
    attributes = annotation.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _rotation(annotation: Any) -> float:
    """CVAT's turn of a box, in degrees. Text under this key is a user's own attribute."""
    try:
        return float(_attributes(annotation).get("rotation") or 0)
    except ValueError:
        return 0


def _turned_upright(corners: Corners, orientation: int) -> Corners:
    x1, y1, x2, y2 = corners
    if orientation > 4:
        x1, y1, x2, y2 = y1, x1, y2, x2
    x_reversed, y_reversed = REVERSED[orientation]
    if x_reversed:
        x1, x2 = 1 - x2, 1 - x1
    if y_reversed:
        y1, y2 = 1 - y2, 1 - y1
    return x1, y1, x2, y2
