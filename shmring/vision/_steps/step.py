"""What every transform is: random choices, and a change to a sample that they settle."""

from abc import ABC, abstractmethod

from shmring.vision._arguments import Rng, Size, as_number
from shmring.vision._canvas.canvas import Canvas


class Transform:
    """Anything in a list of steps. It holds settings only, so threads may share it."""

    _may_move_pixels = True

    @property
    def _may_mirror(self) -> bool:
        return False

    def size_after(self, size: Size | None) -> Size | None:
        """The result's size for an image of `size`. None is a size not known beforehand."""
        return size

    def __repr__(self) -> str:
        settings = ", ".join(f"{k}={v!r}" for k, v in vars(self).items() if k[0] != "_")
        return f"{type(self).__name__}({settings})"


class Step[Draws](Transform, ABC):
    """A transform of one image. The same draws may be applied to any canvases of that size."""

    def apply(self, canvas: Canvas, rng: Rng) -> None:
        if (draws := self._draw(canvas.size, rng)) is not None:
            self._apply(canvas, draws)

    @abstractmethod
    def _draw(self, size: Size, rng: Rng) -> Draws | None:
        """Make every choice for an image of `size`. None if the step leaves it as it is.

        A seed must give the same pixels in every release, so the order of draws is fixed.
        """

    @abstractmethod
    def _apply(self, canvas: Canvas, draws: Draws) -> None:
        """Change the canvas as `draws` say."""


class OptionalStep(Step[bool]):
    """A step whose only choice is whether to act, which it does with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = as_number("p", p, 0, 1)

    def _draw(self, size: Size, rng: Rng) -> bool | None:
        return True if rng.random() < self.p else None
