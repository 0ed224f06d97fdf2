"""What a benchmark is made of. The package's docstring shows how the parts fit."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal

Figures = dict[str, float]
Batches = Callable[["Job"], Generator[Any]]
Check = Callable[["Job", Any, int], None]
Measure = Callable[["Job"], Figures]


class Unavailable(Exception):
    """A trial cannot run here, for want of a package or of data."""


class WrongData(Exception):
    """A contender delivered something other than the dataset's samples."""


@dataclass(frozen=True)
class Contender:
    name: str
    batches: Batches | None  # endless; None when `measure` needs no stream
    role: Literal["ours", "peer", "limit"] = "peer"
    requires: tuple[str, ...] = ()
    setup: str = ""  # how it is configured, for the benchmark page
    # Each of these replaces the workload's.
    dataset: Callable[[], Any] | None = None
    check: Check | None = None
    measure: Measure | None = None
    workers: int | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    dataset: Callable[[], Any]
    batch_size: int
    contenders: tuple[Contender, ...]
    check: Check
    glance: Check | None = None  # not applied to a contender with a `check` of its own
    workers: int = 2
    threads: int = 1  # every contender may have workers * threads samples in progress
    prefetch: int = 2  # batches ahead per worker, for all but RingLoader, which picks
    collate_fn: Callable[[list[Any]], Any] | None = None
    persistent: bool = True  # torch's `persistent_workers`
    warm_batches: int = 0  # at least this many go untimed; default: four per sample in progress
    period: int = 1  # the work repeats after this many batches; windows hold whole periods
    duration: float = 1.0  # scales the length of the timed window
    measure: Measure | None = None
    requires: tuple[str, ...] = ()
    note: str = ""  # printed under the title
    chart: bool = True


@dataclass(frozen=True)
class Job:
    """One trial's settings, as its contender and its checks see them."""

    workload: Workload
    contender: Contender
    dataset: Any
    seconds: float
    # A contender may add figures of its own here. They are read after the timed window.
    probes: dict[str, Callable[[], float]] = field(default_factory=dict)

    @property
    def batch_size(self) -> int:
        return self.workload.batch_size

    @property
    def workers(self) -> int:
        return self.contender.workers or self.workload.workers

    @property
    def threads(self) -> int:
        return self.workload.threads

    @property
    def concurrency(self) -> int:
        return self.workers * self.threads

    @property
    def prefetch(self) -> int:
        return self.workload.prefetch

    def indices(self, number: int) -> range:
        """The samples of batch `number`, when epochs drop a short last batch and never shuffle."""
        start = number % (len(self.dataset) // self.batch_size) * self.batch_size
        return range(start, start + self.batch_size)

    def check(self, batch: Any, number: int) -> None:
        (self.contender.check or self.workload.check)(self, batch, number)

    def stream(self) -> Generator[Any]:
        assert self.contender.batches is not None
        return self.contender.batches(self)
