"""Checks on the arguments that the fronts share."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

from shmring._os.cpus import usable_cpus

START_METHODS = ("fork", "forkserver", "spawn", None)

_MOST_DEFAULT_WORKERS = 16


def integer(name: str, value: Any, least: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, not {value!r:.80}.")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def position(index: Any, length: int, things: str = "samples") -> int:
    """A dataset's index, counted from the end if it is negative."""
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"Index {number} is out of range for {length:,} {things}.")
    return number % length


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r:.80}.")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be at least 0 seconds, not {value!r}.")
    return float(value)


def choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{name} must be one of {listed}, not {value!r:.80}.")


def function(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r:.80}.")


def worker_count(asked: Any) -> int:
    """By default one per usable CPU, less one for the consumer where there are plenty."""
    if asked is not None:
        return integer("num_workers", asked, 0)
    cpus = usable_cpus()
    return cpus if cpus <= 4 else min(cpus - 1, _MOST_DEFAULT_WORKERS)
