"""Makes the iterators that a framework asks for."""

from collections.abc import Iterator
from typing import Any

from shmring._compat import accelerate, callers, lightning
from shmring._compat.accelerate import AcceleratePass
from shmring._compat.lightning import LightningFit
from shmring._engine.engine import Engine
from shmring._loader.epochs import Epochs
from shmring._loader.frameworks.accelerate import AccelerateFollower
from shmring._loader.frameworks.history import FrameworkPass, History, Loader, warn
from shmring._loader.frameworks.lightning import LightningFollower
from shmring._loader.iterators import EpochIterator
from shmring._loader.orders import Order


class FollowedIterator(EpochIterator):
    """An iterator that a framework made. It begins at `start`, or at the first `next`."""

    def __init__(self, loader: Loader, follower: Follower, fit: LightningFit | None) -> None:
        super().__init__(loader, follower.engine, follower.epochs)
        self._ring_loader, self._follower, self._fit = loader, follower, fit
        self._pass: FrameworkPass | None = None

    def start(self) -> FollowedIterator:
        self._pass = self._follower.begin(self._ring_loader, self, self._fit)
        return self

    def __next__(self) -> Any:
        if not self._begun:
            self.start()
        if self._pass is None:
            return super().__next__()
        self._pass.framework.note_fetch()
        try:
            batch = super().__next__()
        except StopIteration:
            self._pass.end = self._pass.end or self._epochs.position
            raise
        self._pass.add(self._epochs.position)
        return batch


class Follower:
    """The driver consults it whenever a framework is calling."""

    def __init__(self, engine: Engine, epochs: Epochs, order: Order, history: History) -> None:
        self.engine, self.epochs, self.history = engine, epochs, history
        self._accelerate = AccelerateFollower(epochs, order, self.history)
        self._lightning = LightningFollower(engine, epochs, order, self.history)

    def iterator(self, loader: Loader) -> Iterator[Any] | None:
        """The iterator for the framework that is calling, or None if a plain one will do."""
        if lightning.unknown_release_is_calling():
            # It may only be probing, so the epoch begins at the first `next`, and not here.
            self.epochs.set_epoch(self.epochs.upcoming().epoch)
            return FollowedIterator(loader, self, None)
        if lightning.is_probing():
            return FollowedIterator(loader, self, None)
        fit = LightningFit.find(loader)
        if fit is not None and not fit.has_step_per_batch:
            self._lightning.warn_if_hidden(fit)
            fit = None
        if fit is not None and not self._lightning.follow(loader, fit):
            return iter(())
        if callers.is_calling(callers.STATEFUL_LOADERS):
            # It makes iterators that it never reads, and each would use up an epoch.
            self.engine.run(self.epochs.move_to, self.epochs.upcoming(), afresh=True)
            return FollowedIterator(loader, self, fit)
        if fit is not None or AcceleratePass.find(loader) is not None:
            return FollowedIterator(loader, self, fit).start()
        return None

    def begin(
        self, loader: Loader, iterator: FollowedIterator, fit: LightningFit | None
    ) -> FrameworkPass | None:
        framework, last = fit or AcceleratePass.find(loader), self.history.last_pass
        if isinstance(framework, AcceleratePass):
            self._accelerate.follow(framework)
        repeated = last if fit is not None and last and fit.repeats(last.framework) else None
        if repeated is not None and not repeated.fetched and self.history.named_epoch is None:
            iterator.take_over()
        else:
            if repeated is not None and self.history.named_epoch is None:
                self.epochs.move_to(repeated.start)
            if fit is not None:  # Lightning would do this for the sampler of a DataLoader.
                self.epochs.set_epoch(self.epochs.upcoming().epoch)
            iterator.begin()
        start, chosen = self.epochs.position, self.history.user_chose_start
        self.history.note_begun(
            None if framework is None else FrameworkPass(framework, start, chosen)
        )
        return self.history.last_pass

    def note_endless_epoch(self, loader: object) -> None:
        fit = None if lightning.unknown_release_is_calling() else LightningFit.find(loader)
        if fit is not None and not self.history.user_chose_start:
            self._lightning.warn_if_hidden(fit)

    def accepts_epoch(self, loader: Loader, epoch: int) -> bool:
        """False for accelerate's own call of `set_epoch`, which `AccelerateFollower` handles."""
        if AcceleratePass.find(loader) is not None:
            return False
        loaded = self.history.loaded
        if loaded is not None and loaded.epoch != epoch and accelerate.is_iterating():
            warn(
                f"accelerate starts epoch {epoch}, but the loaded state is from epoch "
                f"{loaded.epoch}. Call set_epoch({loaded.epoch}) on the prepared loader first."
            )
        return True
