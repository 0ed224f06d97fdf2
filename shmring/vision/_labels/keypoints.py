"""Telling pose rows (a box, then keypoints) from polygons. A row's values follow its class."""

from collections.abc import Sequence

Row = Sequence[float]


def has_visibility_flags(row: Row) -> bool:
    """Whether a box is followed by keypoints as x, y and a visibility of 0, 1 or 2."""
    if len(row) < 7 or (len(row) - 4) % 3:
        return False
    flags = set(row[6::3])
    could_be_polygon = len(row) % 2 == 0 and 2 not in flags
    return flags <= {0, 1, 2} and (not could_be_polygon or _box_lies_in_image(row))


def are_boxes_with_keypoints(rows: Sequence[Row]) -> bool:
    """Whether rows of x, y pairs are poses. A single polygon may pass for one, so most must."""
    if len({len(row) for row in rows}) != 1:
        return False
    fitting = [row for row in rows if _box_lies_in_image(row) and _box_holds_keypoints(row)]
    unlike_polygons = [row for row in fitting if _is_unlike_a_polygon(row)]
    return len(fitting) >= 0.8 * len(rows) and len(unlike_polygons) >= 0.5 * len(rows)


def _keypoints(row: Row) -> list[tuple[float, float]]:
    """The row's points, less those that zeros or negative values mark as missing."""
    return [(x, y) for x, y in zip(row[4::2], row[5::2], strict=True) if x > 0 or y > 0]


def _box_lies_in_image(row: Row) -> bool:
    x, y, width, height = row[:4]
    return 0 < width / 2 <= min(x, 1 - x) + 0.01 and 0 < height / 2 <= min(y, 1 - y) + 0.01


def _is_in_box(row: Row, x: float, y: float) -> bool:
    """With a margin, since a hand or a tail may reach out."""
    return abs(x - row[0]) <= 0.55 * row[2] and abs(y - row[1]) <= 0.55 * row[3]


def _box_holds_keypoints(row: Row) -> bool:
    points = _keypoints(row)
    return sum(_is_in_box(row, x, y) for x, y in points) >= 0.75 * len(points)


def _is_unlike_a_polygon(row: Row) -> bool:
    """Read as a polygon, its second corner is far from the rest, or its first is among them."""
    points = _keypoints(row)
    if not points or not _is_in_box(row, row[2], row[3]):
        return True
    xs, ys = [x for x, _ in points], [y for _, y in points]
    return min(xs) < row[0] < max(xs) and min(ys) < row[1] < max(ys)
