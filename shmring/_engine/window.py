"""The policy for how many batches are in flight. Its constants were tuned on two cores."""

from shmring._engine.meter import Meter
from shmring._engine.producer import Settings

# A window grows by at most this many batches, and only within this many bytes of slots.
_MOST_EXTRA = 64
_GROWN_BYTES = 128 << 20

# Waking a process costs about as much as a batch this quick, so such batches go in bursts: the
# window deepens, within what a cache holds, and the consumer naps through several results.
_QUICK_SECONDS = 0.0005
_BURST_BYTES = 8 << 20
_BURST_PER_WORKER = 16
_NAP_SECONDS = 0.001

# Workers that share each batch often idle for a moment, so a shorter wait is not a stall.
_STALL_SECONDS = 0.01

# Row threads have enough to do while this many tasks wait for them.
_THREADS_BACKLOG = 2


class Window:
    """`size` batches are kept in flight. More are drawn while the consumer waits, if workers idle.

    `nap` is how long the consumer should sleep, ignoring results, if the next batch is not ready.
    """

    def __init__(self, settings: Settings, meter: Meter) -> None:
        self.size = self._least = settings.window
        self.nap = 0.0
        self.largest_batch = 0  # In bytes.
        self._settings, self._meter = settings, meter

    def review(self) -> None:
        """Suit the window to the pace of the batches."""
        workers, pace = self._settings.workers, self._meter.pace
        if self._settings.threads == 1:  # After a stall has grown the window, it shrinks slowly.
            self._least = max(self._settings.window, self._least - 1)
        self.size, self.nap = self._least, 0.0
        if self._settings.growth == "whole" and 0 < pace < _QUICK_SECONDS:
            fitting = _BURST_BYTES // max(1, self.largest_batch)
            burst = min(_BURST_PER_WORKER * workers, fitting, self._settings.window + _MOST_EXTRA)
            if burst > self.size:
                self.size, self.nap = burst, min(_NAP_SECONDS, pace * burst / workers / 2)

    def stall_seconds(self) -> float:
        """How long a wait for one batch must be to count as a stall."""
        meter = self._meter
        return _STALL_SECONDS + 2 * meter.pace + 2 * meter.wait / max(1, meter.batches)

    def wants_one_more(self, count: int, backlog: int, waited: float) -> bool:
        """Whether to go beyond `count` batches in flight. `backlog` is the least busy worker's."""
        settings = self._settings
        # Until one batch has been seen, its size is unknown.
        if not 0 < self.largest_batch * (count + 1) <= _GROWN_BYTES:
            return False
        if count >= settings.window + _MOST_EXTRA:
            return False
        if settings.threads > 1:
            # Every batch has a row that ends long after the others, so threads need more batches.
            wanted = backlog < _THREADS_BACKLOG
        elif settings.growth == "split":
            wanted = backlog <= 1 and waited >= self.stall_seconds()
        else:
            # Behind a late batch, a worker that is on its last task will soon be idle.
            return backlog == 0 or (backlog == 1 and waited > 3 * self._meter.pace)
        if wanted:
            self.size = self._least = max(self._least, count + 1)
        return wanted
