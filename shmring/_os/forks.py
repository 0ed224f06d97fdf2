"""Tells the owners of resources about forks, so that a child never keeps or ends its parent's."""

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from shmring._os.system import IS_WINDOWS


class Owner:
    """An object that holds descriptors or memory of the process which created it."""

    def __init__(self) -> None:
        _owners.add(weakref.ref(self, _owners.discard))

    def before_fork(self) -> None:
        """Runs in the parent."""

    def after_fork(self) -> None:
        """Runs in the child, which lets go of its copies and touches nothing shared."""


_owners: set[weakref.ref[Owner]] = set()
_this_thread = threading.local()


@contextlib.contextmanager
def on_behalf_of(*owners: Owner) -> Iterator[None]:
    """Mark forks in this block as made by `owners`, to start one of their workers."""
    before = getattr(_this_thread, "owners", ())
    try:
        _this_thread.owners = (*before, *owners)
        yield
    finally:
        _this_thread.owners = before


def made_by(owner: Owner) -> bool:
    return owner in getattr(_this_thread, "owners", ())


def after_each_fork(function: Callable[[], object]) -> None:
    """Run `function` in every child that is forked from now on."""
    if not IS_WINDOWS:
        os.register_at_fork(after_in_child=function)


def _living_owners() -> list[Owner]:
    return [owner for ref in _owners.copy() if (owner := ref()) is not None]


def _before_fork() -> None:
    for owner in _living_owners():
        owner.before_fork()
    # A worker turns the collector on again, once it has set its parent's objects aside. Until then
    # it could free the parent's garbage, and a CUDA tensor among that would abort it.
    _this_thread.paused_collector = bool(getattr(_this_thread, "owners", ())) and gc.isenabled()
    if _this_thread.paused_collector:
        gc.disable()


def _after_fork_in_parent() -> None:
    if getattr(_this_thread, "paused_collector", False):
        gc.enable()


def _after_fork() -> None:
    for owner in _living_owners():
        owner.after_fork()
    _this_thread.owners = ()


if not IS_WINDOWS:
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork
    )
