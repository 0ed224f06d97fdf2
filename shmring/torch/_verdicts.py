"""For `shmring run`: remembers where each loader's time went, and prints that at exit."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate
from shmring._engine.meter import Meter
from shmring._engine.stats import summarize
from shmring._os import cpython
from shmring.torch._engines import Engines, LoaderStats

# Some programs make a loader for every evaluation. Those that were waited for least are left out.
_MOST_KEPT, _MOST_PRINTED = 200, 10
# Advice needs this many batches, besides each worker's first two, which arrive together.
_LEAST_BATCHES = 10


@dataclass(eq=False)
class _Record:
    """It does not keep its loader, or the loader's ring, alive."""

    title: str
    workers: int
    meter: Meter
    on_ring: bool

    def waited(self) -> float:
        return self.meter.first_wait + self.meter.wait

    def verdict(self) -> str:
        stats = LoaderStats(**vars(summarize(self.meter, self.workers)))
        path = "carried by the ring" if self.on_ring else "not through the ring"
        lines = [
            f"{self.title}:",
            f"{stats.batches:,} batches {path}; the first took {stats.first_batch_seconds:.2f} s.",
        ]
        if stats.batches > 1:
            share, seconds = stats.wait_share, self.meter.wait
            lines.append(f"After it, waited {share:.0%} of the time ({seconds:,.2f} s).")
        if stats.batches < (needed := _LEAST_BATCHES + 2 * self.workers):
            lines.append(f"It takes {needed:,} batches to name a bottleneck.")
        else:
            # Of workers on torch's path, nothing is known but that they were late.
            is_known = self.on_ring or not self.workers or stats.bottleneck == "consumer"
            advice = stats._advice() if is_known else "Raise num_workers, or make samples cheaper."
            lines.append(f"Bottleneck: {stats.bottleneck}. {advice}")
        return "\n  ".join(lines)


class _Records:
    """Those of one process."""

    def __init__(self) -> None:
        self.pid, self.rank, self.count = os.getpid(), os.environ.get("RANK"), 0
        self.kept: list[_Record] = []
        # After the engines have closed. Unlike atexit, this runs in multiprocessing's children too.
        cpython.at_exit(self.print, priority=0)

    def add(self, record: _Record) -> None:
        if len(self.kept) >= _MOST_KEPT:
            self.kept.remove(min(self.kept, key=_Record.waited))
        self.kept.append(record)
        self.count += 1

    def print(self) -> None:
        longest = sorted(self.kept, key=_Record.waited)[-_MOST_PRINTED:]
        who = f"shmring (process {self.pid}{'' if self.rank is None else f', rank {self.rank}'})"
        lines = [f"{who}: {record.verdict()}" for record in self.kept if record in longest]
        if (others := self.count - len(lines)) > 0:
            lines.append(f"{who}: {others:,} more loaders were waited for less.")
        with contextlib.suppress(OSError):  # In one write, so that ranks do not interleave.
            os.write(2, "\n".join([*lines, ""]).encode(errors="replace"))


_enabled = False
_records: _Records | None = None
_noted: weakref.WeakSet[Meter] = weakref.WeakSet()


def enable() -> None:
    global _enabled
    _enabled = True
    if torch_gate.HOOKS.is_trusted():
        torch_compat.time_torchs_iterators(_timer_for)


def note(loader: Any, meter: Meter, on_ring: bool) -> None:
    """At the start of each epoch."""
    global _records
    # A loader within a worker is part of that worker's samples.
    if _enabled and meter not in _noted and get_worker_info() is None:
        _noted.add(meter)
        if _records is None or _records.pid != os.getpid():
            _records = _Records()
        _records.add(_Record(describe(loader), loader.num_workers, meter, on_ring))


def describe(loader: Any) -> str:
    dataset = type(loader.dataset).__name__
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    batches = f"batches of {size}, " if isinstance(size, int) else ""
    workers = f"{loader.num_workers} worker{'' if loader.num_workers == 1 else 's'}"
    return f"{type(loader).__name__} of {dataset} ({batches}{workers})"


def _timer_for(loader: Any) -> Callable[[float], None]:
    """For an iterator of torch's. It is told when each batch was asked for."""
    meter = Engines.of(loader).meter
    note(loader, meter, on_ring=False)
    return functools.partial(meter.delivered, samples=0)
