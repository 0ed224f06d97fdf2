"""Draws one sample: its image with boxes and keypoints, then a panel for each mask or depth map.

Tiles of one batch have one size.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from shmring.vision._arguments import Array, Color
from shmring.vision._fields import Depth
from shmring.vision._preview.samples import Sample, on_host

BACKGROUND = 32  # A grey level.
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_LINE = 18  # In pixels: the height of a line of text under an image.
_TEXT_LINES = 3  # How many lines a sample's caption may take.
_SMALLEST, _LARGEST = 160, 416  # An image's longer side is brought within these.
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
_NOT_FINITE = (255, 0, 0)  # The colour map of depth has no red.

Words = list[tuple[str, Color]]


def tile(sample: Sample, classes: Sequence[str]) -> Array:
    height, width = sample.image.shape[:2]
    side = max(height, width)
    scale = min(max(side, _SMALLEST), _LARGEST) / side
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    image = cv2.resize(sample.image, size, interpolation=cv2.INTER_AREA)
    panels = [_image_panel(image.copy(), sample, scale, classes)]
    if sample.instances is not None:
        panels.append(_instance_panel(image, sample.instances, sample.boxes, scale))
    for kind, values in sample.maps:
        if isinstance(kind, Depth):
            panels.append(_depth_panel(image, values, kind.fill))
        else:
            panels.append(_mask_panel(image, values, kind.fill, classes))
    whole = np.hstack(panels)
    if sample.texts:
        for line in _wrapped(" | ".join(sample.texts), whole.shape[1]):
            whole = _with_line(whole, [(line, _WHITE)])
    return whole


def _image_panel(image: Array, sample: Sample, scale: float, classes: Sequence[str]) -> Array:
    caption = "" if sample.label is None else _name(sample.label, classes)
    if (boxes := sample.boxes) is not None:
        caption = f"{len(boxes)} box{'' if len(boxes) == 1 else 'es'}"
        for position, box in enumerate(boxes):
            name = (
                "" if sample.box_classes is None else _name(sample.box_classes[position], classes)
            )
            _draw_box(image, box * scale, _hue(sum(map(ord, name)) * 47), name)
    for points in sample.keypoints:
        for number, (x, y, visibility) in enumerate(points.tolist()):
            if visibility > 0 and abs(x) + abs(y) < 1e6:  # NaN fails this too.
                centre = int(x * scale), int(y * scale)
                cv2.circle(image, centre, 4, _BLACK, -1, cv2.LINE_AA)
                cv2.circle(image, centre, 3, _color(number), -1, cv2.LINE_AA)
    return _with_line(image, [(caption, _WHITE)])


def _instance_panel(image: Array, instances: Array, boxes: Array | None, scale: float) -> Array:
    """Each object has the colour of its box, so a mask that has parted from its box shows."""
    panel = _tinted(image, _fitted(instances, image))
    for number, box in enumerate(() if boxes is None else boxes, 1):
        _draw_box(panel, box * scale, _color(number), "")
    count = np.count_nonzero(np.unique(instances))
    return _with_line(panel, [(f"{count} mask{'' if count == 1 else 's'}", _WHITE)])


def _mask_panel(image: Array, mask: Array, fill: float, classes: Sequence[str]) -> Array:
    """Under it, each class is named in its colour."""
    shown = _fitted(mask, image)
    panel = _tinted(image, shown)
    _checker(panel, shown == fill)
    present = [int(value) for value in np.unique(mask) if value != fill]
    return _with_line(panel, [(_name(n, classes), _color(n) if n else _WHITE) for n in present])


def _depth_panel(image: Array, depth: Array, fill: float) -> Array:
    """From purple for the least depth to yellow for the greatest. Holes do not count as either."""
    is_hole, is_finite = depth == fill, np.isfinite(depth)
    is_known = is_finite & ~is_hole
    known = depth[is_known].astype(np.float64)
    levels, words = np.zeros(depth.shape, np.uint8), []
    if known.size:
        least, most = known.min(), known.max()
        levels[is_known] = ((known - least) / (most - least or 1) * 255).round()
        words.append((f"{least:.5g} to {most:.5g}", _WHITE))
    panel = cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[..., ::-1]
    if (is_faulty := ~is_finite & ~is_hole).any():
        panel[is_faulty] = _NOT_FINITE
        words.append(("NaN or inf", _NOT_FINITE))
    panel = _fitted(panel, image)
    _checker(panel, _fitted(is_hole, image))
    return _with_line(panel, words)


def _fitted(values: Array, image: Array) -> Array:
    """A copy at the image's size, by the nearest pixel. OpenCV would refuse some dtypes."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(values.shape[:2], image.shape[:2], strict=True)
    )
    fitted: Array = values[rows[:, None], columns]
    return fitted


