"""An engine for a front that runs its own loop, and so must never block in `get`."""

import time

from shmring._engine.engine import Engine
from shmring._engine.records import PendingBatch


class PolledEngine(Engine):
    """The front calls `poll` until a batch has an `outcome`, and then gets that batch."""

    def poll(self, seconds: float) -> None:
        """Sleep for up to `seconds`, then take in results and replace dead workers."""
        if self._queue:
            seconds = min(seconds, max(0.001, self._next_check - time.monotonic()))
        if seconds > 0:
            self._sleep(seconds)
        if time.monotonic() >= self._next_check:
            self._handle_deaths()
        self._dispatcher.poll()
        self._report_deaths()

    def put_first(self, batch: PendingBatch) -> None:
        """Make a batch that is in flight the next that `get` gives."""
        self._queue.remove(batch)
        self._queue.appendleft(batch)
