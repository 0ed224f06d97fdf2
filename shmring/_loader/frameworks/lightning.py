"""Moves a loader to the epoch and step at which Lightning starts or resumes."""

import contextlib

from shmring._compat.lightning import LightningFit, Restart
from shmring._engine.engine import Engine
from shmring._loader.epochs import Epochs
from shmring._loader.frameworks.history import History, Loader, warn
from shmring._loader.iterators import EpochIterator
from shmring._loader.orders import Order, OwnOrder
from shmring._loader.state import Position, has_state
from shmring.errors import StateError

_SAVE_THE_STATE = (
    "Save and load each rank's state in your LightningDataModule or, with one process, give "
    "Lightning the RingLoader or RingIterableDataset itself."
)


class LightningFollower:
    def __init__(self, engine: Engine, epochs: Epochs, order: Order, history: History) -> None:
        self._engine, self._epochs, self._order, self._history = engine, epochs, order, history
        self._closes_epoch = False  # Lightning has resumed in an epoch that has no steps left.

    def follow(self, loader: Loader, fit: LightningFit) -> bool:
        """Move to where Lightning is. Returns whether it has steps left in its epoch."""
        if fit.is_resuming and fit.is_setting_up and not fit.is_within_epoch:
            self._resume(loader, fit)
        elif not fit.is_resuming and not fit.is_within_epoch:
            if self._closes_epoch:
                self._leave_loaded_epoch(loader)
            elif self._is_stream_with_state():
                self._finish_stream(loader)
            self._closes_epoch = False
            if not self._history.has_begun and not self._history.user_chose_start:
                self._epochs.set_epoch(fit.epoch)  # A new loader, from reloading or a second fit.
        return not self._closes_epoch

    def _resume(self, loader: Loader, fit: LightningFit) -> None:
        restart = fit.restart()
        if self._history.loaded is None and (state := fit.unloaded_state()) is not None:
            # Between epochs, the user is free to change the batch size or the data.
            with contextlib.suppress(StateError):
                loader.load_state_dict(state)
        if self._history.loaded is None:
            self._resume_without_state(restart)
        else:
            self._check_state(self._history.loaded, fit, restart)
        if restart.starts_epoch:
            self._leave_loaded_epoch(loader)
        self._closes_epoch = restart.only_closes_epoch

    def _check_state(self, loaded: Position, fit: LightningFit, restart: Restart) -> None:
        if restart.starts_epoch or restart.only_closes_epoch:
            is_behind = loaded.epoch + bool(loaded.batches) < restart.epoch
        else:  # With no length, Lightning's count of steps may run on from the epoch before.
            steps = restart.batches if fit.knows_length else 0
            is_behind = (loaded.epoch, loaded.batches) < (restart.epoch, steps)
        if is_behind:
            warn(
                f"Lightning resumes {restart.batches:,} batches into epoch {restart.epoch}, but "
                f"the loader's state is only {loaded.batches:,} into epoch {loaded.epoch}, so "
                "samples may be repeated. Load the state that was saved with this checkpoint."
            )
        elif fit.rank and fit.has_loaded_state() and self._carries_state():
            warn(
                f"Lightning gave rank {fit.rank} the state of rank 0's sampler or iterable "
                "dataset, which is wrong unless all ranks have the same. Wrap a "
                "RingIterableDataset in DataLoader(batch_size=None), and save and load each "
                "rank's state in your LightningDataModule."
            )

    def _carries_state(self) -> bool:
        """Whether the sampler or dataset has a state, so that an epoch alone cannot resume it."""
        options = self._order.options
        return has_state(self._order.dataset if options.kind == "iterable" else options.any_sampler)

    def _is_stream_with_state(self) -> bool:
        return self._order.options.kind == "iterable" and self._carries_state()

    def _finish_stream(self, loader: Loader) -> None:
        """Lightning has stopped at `len()`. Let the dataset see its end, as after a resume."""
        if self._epochs.reader is not None and self._epochs.is_epochs_end(self._epochs.position):
            rest = EpochIterator(loader, self._engine, self._epochs)
            rest.take_over()
            next(rest, None)

    def _resume_without_state(self, restart: Restart) -> None:
        """The loader's own order can start anywhere, given the seed. Others start an epoch."""
        order, upcoming = self._order, self._epochs.upcoming().epoch
        seeks = isinstance(order, OwnOrder) and restart.batches <= len(order)
        if self._carries_state() or (restart.batches and not seeks):
            lost = f"Its sampler or dataset starts afresh, and repeats samples. {_SAVE_THE_STATE}"
        elif not self._history.has_seed:
            lost = "With a new seed, its order and random draws differ from before. Pass seed."
        elif upcoming not in (0, restart.epoch):
            lost = (
                f"It had come to epoch {upcoming} before fit, so its epochs may not have been "
                "Lightning's. Call set_epoch(0) before every fit."
            )
        else:
            lost = None
        if lost is not None:
            warn(
                f"Lightning resumes {restart.batches:,} batches into epoch {restart.epoch}, but "
                f"has no state for this loader. {lost}"
            )
        position = Position(restart.epoch, restart.batches if seeks else 0)
        self._engine.run(self._epochs.resume_at, position, 0, afresh=True)
        self._history.note_loaded(position)

    def _leave_loaded_epoch(self, loader: Loader) -> None:
        """Lightning has ended the epoch that the loaded state is from."""
        loaded = self._epochs.upcoming()
        if not loaded.batches:
            return
        if self._is_stream_with_state():
            # The dataset must see the end of its pass, to be as it was for the next one.
            for _ in EpochIterator(loader, self._engine, self._epochs).begin():
                warn(
                    f"Lightning ended epoch {loaded.epoch} before the iterable dataset did, which "
                    "passes over what was prefetched, so the next epoch may differ from that of "
                    "an unbroken run. Use max_steps in place of limit_train_batches."
                )
                break
        else:
            self._epochs.move_to(Position(loaded.epoch + 1))
        self._epochs.set_epoch(loaded.epoch + 1)

    def warn_if_hidden(self, fit: LightningFit) -> None:
        if not fit.is_resuming or self._history.has_begun:
            return
        if not self._history.user_chose_start:
            warn(
                "Lightning is resuming, but this loader is inside another iterable and has had no "
                f"state loaded, so it starts again at epoch 0. {_SAVE_THE_STATE}"
            )
        elif self._history.loaded is not None and self._epochs.is_epochs_end(self._history.loaded):
            warn(
                "Lightning is resuming from an epoch's last step, but this loader is inside "
                "another iterable, so Lightning's next epoch may get no batches. Give Lightning "
                "the RingLoader or RingIterableDataset itself."
            )
