"""What `iter(loader)` returns for a DataLoader."""

import time
from typing import Any

import torch

from shmring._compat import torch as torch_compat
from shmring._engine.lifecycle import INTERRUPTED
from shmring._engine.records import PendingBatch
from shmring._os import cpython, forks
from shmring.errors import ShmringError
from shmring.torch import _verdicts
from shmring.torch._engines import Engines
from shmring.torch._passes import LocalPass, Passes, WorkerPasses


class LoaderIterator(torch_compat.IteratorHooks, forks.Owner):
    """Its workers end when it is dropped. Threads may share it."""

    _passes: Passes

    def __init__(self, loader: Any, engines: Engines) -> None:
        self._engines, self._lock = engines, cpython.ThreadLock()
        self._profiling = torch_compat.profiler_check()
        super().__init__()
        self._start(loader)

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Any:
        # `take` puts the batch here. That shows if an interrupt loses it on its way out.
        taken: list[PendingBatch] = []
        passes = self._passes
        try:
            with self._lock:
                if passes.lost_a_batch:
                    raise ShmringError(INTERRUPTED)
                if self._profiling():
                    with torch.profiler.record_function("enumerate(DataLoader)#shmring.__next__"):
                        passes.take(taken)
                else:
                    passes.take(taken)
            if not taken:
                raise StopIteration
            if taken[0].error is not None:
                raise taken[0].error
            value, taken[0].value = taken[0].value, None
            return value
        except BaseException as error:
            if taken:
                passes.lost_a_batch |= error is not taken[0].error
                taken[0].error = None  # Its traceback refers to `taken`, which would be a cycle.
            passes.interrupted |= not isinstance(error, Exception)
            del self  # Notebooks keep tracebacks, and this frame would keep the workers alive.
            raise

    def __len__(self) -> int:
        return len(self._passes.draws.index_sampler)

    def __getstate__(self) -> Any:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled.")

    def __del__(self) -> None:
        self._end()

    def after_fork(self) -> None:
        self._lock = cpython.ThreadLock()  # A thread that held it does not exist here.

    def _start(self, loader: Any) -> None:
        started = time.monotonic()
        passes = self._new_passes(loader)
        try:
            passes.begin(loader)
        except BaseException:
            passes.end()
            raise
        self._passes, passes.start_seconds = passes, time.monotonic() - started
        _verdicts.note(loader, self._engines.meter, on_ring=loader.num_workers > 0)

    def _new_passes(self, loader: Any) -> Passes:
        return (WorkerPasses if loader.num_workers else LocalPass)(loader, self._engines)

    def _rewind(self, loader: Any) -> None:
        started = time.monotonic()
        if self._passes.rewind(loader):
            self._passes.start_seconds = time.monotonic() - started
        else:
            self._end()
            self._start(loader)

    def _end(self) -> None:
        if "_passes" in vars(self):
            self._passes.end()
