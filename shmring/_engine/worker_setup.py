"""Tunes a new worker's heap and thread pools for running a dataset."""

import functools
import gc
import os
import sys
from typing import Any

import threadpoolctl

from shmring._os import heap

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def keep_memory_warm() -> heap.HeapBound:
    # Collecting inherited objects would run the consumer's finalizers here, and copy its pages.
    gc.freeze()
    gc.enable()
    if not heap.user_has_tuned_heap():
        heap.keep_freed_heap()
    return heap.HeapBound()


def thread_pools() -> list[Any]:
    """The BLAS and OpenMP pools. The search is slow, so a consumer does it for all its forks."""
    return _search_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _search_pools(_module_count: int) -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().lib_controllers)


def cap_threads(blas: bool) -> None:
    """One thread per pool: the workers are the parallelism, and a forked pool has no threads."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # With 1, OpenCV would wait for threads that a fork does not have.
    if blas:
        for name in _THREAD_VARIABLES:
            os.environ[name] = "1"
        for pool in thread_pools():
            if pool.num_threads > 1:
                pool.set_num_threads(1)
                # After a fork that call starts OpenBLAS's threads, which then spin for a while.
                if shut_down := getattr(pool.dynlib, "blas_thread_shutdown_", None):
                    shut_down()
