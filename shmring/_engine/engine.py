"""The engine under every front: batches are put in, and come out in order, ready for the user.

It owns the ring, the workers, the window and the timeout. A front only decides what to load.
`wake`, `stats` and `close` are safe from any thread. Call the other methods only from a function
that was passed to `run`: see `Lifecycle`.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

from shmring._engine import imitation, reports
from shmring._engine.dispatcher import Dispatcher
from shmring._engine.inline import InlinePool
from shmring._engine.lifecycle import Lifecycle
from shmring._engine.meter import Meter
from shmring._engine.pool import GRACE_SECONDS, ForkGuard, WorkerPool
from shmring._engine.producer import Output, Producer, Settings
from shmring._engine.records import PendingBatch
from shmring._engine.stats import RingUsage, Stats, summarize
from shmring._engine.template import Templates
from shmring._engine.window import Window
from shmring._os.wakeup import new_sleeper
from shmring._slots.slots import SlotTable
from shmring._warnings import warn_caller
from shmring.errors import WorkerDiedError, WorkerTimeoutError

# How long workers get to end by themselves when their batches are dropped. One may be stuck.
SHORT_GRACE_SECONDS = 0.1

# How often to look for dead workers. A death also ends a sleep, but a slow consumer never sleeps.
_CHECK_SECONDS = 0.25
# How often the window is resized. An odd number does not always pick the same worker's batch.
_REVIEW_BATCHES = 7

# A front's batches in order. It yields None to say "nothing yet, ask again later".
Source = Iterator[PendingBatch | None]


class Engine(Lifecycle):
    def __init__(
        self,
        producer: Producer,
        settings: Settings,
        output: Output,
        meter: Meter,
        fork_guard: ForkGuard = contextlib.nullcontext,
    ) -> None:
        self._output, self._meter, self._fork_guard = output, meter, fork_guard
        self._ring, self._sleeper, self._templates = SlotTable(), new_sleeper(), Templates()
        self._queue: deque[PendingBatch] = deque()  # What is in flight, in order.
        self.source: Source | None = None  # From `put_from`, until it ends or is dropped.
        self._taken = 0
        self._next_check = 0.0
        self._set_up(producer, settings)
        output.attach(self._ring, meter)
        super().__init__()

    def start(self) -> None:
        """Start the workers that are not running."""
        self._pool.start()

    def put(self, batch: PendingBatch) -> None:
        self._queue.append(batch)
        self._dispatcher.submit(batch, max(self._window.size, len(self._queue)))

    def put_from(self, source: Source) -> None:
        """Draw batches from `source` whenever the window has room, from now on.

        An exception from it arrives in its turn, as the error of a plain `PendingBatch`.
        """
        self.source = source
        self._draw(self._window.size)

    def get(self) -> PendingBatch | None:
        """Wait for the next batch, and make its `value`. None if nothing is in flight."""
        return self._output.next(self._take)

    def cancel(self) -> None:
        """Drop all that is in flight. Workers leave their tasks at the next sample."""
        if self._dispatcher.recovery.fatal_death is not None:
            self._recover()
            return
        self.source = None
        self._output.reset()
        self._dispatcher.cancel(self._queue)
        self._queue.clear()

    def drain(self) -> None:
        """As `cancel`, but wait for every task to run to its end."""
        self.source = None
        while (batch := self._take(True)) is not None:
            if batch.slot is not None:
                self._ring.release(batch.slot)
        self._output.reset()

    def restart(
        self,
        producer: Producer | None = None,
        settings: Settings | None = None,
        grace: float = GRACE_SECONDS,
    ) -> None:
        """Drop all that is in flight, and end the workers. The ring's memory is kept.

        The engine is consistent afterwards, even after an interrupt. `start` makes new workers.
        """
        self.source = None
        self._output.reset()
        self._stop_workers(grace)
        self._queue.clear()
        self._ring.release_taken()
        self._set_up(producer or self._pool.producer, settings or self._settings)

    def wake(self) -> None:
        self._sleeper.wake()

    def stats(self) -> Stats:
        slots = self._ring.slots.copy()
        nbytes = sum(slot.nbytes for slot in slots) + self._pool.message_bytes()
        usage = RingUsage(len(slots), nbytes, self._ring.copied_out, self._output.pinning)
        workers, threads = self._settings.workers, self._settings.threads
        return summarize(self._meter, workers, threads, usage, self._pool.scheduler_seconds())

    def after_fork(self) -> None:
        self._sleeper.close()

    def _set_up(self, producer: Producer, settings: Settings) -> None:
        settings = imitation.for_this_system(settings)
        kind = WorkerPool if settings.workers else InlinePool
        pool = kind(producer, settings, self._sleeper, self._fork_guard, self._templates)
        self._dispatcher = Dispatcher(pool, self._ring, self._meter)
        self._window = Window(settings, self._meter)
        self._pool, self._settings = pool, settings

    def _stop_workers(self, grace: float) -> None:
        self._meter.scheduled(*self._pool.scheduler_seconds())
        self._pool.stop(grace)

    def _workers_are_idle(self) -> bool:
        return self._dispatcher.is_idle()

    def _recover(self) -> None:
        self.restart(grace=SHORT_GRACE_SECONDS)

    def _release(self) -> None:
        try:
            self._output.close()
        finally:
            self._stop_workers(GRACE_SECONDS)
            self._templates.close()
            self.source = None
            self._queue.clear()
            self._ring.close()
            self._sleeper.close()

    def _after_close(self) -> None:
        self._meter.write_trace()

    def _draw(self, count: int) -> None:
        """Fill the queue from the source, up to `count` batches."""
        queue = self._queue
        while len(queue) < count and self.source is not None:
            try:
                batch = next(self.source)
            except StopIteration:
                self.source = None
                return
            except Exception as error:
                batch = PendingBatch()
                batch.fail(error)
            if batch is None:
                return
            queue.append(batch)  # As `put`, which would be one more call for every batch.
            self._dispatcher.submit(batch, max(self._window.size, len(queue)))

    def _take(self, block: bool) -> PendingBatch | None:
        """The next batch that has an outcome. Its slot, if it has one, is now the caller's."""
        queue, dispatcher, window = self._queue, self._dispatcher, self._window
        if block and not queue:
            self._draw(1)
        if (now := time.monotonic()) >= self._next_check:
            self._handle_deaths()
        if block and (dispatcher.recovery.notices or dispatcher.recovery.fatal_death):
            self._report_deaths()
        if not queue:
            return None
        batch: PendingBatch | None = queue[0]
        # Workers are asked for results only when one is needed.
        if queue[0].outcome is None or dispatcher.unsent:
            batch = self._wait(now, block)
        if batch is None:
            return None
        if not self._taken % _REVIEW_BATCHES:
            self._review()
        self._taken += 1
        queue.remove(batch)
        if batch.header is not None:  # Only such a batch still has its slot.
            dispatcher.hand_over_slot()
            window.largest_batch = max(window.largest_batch, batch.header.nbytes)
        if self.source is not None:
            self._draw(window.size)
        return batch

    def _wait(self, began: float, block: bool) -> PendingBatch | None:
        """Take in results until the next batch is finished. The window may grow meanwhile."""
        queue, settings, window = self._queue, self._settings, self._window
        nap, last_result = window.nap, began
        while True:
            came = self._dispatcher.poll()
            for batch in queue:
                if batch.outcome is not None:
                    return batch
                if settings.in_order:
                    break
            if not block:
                return None
            if nap:
                self._state = "waiting"
                time.sleep(nap)
                self._state, nap = "working", 0.0
                continue
            now, seconds = time.monotonic(), _CHECK_SECONDS
            last_result = now if came else last_result
            if settings.growth is not None and self.source is not None:
                backlog = min(self._dispatcher.backlogs())
                if window.wants_one_more(len(queue), backlog, now - began):
                    self._draw(count := len(queue) + 1)
                    if len(queue) == count:
                        continue
                if (
                    settings.growth == "split"
                    and (left := began + window.stall_seconds() - now) > 0
                ):
                    seconds = min(seconds, left)
            if settings.timeout:
                deadline = (
                    last_result if settings.timeout_per_arrival else began
                ) + settings.timeout
                if now >= deadline:
                    self._raise_timeout()
                seconds = min(seconds, deadline - now)
            self._sleep(seconds)

    def _sleep(self, seconds: float) -> None:
        """Until a result, a death or `wake`."""
        # Without workers, `wait` runs a task. If that cannot be run again, an interrupt spoils the
        # epoch, so the state has to stay "working".
        if self._settings.workers or self._pool.producer.repeatable:
            self._state = "waiting"
        death = not self._close_requested and self._pool.wait(min(seconds, _CHECK_SECONDS))
        if self._close_requested:
            self.require_open()
        self._state = "working"
        if death or time.monotonic() >= self._next_check:
            self._handle_deaths()
            self._report_deaths()

    def _review(self) -> None:
        """Note how full the ring is, for the statistics, and resize the window."""
        self._dispatcher.poll()
        ready = 0
        for batch in self._queue:
            ready += batch.outcome is not None
        self._meter.occupied(ready, self._window.size)
        self._window.review()

    def _handle_deaths(self) -> None:
        now, row_timeout = time.monotonic(), self._settings.row_timeout
        self._next_check = now + _CHECK_SECONDS
        if row_timeout is not None:
            self._next_check = min(self._next_check, now + row_timeout / 4)
            self._dispatcher.handle_stuck_workers(now, row_timeout)
        self._dispatcher.handle_deaths()

    def _report_deaths(self) -> None:
        """Warn of workers that were replaced, or raise if one could not be.

        A warning may raise too, under the user's filters. The engine is consistent here, so the
        state is "waiting" meanwhile, which lets the epoch go on after such an exception.
        """
        recovery = self._dispatcher.recovery
        self._state = "waiting"
        if recovery.fatal_death is not None:
            raise WorkerDiedError(recovery.fatal_death)
        while recovery.notices:
            warn_caller(recovery.notices.pop(0), RuntimeWarning)
        self._state = "working"

    def _raise_timeout(self) -> None:
        self._state, producer = "waiting", self._pool.producer
        raise WorkerTimeoutError(
            f"{producer.describe_timeout(self._settings.timeout)} Mend the sample named below, or "
            f"raise timeout.\n{reports.stuck(self._pool.workers, self._queue[0], producer)}"
        )
