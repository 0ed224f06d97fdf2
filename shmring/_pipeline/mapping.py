"""`Pipeline.map`: each item of a stream is a request, and a fixed number are under way."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from shmring._os import cpython
from shmring._pipeline.future import RequestFuture
from shmring._pipeline.requests import RequestQueue
from shmring.errors import ShmringError

_END: Any = sentinel("_END")
_INTERRUPTED = (
    "This map() was interrupted while it read the stream, and may have lost an item. "
    "Call map() again, from the first item that has no result."
)


class Results:
    """The results in order. It keeps `owner` alive, and threads may share it.

    It goes on after an item's exception, the stream's, or an interrupt while it waits for a
    result. It is no generator, which any of them would end.
    """

    def __init__(
        self, owner: object, requests: RequestQueue, stream: Iterator[Any], ahead: int
    ) -> None:
        self._owner, self._requests, self._ahead = owner, requests, ahead
        self._stream: Iterator[Any] | None = stream
        self._lock = cpython.ThreadLock()
        self._futures: deque[RequestFuture] = deque()
        self._awaited: set[RequestFuture] = set()  # They have left `_futures`.
        self._drawn = 0
        self._stream_failed = False  # The last of `_futures` carries the stream's exception.
        self._refusal: str | None = None  # Why the rest of the stream cannot be mapped.

    def __iter__(self) -> Results:
        return self

    def __next__(self) -> Any:
        future = None
        try:
            with self._lock:
                future = self._oldest()
                self._awaited.add(future)
                with contextlib.suppress(ValueError):  # Another thread has called `close`.
                    self._futures.remove(future)
            return future.result()[0]
        except BaseException as error:
            if future is not None and not future.has_raised(error) and future not in self._futures:
                self._futures.appendleft(future)
            raise
        finally:
            self._awaited -= {future}
            del future  # Its exception's traceback holds this frame.

    def close(self) -> None:
        """Cancel what is under way. Dropping the iterator does the same."""
        self._stream = self._refusal = None
        futures = [*self._futures.copy(), *self._awaited.copy()]
        self._futures.clear()
        for future in futures:
            future.cancel()

    __del__ = close

    def _oldest(self) -> RequestFuture:
        """The first of `_futures`, once enough of the stream has been read."""
        futures = self._futures
        if not futures:
            self._stream_failed = False  # That exception has been raised.
        while (stream := self._stream) is not None and not (self._refusal or self._stream_failed):
            # What is ready goes out first, since drawing from a live stream takes a while.
            if futures and (len(futures) >= self._ahead or futures[0].done()):
                break
            self._refusal = _INTERRUPTED  # It stays set if an interrupt ends `_draw`.
            self._refusal = self._draw(stream)
        if self._refusal:
            self._requests.flush()
        for future in futures:
            return future
        if self._refusal:
            raise ShmringError(self._refusal)
        raise StopIteration

    def _draw(self, stream: Iterator[Any]) -> str | None:
        """Submit one more item. Returns the pipeline's refusal, if it takes no more."""
        item = _END
        try:
            if (item := next(stream, _END)) is not _END:
                self._futures.append(self._requests.submit((item,), None, id(self), self._drawn))
                self._drawn += 1
                return None
            self._stream = None
        except Exception as error:
            if item is not _END and self._requests.state != "open":
                return str(error)
            # It is raised in its turn. This frame is left out, since it would keep us alive.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            self._futures.append(RequestFuture(set()))
            self._futures[-1].set_exception(error)
            self._stream_failed = True
        self._requests.flush()
        return None
