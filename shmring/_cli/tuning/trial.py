"""Measures one setting on a real loader, which is closed again whatever happens."""

import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from shmring._cli.tuning.result import Setting, Trial
from shmring._loader.loader import RingLoader
from shmring._loader.options import default_prefetch, kind_of
from shmring._os import usage

_WARM_SHARE = 0.25


def measure(
    dataset: Any,
    batch_size: int | None,
    setting: Setting,
    options: Mapping[str, Any],
    seconds: float,
    deadline: float,
) -> Trial | None:
    """Time about `seconds` of batches after a warm-up. None if the `deadline` came first."""
    consumer = os.getpid()
    others = usage.descendants(consumer)
    memory = usage.pss_bytes([consumer, *others])
    with RingLoader(dataset, batch_size, **{**options, **setting._asdict()}) as loader:
        batches = loader.forever()
        # Workers start, and each slot is touched for the first time, before anything is timed.
        kind = kind_of(dataset)
        rounds = 1 if kind == "fill" else setting.num_workers
        _take(batches, rounds, 1, time.monotonic(), deadline)
        ours = [consumer, *set(usage.descendants(consumer)) - set(others)]
        slots = (setting.prefetch or default_prefetch(kind, setting.num_workers)) + 2
        now = time.monotonic()
        if not _take(batches, slots, 1, now + seconds * _WARM_SHARE, min(deadline, now + seconds)):
            return None

        cpu, start = usage.cpu_seconds(ours), time.monotonic()
        # Workers tend to finish together, so the window holds whole rounds of them.
        count = _take(batches, rounds, rounds, start + seconds, deadline)
        elapsed = time.monotonic() - start
        cpu = usage.cpu_seconds(ours) - cpu
        if count < rounds or count % rounds or elapsed < seconds / 2:
            return None
        memory = usage.pss_bytes([*ours, *others]) - memory
        ring = loader.stats().ring_bytes
    return Trial(*setting, count / elapsed, max(0.0, cpu) / elapsed, max(memory, ring), ring)


def _take(batches: Iterator[Any], at_least: int, unit: int, until: float, deadline: float) -> int:
    """Take whole `unit`s of batches until both `at_least` and `until` are reached; count them."""
    count = 0
    while (now := time.monotonic()) < deadline and (
        count < at_least or now < until or count % unit
    ):
        if next(batches, _take) is _take:
            raise ValueError("The dataset gave no batch, so there is nothing to tune.")
        count += 1
    return count
