"""The rows for tables. Each contender has an order of its own, so rows are checked by their id."""

import functools
import itertools
import time
from dataclasses import replace
from functools import partial

import numpy as np
from data_files import CACHE, written_once
from targets import Target, Workload

from shmring import data
from shmring._cli.benchmark.contenders import (
    DROP_IN,
    SHMRING,
    TORCH,
    drop_in_batches,
    ring_batches,
    torch_batches,
)
from shmring._cli.benchmark.model import Contender, WrongData
from shmring._cli.benchmark.trial import batch_bytes, open_streams, rates

ROWS, GROUP_ROWS, FLOATS, INTEGERS = 1 << 21, 1 << 16, 26, 13
SHUFFLE = data.BlockShuffle(GROUP_ROWS, 4)
REPEATS = 16  # The file is listed this often, so that what has been decoded is not wanted again.
TENSOR_ROWS = 1 << 20


@functools.cache
def noise():
    return np.random.default_rng(0).random(ROWS + FLOATS + INTEGERS, np.float32)


def columns_at(ids):
    """An id, measurements that do not compress, and categories of a thousand values."""
    floats = {f"x{n}": noise()[ids + n] for n in range(FLOATS)}
    codes = (noise()[ids + FLOATS + n] * 1000 for n in range(INTEGERS))
    return {"id": ids, **floats, **{f"c{n}": c.astype(np.int64) for n, c in enumerate(codes)}}


@written_once
def table(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    whole = pa.table(columns_at(np.arange(ROWS)))
    pq.write_table(whole, folder / "train.parquet", row_group_size=GROUP_ROWS)


def path_of_table():
    return str(table() / "train.parquet")


def check_table(job, batch, number):
    ids = np.asarray(batch["id"])
    is_right = (np.array_equal(batch[name], wanted) for name, wanted in columns_at(ids).items())
    # A window may hold the same group from two listings of the file, so a few ids may repeat.
    if len(ids) != job.batch_size or len(set(ids.tolist())) < 0.9 * len(ids) or not all(is_right):
        raise WrongData(f"Batch {number} does not hold {job.batch_size} rows of the table.")


def pyarrow_batches(job):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pa.set_cpu_count(job.workers)
    file = pq.ParquetFile(job.dataset)
    for group in itertools.cycle(range(file.num_row_groups)):
        yield from file.read_row_group(group).to_batches(job.batch_size)


def hugging_face_table():
    import datasets

    datasets.disable_progress_bars()
    converted = datasets.Dataset.from_parquet(path_of_table(), cache_dir=str(CACHE / "datasets"))
    return converted.with_format("torch")


def whole_batches(job):
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    batches = BatchSampler(RandomSampler(job.dataset), job.batch_size, drop_last=True)
    options = {"num_workers": job.workers, "persistent_workers": True}
    loader = DataLoader(job.dataset, None, sampler=batches, **options)
    while True:
        yield from loader


def second_round(job):
    """For a contender that takes seconds over a batch: time each worker's second one."""
    open_streams.append(stream := job.stream())
    ends = []
    for _ in range(2):
        batches = list(itertools.islice(stream, job.workers))
        ends.append(time.perf_counter())
    job.check(batches[0], job.workers)
    return rates(job, job.workers / (ends[1] - ends[0]), batch_bytes(batches[0]))


def features_at(ids):
    return noise()[ids[:, None] + np.arange(FLOATS + INTEGERS)]


def tensor_dataset():
    import torch

    ids = np.arange(TENSOR_ROWS)
    return torch.utils.data.TensorDataset(*map(torch.from_numpy, (features_at(ids), ids)))


def check_tensors(job, batch, number):
    features, ids = map(np.asarray, batch)
    if len(set(ids.tolist())) != job.batch_size or not np.array_equal(features, features_at(ids)):
        raise WrongData(f"Batch {number} does not hold {job.batch_size} rows of the tensors.")


WORKLOADS = [
    Workload(
        "parquet",
        "shmring.data: a shuffled Parquet table of 40 numeric columns, 8,192 rows a batch",
        path_of_table,
        8192,
        (
            Contender(
                "shmring",
                partial(ring_batches, shuffle=SHUFFLE),
                "ours",
                dataset=lambda: data.Parquet([path_of_table()] * REPEATS),
                setup=f"`BlockShuffle({SHUFFLE.block}, {SHUFFLE.window})`. It decodes every row "
                "that it delivers.",
            ),
            Contender(
                "shmring-in-memory",
                partial(ring_batches, shuffle=True),
                "ours",
                dataset=lambda: data.Parquet(path_of_table()),
                setup="`shuffle=True`. The whole table stays decoded after the first batch.",
            ),
            Contender(
                "pyarrow",
                pyarrow_batches,
                setup="Reads whole row groups in order, on two threads. It does not shuffle, and "
                "hands nothing to another process.",
            ),
            Contender(
                "datasets",
                partial(torch_batches, shuffle=True),
                requires=("datasets", "torch"),
                dataset=hugging_face_table,
                measure=second_round,
                setup='`with_format("torch")` under `DataLoader(shuffle=True)`, from its own Arrow '
                "copy of the file, which is made beforehand.",
            ),
            Contender(
                "datasets-batched",
                whole_batches,
                requires=("datasets", "torch"),
                dataset=hugging_face_table,
                measure=second_round,
                setup="The same, but indexed with a whole batch through a `BatchSampler`, so that "
                "nothing is collated.",
            ),
        ),
        check_table,
        targets=(Target("shmring", 0.5, "pyarrow"), Target("shmring", 50, "datasets")),
        requires=("pyarrow.parquet",),
        period=SHUFFLE.window * GROUP_ROWS // 8192,  # A window's groups are decoded at its start.
        duration=2,
        chart=False,
        note="26 float32 and 14 int64 columns, in groups of 65,536 rows, as pyarrow compresses "
        "them by default.",
    ),
    Workload(
        "tensor-dataset",
        "A shuffled TensorDataset, 4,096 rows of 39 floats and a label",
        tensor_dataset,
        4096,
        (
            replace(SHMRING, batches=partial(ring_batches, shuffle=True)),
            replace(DROP_IN, batches=partial(drop_in_batches, shuffle=True)),
            replace(TORCH, batches=partial(torch_batches, shuffle=True)),
        ),
        check_tensors,
        targets=(Target("shmring", 20, "torch"), Target("shmring.torch", 20, "torch")),
        requires=("torch",),
        duration=2,
        chart=False,
    ),
]
