"""Runs a signal handler at every place in the package where CPython could, one after another."""

import os
import signal
import sys

import shmring

PACKAGE = os.path.dirname(shmring.__file__)


class Interrupt(BaseException):
    pass


def may_run_handler(event, function):
    """CPython runs no handler between the `__enter__` of a C type and its `with` block."""
    return event == "call" or (event == "c_return" and function.__name__ != "__enter__")


class Trap:
    """Raises SIGUSR1 at one place that it has not tried, of those where CPython runs handlers."""

    def __init__(self):
        self.tried, self.sprung, self.pid = set(), False, os.getpid()
        # CPython may still call a profile function that a finalizer has just removed.
        self.watch = self.watch

    def __enter__(self):
        self.sprung = False
        sys.setprofile(self.watch)

    def __exit__(self, *_):
        sys.setprofile(None)

    def watch(self, frame, event, function):
        place = frame.f_code, frame.f_lasti, event
        ours = frame.f_code.co_filename.startswith(PACKAGE)
        if ours and may_run_handler(event, function) and place not in self.tried:
            sys.setprofile(None)
            if os.getpid() == self.pid:
                self.tried.add(place)
                self.sprung = place
                signal.raise_signal(signal.SIGUSR1)


def interrupt():
    raise Interrupt
