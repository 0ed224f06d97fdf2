"""What `iter(loader)` and `loader.forever()` return.

Neither is a generator, which an exception would end. Both can go on after a sample's exception or
a timeout, and threads may share them.
"""

import time
from typing import Any

from shmring._engine.engine import Engine
from shmring._engine.lifecycle import INTERRUPTED
from shmring._engine.records import PendingBatch
from shmring._loader.epochs import Epochs
from shmring.errors import ShmringError

_SUPERSEDED = (
    "This iterator's epoch was ended by a later iter(), restart() or load_state_dict(). "
    "To read two epochs at once, use two loaders."
)
_NO_BATCHES = (
    "forever() met an epoch with no batches. Check that the dataset is not empty or, with "
    "drop_last, shorter than a batch, and that the sampler starts afresh."
)


class EpochIterator:
    """One pass over a loader, which it keeps alive."""

    def __init__(self, loader: object, engine: Engine, epochs: Epochs) -> None:
        self._loader, self._engine, self._epochs = loader, engine, epochs
        self._token = object()  # `epochs` knows us by this, so that it does not keep us alive.
        self._begun = self._ended = self._lost_a_batch = False

    def __iter__(self) -> EpochIterator:
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        # `_take` puts the batch here. That shows if an interrupt loses it on its way out.
        taken: list[PendingBatch] = []
        try:
            self._engine.run(self._take, taken, time.monotonic(), afresh=self._is_new)
            batch: Any = taken[0]
            if batch.error is not None:
                raise batch.error
            value, batch.value = batch.value, None
            # There is no call between here and the return, so no signal handler can run. If another
            # thread has taken a later batch, its position is kept.
            if self._epochs.taken is batch.position:
                self._epochs.position = batch.position
            return value
        except BaseException as error:
            if taken:
                self._lost_a_batch |= error is not taken[0].error
                taken[0].error = None  # Its traceback refers to `taken`, which would be a cycle.
            raise

    def begin(self) -> EpochIterator:
        self._engine.run(self._begin, afresh=True)
        return self

    def take_over(self) -> None:
        """Go on with the epoch that another iterator began."""
        self._epochs.reader, self._begun = self._token, True

    def _is_new(self) -> bool:
        """Whether its epoch is still to begin. An interrupt may have kept `_begun` unset."""
        return not self._begun and self._epochs.reader is not self._token

    def _begin(self) -> None:
        self._epochs.begin(self._token)
        self._begun = True

    def _take(self, taken: list[PendingBatch], asked: float) -> None:
        if self._lost_a_batch or self._epochs.reader is not self._token:
            taken.append(self._refusal())
            return
        batch = self._epochs.next(asked)
        if batch.outcome == "end":
            batch.error = batch.error or StopIteration()
            self._ended = isinstance(batch.error, StopIteration)
        taken.append(batch)

    def _refusal(self) -> PendingBatch:
        batch = PendingBatch()
        if self._lost_a_batch:
            batch.error = ShmringError(INTERRUPTED)
        else:  # Another thread may have met the end while this one waited for its turn.
            batch.error = StopIteration() if self._ended else ShmringError(_SUPERSEDED)
        return batch


class EndlessIterator(EpochIterator):
    """Epoch after epoch, from the first `next` on."""

    def close(self) -> None:
        """End this iterator, as a generator's `close` would. The loader stays open."""
        self._ended, self._loader = True, None

    def _begin(self) -> None:
        self._epochs.set_epoch(self._epochs.upcoming().epoch)
        super()._begin()

    def _take(self, taken: list[PendingBatch], asked: float) -> None:
        while not taken:
            if not self._begun and not self._lost_a_batch:
                self._begin()
            if self._lost_a_batch or self._epochs.reader is not self._token:
                taken.append(self._refusal())
                return
            batch = self._epochs.next(asked)
            if batch.outcome == "end":
                self._begun = False
                if batch.error is None and self._epochs.was_empty:
                    batch.error = ShmringError(_NO_BATCHES)
            if batch.outcome == "batch" or batch.error is not None:
                taken.append(batch)
