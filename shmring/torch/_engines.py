"""A DataLoader's engines: one for each live iterator, and one whose ring stays warm in between."""

import contextlib
import dataclasses
import os
import weakref
from typing import Any, NamedTuple

from shmring._compat import torch as torch_compat
from shmring._engine.engine import Engine
from shmring._engine.meter import Meter
from shmring._engine.producer import Output, Producer, Settings
from shmring._engine.stats import Stats, summarize
from shmring._output.choice import choose_output

# torch's class has no `close`, so only this many of its loaders keep a ring between epochs.
_MOST_KEPT_WARM = 4
_kept_warm: list[weakref.ref[Engines]] = []


def is_ours(loader: object) -> bool:
    """Whether it is shmring's DataLoader, and not one of torch's under `patch()`."""
    return issubclass(type(loader), torch_compat.LoaderHooks)


class OutputOptions(NamedTuple):
    """The loader's attributes that choose the output. They may change between epochs."""

    device: Any
    transform: Any
    pinning: str
    pin_memory: bool = False

    @classmethod
    def of(cls, loader: Any, pin_memory: bool) -> OutputOptions:
        if not is_ours(loader):  # If it has a `device` attribute, that is not our argument.
            return cls(None, None, "auto", pin_memory)
        return cls(loader.device, loader.device_transform, loader.pinning, pin_memory)

    def output(self) -> Output:
        return choose_output("keep", *self)


class LoaderStats(Stats):
    """Gives its advice in the DataLoader's terms."""

    def _advice(self) -> str:
        advice = super()._advice().replace("raise prefetch ", "raise prefetch_factor ")
        return advice.replace("threads_per_worker", "num_workers, even beyond the cores")


class Engines:
    """Shared by a loader and its iterators. A copy, or a fork, starts afresh."""

    def __init__(self) -> None:
        self.meter = Meter()
        self._may_be_emptied = False
        self._pid = os.getpid()
        self._options: weakref.WeakKeyDictionary[Engine, OutputOptions]
        self._options = weakref.WeakKeyDictionary()  # Of every engine that may be open.
        self._idle: list[Engine] = []  # At most one. A list, so that only one thread can pop it.
        self._latest: Engine | None = None  # `stats` describes its ring.

    def __reduce__(self) -> tuple[Any, ...]:
        return Engines, ()

    @classmethod
    def of(cls, loader: object) -> Engines:
        """A loader's engines. Even one of torch's gets them on first use, and keeps them."""
        if "_ring_engines" not in vars(loader):
            vars(loader)["_ring_engines"] = cls()
        engines: Engines = vars(loader)["_ring_engines"]
        engines._leave_parent()
        engines._may_be_emptied = not is_ours(loader)
        return engines

    def lend(self, producer: Producer, settings: Settings, options: OutputOptions) -> Engine:
        """An engine whose workers have not started."""
        self._leave_parent()
        try:
            engine = self._idle.pop()
        except IndexError:
            engine = None
        if engine is not None and engine.is_open() and self._options[engine] == options:
            engine.run(engine.restart, producer, settings, afresh=True)
        else:
            engine = Engine(producer, settings, options.output(), self.meter)
            self._options[engine] = options
        self._latest = engine
        return engine

    def give_back(self, engine: Engine) -> None:
        """End its workers. Safe from a finalizer, in a fork and at exit."""
        if not engine.is_open():
            return
        if self._idle:
            engine.close()
        else:
            engine.run(engine.restart, Producer(), afresh=True)
            self._idle.append(engine)
        for idle in self._idle:
            self._latest = idle
        if self._may_be_emptied:
            self._empty_the_oldest()

    def stats(self, workers: int) -> Stats:
        self._leave_parent()
        if (engine := self._latest) is None:
            stats = summarize(self.meter, workers)
        elif engine.is_open():
            stats = engine.stats()
        else:
            stats = dataclasses.replace(engine.stats(), ring_slots=0, ring_bytes=0)
        return LoaderStats(**vars(stats))

    def close(self) -> None:
        self._leave_parent()
        self._idle.clear()
        for engine in list(self._options):
            engine.close()

    def _empty_the_oldest(self) -> None:
        others = [ref for ref in _kept_warm if ref() not in (None, self)]
        _kept_warm[:] = [*others[1 - _MOST_KEPT_WARM :], weakref.ref(self)]
        for ref in others[: 1 - _MOST_KEPT_WARM]:
            if (engines := ref()) is not None:
                with contextlib.suppress(IndexError):
                    engines._idle.pop().close()

    def _leave_parent(self) -> None:
        if self._pid != os.getpid():
            vars(self).update(vars(Engines()))
