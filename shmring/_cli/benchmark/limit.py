"""The limit: the same per-sample work, into warm private arrays, with nothing handed over.

It has as many processes, and threads in each, as shmring. Each thread is a *lane* that makes whole
batches and never waits for another, so neither order nor a consumer costs it anything.
"""

import itertools
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from shmring._cli.benchmark.model import Figures, Job, WrongData
from shmring._cli.benchmark.trial import WARM_SHARE, batch_bytes, rates
from shmring._os.heap import keep_freed_heap

_WARMING, _TIMING, _DONE = range(3)


def keep_heap_warm(worker_id: int = 0) -> None:
    """Give glibc the settings that shmring's workers use."""
    keep_freed_heap()


def use_one_thread() -> None:
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


def measure_limit(job: Job, arrays: int = 1) -> Figures:
    """Each lane writes `arrays` batches in turn. One is strictest, since it suits a cache."""
    context = multiprocessing.get_context("fork")
    stages = context.RawArray("b", job.concurrency)
    reports = context.SimpleQueue()

    def work(worker: int) -> None:
        keep_heap_warm()
        use_one_thread()
        first, *others = range(worker, job.concurrency, job.workers)
        try:
            # One lane stays on the main thread, which alone has glibc's main heap.
            with ThreadPoolExecutor(job.threads) as pool:
                running = [pool.submit(_run_lane, job, lane, stages, arrays) for lane in others]
                own = _run_lane(job, first, stages, arrays)
                reports.put([own, *(lane.result() for lane in running)])
        except Exception as error:
            reports.put(f"{type(error).__name__}: {error}")

    processes = [context.Process(target=work, args=(n,), daemon=True) for n in range(job.workers)]
    for process in processes:
        process.start()
    results = []
    for _ in processes:
        if isinstance(report := reports.get(), str):
            raise WrongData(report)
        results += report
    total = sum(rate for rate, _ in results)
    return rates(job, total, sum(rate * size for rate, size in results) / total)


def _run_lane(job: Job, lane: int, stages: Any, arrays: int) -> tuple[float, float]:
    """A lane's batches per second and bytes per batch, timed while every other lane works."""
    try:
        makers = itertools.cycle([_batch_maker(job) for _ in range(arrays)])
        step = job.concurrency
        period = math.lcm(step, job.workload.period) // step
        number = lane
        warm_until = time.perf_counter() + job.seconds * WARM_SHARE
        while not all(stages):
            next(makers)(number)
            number += step
            if number >= arrays * step and time.perf_counter() >= warm_until:
                stages[lane] = _TIMING

        count = 0
        start = time.perf_counter()
        end = start + job.seconds
        while (now := time.perf_counter()) < end or count % period or not count:
            next(makers)(number)
            number += step
            count += 1
    finally:
        stages[lane] = _DONE

    batch = next(makers)(number)
    while min(stages) < _DONE:
        number += step
        batch = next(makers)(number)
    job.check(batch, number)
    return count / (now - start), batch_bytes(batch)


def _batch_maker(job: Job) -> Callable[[int], Any]:
    dataset, collate_fn = job.dataset, job.workload.collate_fn
    if collate_fn:
        return lambda number: collate_fn([dataset[index] for index in job.indices(number)])

    sample = dataset[0]
    keys = _keys(sample)
    arrays = [
        np.zeros((job.batch_size, *np.shape(sample[key])), np.asarray(sample[key]).dtype)
        for key in keys
    ]
    batch = _like(sample, arrays)
    fields = list(zip(keys, arrays, strict=True))

    def make(number: int) -> Any:
        for row, index in enumerate(job.indices(number)):
            sample = dataset[index]
            for key, array in fields:
                array[row] = sample[key]
        return batch

    return make


def _keys(fields: Any) -> list[Any]:
    return list(fields) if isinstance(fields, Mapping) else list(range(len(fields)))


def _like(fields: Any, arrays: list[Any]) -> Any:
    return dict(zip(fields, arrays, strict=True)) if isinstance(fields, Mapping) else tuple(arrays)
