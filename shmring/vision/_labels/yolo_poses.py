"""The keypoints of YOLO's pose rows. A row's values follow its class, and start with its box."""

from collections.abc import Sequence

import numpy as np

from shmring.vision._arguments import Array
from shmring.vision._errors import LabelError
from shmring.vision._labels.class_names import PoseSettings
from shmring.vision._labels.files import Line
from shmring.vision._labels.keypoints import are_boxes_with_keypoints, has_visibility_flags
from shmring.vision._labels.poses import Poses, Skeleton

PoseRow = tuple[Line, Array]


def read_poses(
    source: str, rows: Sequence[PoseRow], settings: PoseSettings | None, label_format: str | None
) -> Poses:
    """`rows` has one for each box. A row with a box alone has no point labelled."""
    with_points = [(line, values) for line, values in rows if len(values) > 4]
    if not with_points:
        raise LabelError(
            f"The labels of {source} have no keypoints. Leave out keypoints=True, or pass labels "
            "whose rows go on after the box with each point's x, y and visibility."
        )
    if settings:
        count, columns = _stated_shape(settings)
        origin = f"kpt_shape in {settings.file}"
    else:
        count, columns = _shape_of(with_points, label_format)
        origin = str(with_points[0][0])
    for line, values in with_points:
        if len(values) != 4 + count * columns:
            raise line.error(
                f"{len(values) - 4} values follow the box, but {origin} has {count} keypoints of "
                f"{columns} values. Give every row all the points, with zeros for a missing one."
            )
    points = [values[4:].reshape(-1, columns) for _, values in rows]
    if columns == 2:
        points = [np.column_stack([xy, (xy.min(axis=1) >= 0) & xy.any(axis=1)]) for xy in points]
    order = _stated_order(settings, count) if settings else None
    where = "the dataset, which has no data.yaml with kpt_shape and flip_idx,"
    if settings:
        where = f"{settings.file}, which has no flip_idx,"
    return Poses(source, points, [Skeleton(where, count, order)])


def _stated_shape(settings: PoseSettings) -> tuple[int, int]:
    shape = _whole_numbers(settings.kpt_shape)
    if len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3):
        raise LabelError(
            f"{settings.file} has the kpt_shape {settings.kpt_shape}. It must be the number of "
            "keypoints and then 2 or 3, as in [17, 3]."
        )
    return shape[0], shape[1]


def _shape_of(rows: Sequence[PoseRow], label_format: str | None) -> tuple[int, int]:
    """The number of keypoints and of values for each, judged from a spread of the rows."""
    spread = [values.tolist() for _, values in rows[:: max(1, len(rows) // 1000)]]
    alike = [row for row in spread if len(row) == len(spread[0])]
    extra = len(spread[0]) - 4
    if sum(map(has_visibility_flags, alike)) > len(alike) / 2:
        return extra // 3, 3
    if extra % 2 == 0 and (label_format == "pose" or are_boxes_with_keypoints(spread)):
        return extra // 2, 2
    raise rows[0][0].error(
        "this does not look like a box and its keypoints. If it is, state their number and the "
        "values of each in data.yaml, as in `kpt_shape: [17, 3]`."
    )


def _stated_order(settings: PoseSettings, count: int) -> list[int] | None:
    if not settings.flip_idx:
        return None
    order = _whole_numbers(settings.flip_idx)
    if sorted(order) != list(range(count)):
        raise LabelError(
            f"{settings.file} has the flip_idx {settings.flip_idx}. It must list each of the "
            f"keypoints 0 to {count - 1} once, in their order after a flip."
        )
    return order


def _whole_numbers(value: object) -> list[int]:
    """The numbers in a YAML list, which is read as text. Anything else gives none."""
    if isinstance(value, list) and all(str(word).isdecimal() for word in value):
        return [int(word) for word in value]
    return []
