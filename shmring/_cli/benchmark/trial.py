"""The timed loop. Warm-up, whole-batch checks and memory readings all fall outside its window."""

import math
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmring._batch import tree
from shmring._cli.benchmark.model import Figures, Job
from shmring._os import usage

WARM_SHARE = 0.25
_GLANCE_SHARE = 0.01
_BATCHES_AFTER = 2

# Streams stay open until the runner has the figures, so a slow shutdown cannot cost a result.
open_streams: list[Any] = []


def measure_stream(job: Job) -> Figures:
    """Take batches as fast as they come, as a `for` loop with an empty body would."""
    base = memory_in_use()
    stream = job.stream()
    open_streams.append(stream)
    start = time.perf_counter()
    batch = next(stream)
    first = time.perf_counter() - start
    job.check(batch, 0)

    number = 1
    warm_until = time.perf_counter() + job.seconds * WARM_SHARE
    warm_batches = job.workload.warm_batches or 4 * job.concurrency
    while number < warm_batches or time.perf_counter() < warm_until:
        batch = next(stream)
        number += 1
    del batch
    figures, number = _window(job, stream, number)

    # A batch lost or repeated in the window shows here, as the wrong samples for its number.
    # The checks also slow the consumer, so queues are at their fullest when memory is read.
    peak = memory_in_use()
    for later in range(number, number + _BATCHES_AFTER):
        batch = next(stream)
        job.check(batch, later)
        peak = max(peak, memory_in_use())
    return {**figures, "first_batch_s": first, "pss_bytes": max(0, peak - base)}


def _window(job: Job, stream: Iterator[Any], number: int) -> tuple[Figures, int]:
    glance = None if job.contender.check else job.workload.glance
    # Workers finish in bursts, so a window that ended in the middle of one would be biased.
    period = math.lcm(job.concurrency, job.workload.period)
    clock = time.perf_counter
    waits: list[float] = []
    sizes: list[int] = []
    glancing = 0.0
    batch = next(stream)
    cpu = time.process_time()
    start = now = next_glance = clock()
    end = start + job.seconds
    while now < end or len(waits) % period:
        if now >= next_glance:
            before = time.thread_time()
            sizes.append(batch_bytes(batch))
            if glance:
                glance(job, batch, number + len(waits))
            spent = time.thread_time() - before
            glancing += spent
            next_glance = now + spent / _GLANCE_SHARE
            now = clock()
        batch = next(stream)
        asked, now = now, clock()
        waits.append(now - asked)
    cpu = time.process_time() - cpu - glancing
    return {
        **rates(job, len(waits) / (now - start), float(np.mean(sizes))),
        "consumer_cpu_s": max(cpu, 0.0) / len(waits),
        "wait_p50_s": float(np.percentile(waits, 50)),
        "wait_p99_s": float(np.percentile(waits, 99)),
    }, number + len(waits) + 1


def rates(job: Job, batches_per_s: float, nbytes: float) -> Figures:
    return {
        "batches_per_s": batches_per_s,
        "samples_per_s": batches_per_s * job.batch_size,
        "bytes_per_s": batches_per_s * nbytes,
    }


def batch_bytes(batch: Any) -> int:
    leaves: list[Any] = []
    tree.flatten(batch, leaves)
    return sum(int(getattr(leaf, "nbytes", 0)) for leaf in leaves)


def memory_in_use() -> int:
    # The runner counts too: it shares this process's pages, and its share shrinks with each fork.
    return usage.pss_bytes([os.getppid(), os.getpid(), *usage.descendants(os.getpid())])
