"""Clipping a dataset's boxes as they are read, and one warning for all that was changed."""

from collections import Counter

from shmring._warnings import warn_caller

Corners = tuple[float, float, float, float]  # x1, y1, x2, y2, in shares of the image.

# These are shares of the image's side. Many boxes that reach further than `FAR` past their images
# are a sign of wrong units.
FAR = 0.05
# A box that reaches out by less is clipped without a warning.
_ROUNDING = 0.01
# A narrower share of the image has no width at all in float32.
_LEAST_SIDE = 1e-6


class BoxReport:
    """Counts what was wrong with the boxes. A `place` is anything whose `str` says where."""

    def __init__(self) -> None:
        self.boxes = 0
        self._counts = Counter[str]()
        self._first_places: dict[str, object] = {}
        self.remark = ""  # A last sentence for the warning.

    def clip(self, corners: Corners, place: object) -> Corners | None:
        """The part of a box that lies in its image, if that has an area."""
        self.boxes += 1
        x1, y1, x2, y2 = corners
        left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2, 1), min(y2, 1)
        if min(right - left, bottom - top) < _LEAST_SIDE:
            self.note("boxes have no area within their image and are left out", place)
            return None
        if min(x1, y1) < -_ROUNDING or max(x2, y2) > 1 + _ROUNDING:
            self.note("boxes reach past their image and are clipped", place)
        return left, top, right, bottom

    def are_most(self, count: int) -> bool:
        """Whether so many odd boxes show a mistake in the whole dataset, not in a few labels."""
        return count >= 10 and count > self.boxes / 2

    def note(self, what: str, place: object) -> None:
        """Count one problem. The warning gives the count and then `what`: "3 boxes have..."."""
        self._counts[what] += 1
        self._first_places.setdefault(what, place)

    def summary(self) -> str:
        return "".join(
            f"\n- {count:,} {what}. The first is {self._first_places[what]}."
            for what, count in self._counts.items()
        )

    def warn(self, source: str) -> None:
        """Give the warning, if there was a problem, at the user's line that made the dataset."""
        if self._counts:
            warn_caller(f"In the labels of {source}:{self.summary()}{self.remark}")
