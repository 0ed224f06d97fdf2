"""An image of known size whose pixels are fetched only when it is clear which ones are needed."""

from typing import NamedTuple

from shmring.vision._arguments import Array, Rectangle, Size

# For each EXIF orientation, whether the upright image's x and y run against the stored ones.
REVERSED = {1: (0, 0), 2: (1, 0), 3: (1, 1), 4: (0, 1), 5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}
SHRINKS = (1, 2, 4, 8)


class FullSize(NamedTuple):
    """An upright image before `max_side` shrinks it, and the EXIF orientation that turned it."""

    size: Size
    orientation: int


class Source:
    """`shape` is that of the upright image."""

    shape: tuple[int, int, int]
    orientation: int
    can_shrink: bool  # It is a JPEG, and the user allows libjpeg to scale it down.

    def window(self, rectangle: Rectangle, shrink: int = 1) -> Array:
        """That part of the upright image, once the image is `shrink` times smaller."""
        raise NotImplementedError

    def whole(self, shrink: int = 1) -> Rectangle:
        return 0, 0, -(-self.shape[1] // shrink), -(-self.shape[0] // shrink)

    def margins(self, shrink: int) -> tuple[int, int]:
        """libjpeg rounds the stored sides up. Upright, this much of that is left and above."""
        x_reversed, y_reversed = REVERSED[self.orientation]
        return -self.shape[1] % shrink * x_reversed, -self.shape[0] % shrink * y_reversed

    def shrink_for(self, step: float) -> int:
        """The most that it may be shrunk, if it is to be sampled every `step` pixels."""
        if not self.can_shrink:
            return 1
        return max(shrink for shrink in SHRINKS if shrink <= max(1, step + 1e-9))