def _tinted(image: Array, numbers: Array) -> Array:
    """The image in grey, under the colour of each number but 0."""
    panel = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    present, places = np.unique(numbers, return_inverse=True)
    colors = np.array([_color(int(n)) for n in present], np.uint8)[places.reshape(numbers.shape)]
    return np.where(numbers[..., None] == 0, panel, cv2.addWeighted(panel, 0.4, colors, 0.6, 0))


def _checker(panel: Array, where: Array) -> None:
    """Black and white squares, which no class and no depth looks like."""
    rows, columns = np.nonzero(where)
    panel[rows, columns] = (rows // 3 + columns // 3)[:, None] % 2 * 255


def _with_line(image: Array, words: Words) -> Array:
    """The image above a line of text."""
    result = cv2.copyMakeBorder(image, 0, _LINE, 0, 0, cv2.BORDER_CONSTANT, value=(BACKGROUND,) * 3)
    left = 2
    for word, color in words:
        cv2.putText(result, word, (left, len(result) - 5), _FONT, 0.45, color, 1, cv2.LINE_AA)
        left += _width(word) + 8
    return result


def _wrapped(text: str, width: int) -> list[str]:
    """Always `_TEXT_LINES` lines, of at most `width` pixels. A longer text ends in dots."""
    text = _printable(text[:1000])
    for letters in range(max(width // 4, 3), 2, -1):
        lines = textwrap.wrap(text, letters, max_lines=_TEXT_LINES, placeholder="...")
        if all(_width(line) < width - 2 for line in lines):
            break
    return lines + [""] * (_TEXT_LINES - len(lines))


def _width(text: str) -> int:
    return cv2.getTextSize(text, _FONT, 0.45, 1)[0][0]


def _printable(text: str) -> str:
    """Without lone surrogates, which OpenCV cannot take."""
    return text.encode(errors="replace").decode()


def _draw_box(image: Array, box: Array, color: Color, name: str) -> None:
    x1, y1, x2, y2 = (round(float(value)) for value in box)
    cv2.rectangle(image, (x1, y1), (x2 - 1, y2 - 1), color, 2)
    if name:
        (width, height), _ = cv2.getTextSize(name, _FONT, 0.4, 1)
        left, bottom = max(0, min(x1, image.shape[1] - width - 2)), max(y1, height + 4)
        cv2.rectangle(image, (left, bottom - height - 4), (left + width + 2, bottom), color, -1)
        cv2.putText(image, name, (left + 1, bottom - 3), _FONT, 0.4, _BLACK, 1, cv2.LINE_AA)


def _color(number: int) -> Color:
    """Close numbers get distant colours, since 111 of OpenCV's 180 hues is the golden section."""
    return _hue(number * 111)


def _hue(hue: int) -> Color:
    hsv = np.array([[[hue % 180, 170, 255]]], np.uint8)
    red, green, blue = map(int, cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).ravel())
    return red, green, blue


def _name(label: Any, classes: Sequence[str]) -> str:
    array = on_host(label)
    if array.ndim == 1 and array.dtype.kind == "f" and np.isclose(array.sum(), 1, atol=0.01):
        largest = np.argsort(-array)[:2]  # They are shares of the classes, as from MixBatch.
        return " ".join(f"{array[n]:.0%} {_name(n, classes)}" for n in largest if array[n] >= 0.005)
    value = array.tolist()
    known = isinstance(value, int) and 0 <= value < len(classes)
    return _printable(str(classes[value] if known else value))[:60]
