"""The contenders that need no third-party loader beyond torch's. All deliver batches in order."""

import itertools
import multiprocessing
import warnings
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from shmring._cli.benchmark.limit import measure_limit, use_one_thread
from shmring._cli.benchmark.model import Contender, Job

Stream = Generator[Any]


def ring_batches(job: Job, **options: Any) -> Stream:
    from shmring._loader.loader import RingLoader

    with RingLoader(
        job.dataset,
        job.batch_size,
        num_workers=job.workers,
        threads_per_worker=job.threads,
        collate_fn=job.workload.collate_fn,
        drop_last=True,
        **options,
    ) as loader:
        job.probes["ring_bytes"] = lambda: loader.stats().ring_bytes
        while True:
            yield from loader


def torch_batches(job: Job, **options: Any) -> Stream:
    from torch.utils.data import DataLoader

    return _epochs(DataLoader, job, options)


def drop_in_batches(job: Job, **options: Any) -> Stream:
    from shmring.torch import DataLoader

    return _epochs(DataLoader, job, options)


def _epochs(loader_class: Any, job: Job, options: dict[str, Any]) -> Stream:
    # DataLoader has no threads, so it gets its share of samples in progress as processes.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = loader_class(
        job.dataset,
        job.batch_size,
        num_workers=job.concurrency,
        collate_fn=job.workload.collate_fn,
        prefetch_factor=job.prefetch,
        persistent_workers=job.workload.persistent,
        drop_last=True,
        **options,
    )
    while True:
        yield from loader


def stack(samples: list[Any]) -> Any:
    """Default collation for contenders that have none: tuples or dicts of arrays."""
    if isinstance(samples[0], Mapping):
        return {key: np.array([sample[key] for sample in samples]) for key in samples[0]}
    return tuple(map(np.array, zip(*samples, strict=True)))


def queue_batches(job: Job) -> Stream:
    context = multiprocessing.get_context("fork")
    queues = [context.Queue(maxsize=job.prefetch) for _ in range(job.concurrency)]
    collate = job.workload.collate_fn or stack

    def work(worker: int) -> None:
        use_one_thread()
        for number in itertools.count(worker, len(queues)):
            queues[worker].put(collate([job.dataset[index] for index in job.indices(number)]))

    processes = [context.Process(target=work, args=(n,), daemon=True) for n in range(len(queues))]
    for process in processes:
        process.start()
    try:
        for queue in itertools.cycle(queues):
            yield queue.get()
    finally:
        for process in processes:
            process.kill()


SHMRING = Contender(
    "shmring", ring_batches, "ours", setup="`RingLoader` with its default prefetch."
)
DROP_IN = Contender(
    "shmring.torch",
    drop_in_batches,
    "ours",
    requires=("torch", "shmring.torch"),
    setup="`shmring.torch.DataLoader`, with exactly the arguments that torch's gets.",
)
TORCH = Contender(
    "torch",
    torch_batches,
    requires=("torch",),
    setup="torch's `DataLoader`, delivering tensors, with persistent workers unless stated.",
)
QUEUE = Contender(
    "queue", queue_batches, setup="Stacked arrays through one `multiprocessing.Queue` per worker."
)
LIMIT = Contender(
    "limit",
    None,
    "limit",
    measure=measure_limit,
    setup="The same work into warm private arrays, with no hand-over and no order.",
)
BUILT_IN = (SHMRING, DROP_IN, TORCH, QUEUE, LIMIT)
