"""All that RingLoader knows of frameworks. Their followers are imported once one is calling."""

from collections.abc import Iterator
from typing import Any

from shmring._compat import callers
from shmring._engine.engine import Engine
from shmring._loader.epochs import Epochs
from shmring._loader.frameworks.history import History, Loader
from shmring._loader.iterators import EndlessIterator, EpochIterator
from shmring._loader.orders import Order
from shmring._loader.state import Position
lazy from shmring._loader.frameworks.follower import Follower

_FRAMEWORKS = (*callers.LIGHTNING, *callers.ACCELERATE, *callers.STATEFUL_LOADERS)


class Driver:
    """The loader passes it every `iter()`, `forever()`, `set_epoch` and `state_dict`."""

    def __init__(self, engine: Engine, epochs: Epochs, order: Order, has_seed: bool) -> None:
        self.engine, self.epochs, self._order = engine, epochs, order
        self.history = History(has_seed)
        self._follower: Follower | None = None

    def iterator(self, loader: Loader) -> Iterator[Any]:
        follower = self.follower()
        if follower is not None and (followed := follower.iterator(loader)) is not None:
            return followed
        self.history.note_begun(None)
        return EpochIterator(loader, self.engine, self.epochs).begin()

    def forever(self, loader: Loader) -> Iterator[Any]:
        return _DrivenEndlessIterator(loader, self)

    def accepts_epoch(self, loader: Loader, epoch: int) -> bool:
        follower = self.follower()
        if follower is not None and not follower.accepts_epoch(loader, epoch):
            return False
        self.history.named_epoch = epoch
        return True

    def saved_position(self) -> Position:
        position, last = self.epochs.saved_position(), self.history.last_pass
        return position if last is None else last.consumed_position(position)

    def follower(self) -> Follower | None:
        """None unless a framework is calling."""
        if not callers.is_calling(_FRAMEWORKS):
            return None
        if self._follower is None:
            self._follower = Follower(self.engine, self.epochs, self._order, self.history)
        return self._follower


class _DrivenEndlessIterator(EndlessIterator):
    """What `forever()` returns. Lightning saves no state for it, which the follower warns of."""

    def __init__(self, loader: Loader, driver: Driver) -> None:
        super().__init__(loader, driver.engine, driver.epochs)
        self._driver = driver

    def _begin(self) -> None:
        if (follower := self._driver.follower()) is not None:
            follower.note_endless_epoch(self._loader)
        self._driver.history.note_begun(None)
        super()._begin()
