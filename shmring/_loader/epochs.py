"""Which epoch comes next, and how far the consumer has come in it."""

import logging

from shmring._engine.engine import Engine
from shmring._engine.lifecycle import INTERRUPTED
from shmring._engine.meter import Meter
from shmring._engine.records import PendingBatch
from shmring._loader.orders import EpochBatch, Order
from shmring._loader.state import Position
from shmring._loader.stored_generators import DrawWatcher
from shmring._warnings import warn_caller
from shmring.errors import BatchError, ShmringError

_log = logging.getLogger("shmring")

# An epoch in which every sample was skipped raises at its end. An endless sampler has no end, so
# it raises after more failures in a row than the dataset has samples, and at least this many.
_FEWEST_FAILURES = 1000

# When the user skips up to this many epochs, the dataset's `set_epoch` is still called for each.
# Some workers may have prefetched a skipped epoch, and all copies must get the same calls. After a
# longer jump the workers are replaced.
_LONGEST_JUMP = 64

_ORDER_RAISED = (
    "This epoch cannot go on after its sampler or spec raised. Iterate over the loader again."
)


class Epochs:
    """A RingLoader's position, and its epochs' starts and ends.

    The methods that use the engine must be called through `Engine.run`.

    `position` counts what the user has received, never what was prefetched. `taken` is ahead of
    it by a batch that is on its way to the user, or whose error was just raised.
    """

    def __init__(self, engine: Engine, meter: Meter, order: Order) -> None:
        self.position = self.taken = Position()
        self.reader: object = None  # Identifies the one iterator that may take batches.
        self.was_empty = False  # The last epoch to end had no batch.
        self._engine, self._meter, self._order = engine, meter, order
        # Where the next iterator starts. None means at the start of the epoch after this one.
        self._next_start: Position | None = self.position
        self._position_when_named = self.position  # As it was at the last call of `set_epoch`.
        # Between epochs: where the batches begin that the engine has already prefetched.
        self._source_stands_at: Position | None = None
        self._length = self._watched_length()  # The dataset's, when the last epoch began.
        self._delivered = self._failures_in_a_row = 0
        self._has_given_batches = False
        self._last_failure = ""
        self._draws = DrawWatcher(order.options.num_workers)
        self._dead_end = INTERRUPTED  # The error's text, if the batches stop within an epoch.

    def upcoming(self) -> Position:
        """Where the next iterator starts."""
        return self._next_start or Position(self.position.epoch + 1)

    def saved_position(self) -> Position:
        """What `state_dict` saves. After a `break` it stays in that epoch, until `set_epoch`."""
        named, position = self._next_start, self.position
        if named is None:
            return position
        # `set_epoch` was called during an epoch. That epoch is still the one to save if its
        # iterator has given a batch since, or if the call named that same epoch.
        goes_on = position is not self._position_when_named or named.epoch == position.epoch
        return position if self.reader is not None and goes_on else named

    def first_epoch_for(self, epoch: int) -> int:
        """What `Order.first_epoch` would be if `epoch` came next."""
        current = self._order.current_epoch
        return (
            self._order.first_epoch if 0 <= current <= epoch <= current + _LONGEST_JUMP else epoch
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iterator's epoch. One under way goes on."""
        loaded = self._next_start
        if loaded is None or loaded.epoch != epoch:
            if loaded is not None and loaded.batches and not self.is_epochs_end(loaded):
                warn_caller(
                    f"set_epoch({epoch}) drops the loaded position, {loaded.batches:,} batches "
                    f"into epoch {loaded.epoch}. To resume there, call set_epoch({loaded.epoch}).",
                    RuntimeWarning,
                )
            self._next_start = Position(epoch)
        self._position_when_named = self.position
        self._order.set_epoch(epoch)

    def resume_at(self, position: Position, first_epoch: int) -> None:
        if first_epoch != self._order.first_epoch and self._order.dataset_epochs.applies:
            self.drop_prefetched(restart_workers=True)
        self._order.first_epoch, self._order.current_epoch = first_epoch, position.epoch
        self.move_to(position)

    def move_to(self, position: Position) -> None:
        self.position = self.taken = self._next_start = position
        self.reader = None

    def drop_prefetched(self, restart_workers: bool) -> None:
        self.reader = None
        if restart_workers:
            self._engine.restart()
            self._order.last_drawn_epoch = -1
        else:
            self._engine.cancel()

    def begin(self, reader: object) -> None:
        """Start the next epoch. Only the iterator that `reader` identifies may take its batches."""
        engine, start = self._engine, self.upcoming()
        # Neither what was prefetched nor the workers' copies fit a dataset that has changed.
        if (length := self._watched_length()) != self._length:
            self.drop_prefetched(restart_workers=True)
            self._length = length
        prefetched = start == self._source_stands_at and engine.source is not None
        self.reader = self._source_stands_at = None
        self._order.dataset_epochs.warn_if_user_set_another(start.epoch)
        self._order.warn_of_hidden_mix(start.epoch)
        if not prefetched:
            self._join_run(start.epoch)
            if self._order.sets_epoch_first:
                engine.drain()
                if self._order.set_epoch_in_shared_state(start.epoch):
                    self.drop_prefetched(restart_workers=True)
            engine.cancel()
            engine.start()
            engine.put_from(self._order.batches(start))
        self._delivered, self._failures_in_a_row, self._dead_end = start.batches, 0, INTERRUPTED
        self._order.current_epoch = start.epoch
        self.position = self.taken = start
        self._next_start, self.reader = None, reader

    def next(self, asked: float) -> PendingBatch:
        """The next batch, error or end of the epoch. The user asked for it at time `asked`."""
        while True:
            self.position = self.taken
            batch = self._engine.get()
            if batch is None:
                batch = PendingBatch()
                batch.fail(ShmringError(self._dead_end))
                return batch
            if not isinstance(batch, EpochBatch):
                self._dead_end = _ORDER_RAISED
                return batch
            if self._draws.batches_left:
                self._draws.note(batch)
            if batch.skipped:
                self._log_skipped(batch)
            if batch.position is None:
                batch.position = self._order.position_after(batch, self.taken)
            self.taken = batch.position
            if batch.outcome == "batch":
                self._delivered, self._failures_in_a_row = self._delivered + 1, 0
                self._has_given_batches = True
                self._meter.delivered(asked, batch.samples)
                return batch
            if not batch.tasks:
                self._end_epoch(batch, batch.position)
                return batch
            if batch.outcome == "empty":
                self._fail_if_all_failed(batch)
            if batch.outcome == "error":
                return batch

    def _join_run(self, epoch: int) -> None:
        """Replace the workers if their datasets' `set_epoch` calls do not lead to `epoch`."""
        order, first = self._order, self.first_epoch_for(epoch)
        strayed = first != order.first_epoch or order.last_drawn_epoch > epoch
        if strayed and order.last_drawn_epoch >= 0 and order.dataset_epochs.applies:
            self.drop_prefetched(restart_workers=True)
        order.first_epoch = first

    def is_epochs_end(self, position: Position) -> bool:
        """Whether all of its epoch's batches are consumed. False if the loader has no length."""
        try:
            return position.batches >= len(self._order)
        except TypeError:
            return False

    def _end_epoch(self, end: EpochBatch, next_start: Position) -> None:
        if self._failures_in_a_row and not self._delivered:
            end.error = self._all_failed()
        self.was_empty = not self.position.batches
        if self.was_empty and self._has_given_batches:
            end.error = self._order.explain_empty_epoch()
        self._source_stands_at = next_start if self._order.spans_epochs else None
        self.move_to(self._next_start or next_start)

    def _watched_length(self) -> int | None:
        return None if self._order.options.kind == "iterable" else self._order.dataset_length()

    def _log_skipped(self, batch: EpochBatch) -> None:
        for _, failure in batch.skipped:
            self._meter.skipped += 1
            self._last_failure = f"Raised {failure.where}:\n{failure.traceback.rstrip()}"
            _log.warning("Skipped a sample. Raised %s: %s", failure.where, failure.summary)

    def _fail_if_all_failed(self, batch: EpochBatch) -> None:
        """Every sample of `batch` was skipped, and those of any spares too."""
        self._failures_in_a_row += len(batch.skipped)
        most = max(self._order.dataset_length() or 100 * _FEWEST_FAILURES, _FEWEST_FAILURES)
        if batch.spares is not None or self._failures_in_a_row > most:
            self.position = self.taken
            batch.fail(self._all_failed())

    def _all_failed(self) -> BatchError:
        return BatchError(
            f"Every sample failed ({self._failures_in_a_row:,} in a row), so there is nothing to "
            f"deliver. Mend the dataset. The last error follows. {self._last_failure}"
        )
