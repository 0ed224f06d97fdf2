"""Other loaders, each set up as its own documentation advises for the kind of work.

All read the same dataset, deliver stacked batches in order, and have `job.concurrency` samples in
progress. Each is fed indices endlessly, which is how they advise running many epochs.
"""

import collections
import functools
import itertools
import multiprocessing

import numpy as np

from shmring._cli.benchmark.contenders import QUEUE, TORCH, stack, torch_batches
from shmring._cli.benchmark.limit import keep_heap_warm
from shmring._cli.benchmark.model import Contender
from shmring._cli.benchmark.synthetic import InMemory
from shmring._cli.benchmark.trial import batch_bytes


def load_batch(job, number):
    return (job.workload.collate_fn or stack)([job.dataset[i] for i in job.indices(number)])


def spdl_builder(job, numbers, threads, stopping):
    from spdl.pipeline import PipelineBuilder

    # One task per batch: a task per sample costs more than an in-memory sample does.
    return (
        PipelineBuilder()
        .add_source(itertools.takewhile(lambda _: not stopping.value, numbers))
        .pipe(functools.partial(load_batch, job), concurrency=threads, output_order="input")
        .add_sink(job.prefetch * threads // job.threads)
    )


def take_turns(iterators, stopping):
    try:
        for iterator in itertools.cycle(iterators):
            yield next(iterator)
    finally:
        # A pipeline that is stopped before its source has ended takes seconds to go.
        stopping.value = 1
        for iterator in iterators:
            collections.deque(iterator, maxlen=0)


def spdl_threads(job):
    stopping = multiprocessing.RawValue("b")
    pipeline = spdl_builder(job, itertools.count(), job.concurrency, stopping).build(
        num_threads=job.concurrency, use_thread_output_queue=True
    )
    with pipeline.auto_stop():
        yield from take_turns([pipeline.get_iterator()], stopping)


def spdl_processes(job):
    from spdl.pipeline import SharedMemorySegmentPool, run_pipeline_in_subprocess

    stopping = multiprocessing.RawValue("b")
    segment = batch_bytes(stack([job.dataset[0]])) * job.batch_size + (1 << 16)
    builders = [
        spdl_builder(job, itertools.count(worker, job.workers), job.threads, stopping)
        for worker in range(job.workers)
    ]
    sources = [
        run_pipeline_in_subprocess(
            builder.get_config(),
            num_threads=job.threads,
            use_thread_output_queue=True,
            mp_context="fork",
            buffer_size=job.prefetch,
            arena=SharedMemorySegmentPool(segment, job.prefetch + 2),
        )
        for builder in builders
    ]
    yield from take_turns([iter(source) for source in sources], stopping)


def grain_batches(job):
    import grain

    samples = grain.MapDataset.source(job.dataset).repeat()
    return samples.batch(job.batch_size, drop_remainder=True, batch_fn=job.workload.collate_fn)


def grain_threads(job):
    import grain

    options = grain.ReadOptions(
        job.concurrency, prefetch_buffer_size=job.prefetch * job.concurrency
    )
    yield from closing_iteration(grain_batches(job).to_iter_dataset(options))


def grain_processes(job):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    threads = job.threads if job.threads > 1 else 0
    dataset = grain_batches(job).to_iter_dataset(grain.ReadOptions(threads, job.prefetch * threads))
    options = grain.MultiprocessingOptions(job.workers, per_worker_buffer_size=job.prefetch)
    yield from closing_iteration(dataset.mp_prefetch(options))


def closing_iteration(dataset):
    iterator = iter(dataset)
    try:
        while True:
            yield next(iterator)
    finally:
        iterator.close()


def dali(job):
    from nvidia.dali import Pipeline, fn

    def source(number):
        samples = [job.dataset[index] for index in job.indices(number)]
        return [[np.asarray(value) for value in field] for field in zip(*samples, strict=True)]

    if type(job.dataset) is InMemory:
        # With nothing to compute, workers only add a copy. Borrowing pays for all but small rows.
        options = {"no_copy": job.dataset[0][0].nbytes > 1 << 16}
    else:
        options = {"parallel": True, "prefetch_queue_depth": job.prefetch * job.concurrency}
    pipeline = Pipeline(
        job.batch_size, num_threads=job.workers, device_id=None, py_num_workers=job.concurrency
    )
    with pipeline:
        fields = fn.external_source(source, len(job.dataset[0]), batch=True, **options)
        pipeline.set_outputs(*fields)
    pipeline.build()
    while True:
        yield tuple(np.asarray(output.as_tensor()) for output in pipeline.run())


TORCH_MALLOC = Contender(
    "torch-malloc",
    functools.partial(torch_batches, worker_init_fn=keep_heap_warm),
    requires=("torch",),
    setup="torch's `DataLoader`, with the glibc settings of shmring's workers in its own: "
    "`M_MMAP_MAX=0` and a 1 GiB `M_TRIM_THRESHOLD`.",
)
SPDL_THREADS = Contender(
    "spdl-threads",
    spdl_threads,
    requires=("spdl.pipeline",),
    setup="An SPDL pipeline in the consumer's process, with one task per batch.",
)
SPDL_PROCESSES = Contender(
    "spdl-processes",
    spdl_processes,
    requires=("spdl.pipeline",),
    setup="SPDL's `run_pipeline_in_subprocess`, one per worker, each with its zero-copy "
    "`SharedMemorySegmentPool`.",
)
GRAIN_THREADS = Contender(
    "grain-threads",
    grain_threads,
    requires=("grain",),
    setup="A batched Grain `MapDataset`, read by threads in the consumer's process.",
)
GRAIN_PROCESSES = Contender(
    "grain-processes",
    grain_processes,
    requires=("grain",),
    setup="Grain's `mp_prefetch`, batching in the workers, with no reader threads unless the "
    "dataset waits.",
)
DALI = Contender(
    "dali",
    dali,
    requires=("nvidia.dali",),
    setup="A CPU-only DALI pipeline, reading the dataset through `external_source`: in parallel "
    "workers, or directly where the data is in memory, which is faster.",
)
PEERS = (
    TORCH,
    TORCH_MALLOC,
    QUEUE,
    SPDL_THREADS,
    SPDL_PROCESSES,
    GRAIN_THREADS,
    GRAIN_PROCESSES,
    DALI,
)
