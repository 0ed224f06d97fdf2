"""Keeps signals from cutting short the start or the end of a worker, on either side."""

import contextlib
import ctypes
import functools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from shmring._os import cpython
from shmring._os.system import IS_LINUX, linux_libc

# A worker answers this with the Python stack of each of its threads.
STACK_SIGNAL = signal.SIGRTMAX if IS_LINUX else 0

# A worker gets these only from timers that its own code has set, as to bound a sample's time.
_OWN_TIMERS = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF} if IS_LINUX else set()

_libc = linux_libc()
_SIGACTION_BYTES = 512  # More than any libc's struct.


def handled() -> list[int]:
    """The signals that this process has chosen to survive."""
    return [n for n in range(1, signal.SIGRTMAX) if callable(cpython.signal_handler(n))]


def raised_by_handler(error: BaseException) -> bool:
    """Whether it comes from a signal handler, and not from the code that the handler cut into."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in handled()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def uninterrupted[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run Python's signal handlers after `function`, not within it. It must take a bounded time.

    A mask would not do: any other thread takes the signal, and the handler runs here all the same.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        deferral = _Deferral()
        try:
            deferral.begin()
            return function(*args, **kwargs)
        finally:
            deferral.end()

    return wrapper


class _Deferral:
    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {number: signal.getsignal(number) for number in handled()}
        # Python does not know of a handler or flags that a C library has set over its own.
        self._actions = {n: ctypes.create_string_buffer(_SIGACTION_BYTES) for n in self.handlers}
        for number, action in self._actions.items():
            _libc.sigaction(number, None, action)
        self._caught: dict[int, FrameType | None] = {}
        self._ended = False

    def begin(self) -> None:
        for number in self.handlers:
            signal.signal(number, self._catch)

    def end(self) -> None:
        self._ended = True
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
            _libc.sigaction(number, self._actions[number], None)
        with contextlib.ExitStack() as stack:  # Each handler runs, even if another raises.
            while self._caught:
                number, frame = self._caught.popitem()
                stack.callback(self.handlers[number], number, frame)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self._ended:  # Another signal cut `end` short.
            self.handlers[number](number, frame)
        else:
            self._caught[number] = frame


@contextlib.contextmanager
def blocked(numbers: list[int]) -> Iterator[None]:
    """A child that is forked or spawned here inherits the mask, until it calls `ignore`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*numbers, signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore(numbers: list[int]) -> None:
    """In a worker: survive what the consumer handles, without running its handlers again."""
    signal.set_wakeup_fd(-1)
    for number in {*numbers, signal.SIGINT} - _OWN_TIMERS:
        # Not SIG_IGN, which the dataset's own subprocesses would inherit.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    for number in _OWN_TIMERS:
        # The fork was made while handlers were deferred, and that never ends here.
        while isinstance(owner := getattr(signal.getsignal(number), "__self__", None), _Deferral):
            signal.signal(number, owner.handlers[number])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*numbers, signal.SIGINT, STACK_SIGNAL})
