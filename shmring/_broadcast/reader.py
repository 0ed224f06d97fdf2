"""One reader of a ring.

Its cursor moves only when an item is ready to be returned. So whatever an interrupt or a shortage
cuts short is taken again from the ring, and nothing is lost. It sleeps outside its lock, so threads
may share it.
"""

import threading
from typing import Any

from shmring._broadcast.errors import RingFinishedError, RingTimeoutError
from shmring._broadcast.protocol import deadline_after, next_sleep
from shmring._broadcast.subscription import Item, Subscription
from shmring._engine.lifecycle import Lifecycle
from shmring._os.shared_semaphore import SharedSemaphore


class Reader:
    """An iterator over a ring's items."""

    def __init__(self, subscription: Subscription, per_thread: bool) -> None:
        """With `per_thread`, an item is fit only for the thread that made it ready."""
        self._reading = _Reading(subscription, _ReadyPerThread() if per_thread else _Ready())

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> Any:
        try:
            return self.read()
        except RingFinishedError:
            if self._reading.at_end:
                raise StopIteration from None
            raise  # It is about another ring, and came from a transform.

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A reader cannot be pickled. Pass the ring, and call reader() there.")

    @property
    def dropped(self) -> int:
        """How many items it has skipped, lost to overwriting, or given an error in place of."""
        return self._reading.dropped

    def read(self, timeout: float | None = None) -> Any:
        """The next item. Raises TimeoutError if none comes in time, and EOFError at the end."""
        reading, deadline = self._reading, deadline_after(timeout)
        while True:
            news = reading.run(reading.prepare, afresh=True)
            # There is no call between here and the return, so no signal or thread can intervene.
            item, reading.ready.item = reading.ready.item, None
            if item is not None:
                if item.error is not None:
                    raise item.error
                return item.value
            if news is None:
                continue  # Another thread took it.
            if (sleep := next_sleep(deadline)) <= 0:
                raise RingTimeoutError(f"No item came within {timeout} seconds.")
            news.sleep(sleep)

    def close(self) -> None:
        """Writers no longer wait for it. Items that are held stay valid."""
        self._reading.close()


class _Ready:
    """Where an item waits between the reader's lock and the return, or through an interrupt."""

    item: Item | None = None


class _ReadyPerThread(_Ready, threading.local):
    pass


class _Reading(Lifecycle):
    _noun, _reentrant_calls = "reader", "close()"

    def __init__(self, subscription: Subscription, ready: _Ready) -> None:
        self.ready = ready
        self.dropped, self.at_end = 0, False
        self._subscription: Subscription | None = subscription
        super().__init__()

    def prepare(self) -> SharedSemaphore | None:
        """Make an item `ready` if there is one. Returns what to sleep on if there is none."""
        subscription = self._subscription
        assert subscription is not None
        if self.ready.item is not None:
            return None
        if (item := subscription.next()) is None:
            subscription.protocol.check_creator()
            if subscription.protocol.has_ended_before(subscription.cursor):
                self.at_end = True
                subscription.protocol.require_unended()
            return subscription.news
        if item.error is not None and item.can_retry:
            try:
                raise item.error
            finally:
                item.error = None  # A cycle through its traceback would keep descriptors open.
        dropped = self.dropped + item.number - subscription.cursor + (item.error is not None)
        self.ready.item, self.dropped, subscription.cursor = item, dropped, item.number + 1
        subscription.tell_writers()
        return None

    def wake(self) -> None:
        if (subscription := self._subscription) is not None:
            subscription.news.wake()

    def _recover(self) -> None:
        assert self._subscription is not None
        self._subscription.start_again_from_cursor()

    def _release(self) -> None:
        if self._subscription is not None:
            self._subscription.close()
        self._subscription, self.ready = None, _Ready()
