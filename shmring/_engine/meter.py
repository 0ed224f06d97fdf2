"""Running totals of where the time goes, in bounded memory, and the optional trace."""

import json
import os
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from shmring._engine.records import Result, Task

RECENT = 4096  # How many waits or latencies the percentiles cover.
_SLOWEST = 5
_SPANS = 1_000_000


class Meter:
    """All times are `time.monotonic` seconds.

    The clock runs from the first batch's delivery, so start-up is counted apart.
    """

    def __init__(self, trace: str | os.PathLike[str] | None = None) -> None:
        self.batches = self.samples = self.restarts = self.skipped = 0
        self.first_wait = self.first_at = self.last_at = 0.0
        self.first_samples = 0
        self.wait = self.busy = self.cpu = 0.0
        self.on_cpu = self.waiting_for_cpu = 0.0  # Of the workers that have ended.
        self.copy = self.copy_wait = 0.0
        self.pace = 0.0  # A moving average of a task's duration.
        self.occupancy, self.looks = 0.0, 0
        self.waits: deque[float] = deque(maxlen=RECENT)
        self.slowest: list[tuple[float, Any]] = []
        self._correction = 0.0  # Added to the next delivery's wait.
        self._fast = 0.0  # A sample quicker than this is not among the slowest.
        self._trace: Path | None = None
        self._spans: deque[tuple[str, str, float, float]] | None = None
        if trace is not None:
            self._spans = deque(maxlen=_SPANS)
            self._trace = Path(trace).absolute()
            if self._trace.is_dir() or not self._trace.parent.is_dir():
                raise ValueError(f"trace must name a file in a folder that exists, not {trace!r}.")

    def worked(self, answers: Iterable[tuple[Task, Result]]) -> None:
        for task, result in answers:
            started, ended, first = result.started, result.ended, self.first_at
            self.pace += (ended - started - self.pace) / 8
            if self.batches and ended > first:
                share = 1.0 if started >= first else (ended - first) / (ended - started)
                self.busy += (ended - started) * share
                self.cpu += result.cpu_seconds * share
            if result.slowest_seconds > self._fast and 0 <= result.slowest_row < len(task.keys):
                self._note_slow(result.slowest_seconds, task.keys[result.slowest_row])
            if self._spans is not None and ended:
                span = f"worker {result.worker}", f"batch {task.number}", started, ended
                self._spans.append(span)

    def scheduled(self, on_cpu: float, waiting_for_cpu: float) -> None:
        self.on_cpu += on_cpu
        self.waiting_for_cpu += waiting_for_cpu

    def occupied(self, ready: int, window: int) -> None:
        """At a delivery, `ready` batches were done, the delivered one among them."""
        self.occupancy += min(1.0, (ready - 1) / (window - 1)) if window > 1 else 0.0
        self.looks += 1

    def copied(self, started: float, ended: float) -> None:
        """A copy to the device, or a `device_transform`, ran between these times."""
        self.copy += ended - started
        if self._spans is not None:
            self._spans.append(("copy", "copy", started, ended))

    def waited_for_copy(self, seconds: float) -> None:
        """This much of the consumer's wait was for a copy or a transform, not for workers."""
        if self.batches:
            self.copy_wait += seconds

    def discount_wait(self, seconds: float) -> None:
        """The host slept this long for a busy GPU, which does not count as waiting for a batch."""
        self._correction -= seconds

    def stalled(self, seconds: float) -> None:
        """The consumer's stream stood still this long for a copy, unseen by the host."""
        self._correction += seconds
        self.waited_for_copy(seconds)

    def delivered(self, asked: float, samples: int) -> None:
        """The consumer asked for a batch at `asked`, and gets it now."""
        now = time.monotonic()
        if self.batches:
            wait = max(0.0, now - asked + self._correction)
            self.wait += wait
            self.waits.append(wait)
        else:
            self.first_wait, self.first_at, self.first_samples = now - asked, now, samples
        if self._spans is not None:
            if self.batches:
                self._spans.append(("consumer", "step", self.last_at, asked))
            self._spans.append(("consumer", "wait", asked, now))
        self.last_at, self._correction = now, 0.0
        self.batches += 1
        self.samples += samples

    def write_trace(self) -> None:
        """Save the spans in Chrome's trace format, which Perfetto opens."""
        if self._trace is None or self._spans is None:
            return
        pid = os.getpid()
        tracks = {name: n for n, name in enumerate(sorted({span[0] for span in self._spans}), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
            for name, tid in tracks.items()
        ]
        for track, name, started, ended in self._spans:
            start, end = round(started * 1e6), round(ended * 1e6)
            ids = {"pid": pid, "tid": tracks[track]}
            events.append({"ph": "X", "name": name, "ts": start, "dur": end - start, **ids})
        self._trace.write_text(json.dumps({"traceEvents": events}))

    def _note_slow(self, seconds: float, key: Any) -> None:
        entries = sorted([*self.slowest, (seconds, key)], key=lambda entry: -entry[0])
        by_key: dict[str, tuple[float, Any]] = {}  # Keys need not be hashable.
        for entry in entries:
            by_key.setdefault(repr(entry[1]), entry)
        self.slowest = list(by_key.values())[:_SLOWEST]
        if len(self.slowest) == _SLOWEST:
            self._fast = self.slowest[-1][0]


def median_and_p99(recent: deque[float]) -> tuple[float, float]:
    # Not `np.percentile`, which imports a module, as code that a finalizer runs must not.
    values = sorted(recent) or [0.0]
    median, p99 = np.interp([0.5, 0.99], np.linspace(0, 1, len(values)), values).tolist()
    return median, p99
