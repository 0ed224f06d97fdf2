"""Joins a thread that an interrupt may have kept from starting."""

import contextlib
import threading


def join(thread: threading.Thread, seconds: float | None = None) -> bool:
    """Wait for the thread to end, for at most `seconds`. Returns whether it has."""
    # Unlike `is_alive`, `enumerate` includes a thread whose `start` was interrupted before it ran.
    while thread in threading.enumerate():
        with contextlib.suppress(RuntimeError):  # `join` rejects such a thread.
            thread.join(seconds)
        if seconds is not None:
            break
    return thread not in threading.enumerate()
